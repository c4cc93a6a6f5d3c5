"""The query builder, and the SQL statement that it produces."""

import itertools
import re
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from foldwise.backends.errors import DataError, FoldwiseError
from foldwise.backends.relational.dialects import Dialect
from foldwise.backends.relational.kinds import FLOAT, MISSING, Type

_GENERATED_NAME = re.compile(r"\b[cpt]\d+\b")
#: The column that holds an input's row IDs.
ROW_ID_COLUMN = "c0"


@dataclass(frozen=True)
class Term:
    """A typed SQL expression. If `may_be_nan`, a missing value may be NaN instead of null."""

    sql: str
    type: Type
    nullable: bool = True
    may_be_nan: bool = False

    def __str__(self) -> str:
        return self.sql


#: The SQL expression of each column, by the user's name for it.
type Columns = Mapping[Hashable, Term]


@dataclass(frozen=True)
class Input:
    """An input of a query: `ROW_ID_COLUMN` and `columns`, under their generated names."""

    table: str
    columns: Columns


@dataclass(frozen=True)
class Statement:
    """A query that selects `selection` from `table`, one of `definitions`, sorted by `order`.

    `inputs` is keyed by the table names in `sql`, and `outputs` by the user's column names.
    `values` holds the bound parameters.
    """

    definitions: str
    selection: str
    table: str
    order: str
    values: Mapping[str, Any]
    inputs: Mapping[str, Input]
    outputs: Columns
    adds_floats: bool

    @property
    def sql(self) -> str:
        return f"WITH {self.definitions} {self.select_from(self.table)}"

    def select_from(self, table: str) -> str:
        """Return the final SELECT, for a `table` that has the columns of `self.table`."""
        order = f" ORDER BY {self.order}" if self.order else ""
        return f"SELECT {self.selection} FROM {table}{order}"


class Query:
    """SELECTs on earlier tables. Generated names are t1 (table), c2 (column) and p3 (parameter)."""

    def __init__(self, dialect: Dialect) -> None:
        self.inputs: dict[str, Input] = {}
        self.adds_floats = False
        self._dialect = dialect
        self._counter = itertools.count(1)
        self._values: dict[str, Any] = {}
        self._selects: dict[str, tuple[Mapping[str, str], str]] = {}

    def generate_name(self, prefix: str = "c") -> str:
        return f"{prefix}{next(self._counter)}"

    def render(self, function: str, *operands: Term | str) -> str:
        return self._dialect[function].format(*operands)

    def replace_nan(self, term: Term) -> Term:
        """Return `term` with NaN replaced by null."""
        return Term(self.render("without_nan", term), FLOAT) if term.may_be_nan else term

    def fail(self, message: str) -> str:
        """Return SQL that raises `message` if it is evaluated for any row."""
        return self.render("fail", self.bind(message))

    def bind(self, value: Any) -> Term:
        """Bind the scalar `value` as a parameter, and return a reference to it."""
        if pd.api.types.is_scalar(value) and pd.isna(value):
            return Term("CAST(NULL AS DOUBLE)", MISSING)
        with suppress(pa.ArrowException, OverflowError):
            values = pa.array(np.array([value]) if isinstance(value, np.generic) else [value])
            if (value_type := Type.from_arrow(values.type)).kind != "other":
                self._values[name := self.generate_name("p")] = value_type.encode(values)[0].as_py()
                sql = f"CAST({self.render('parameter', name)} AS {value_type.sql})"
                return Term(sql, value_type, nullable=False)
        raise FoldwiseError(
            f"{value!r:.80} cannot be used; give a 64-bit number, text, a boolean or a time."
        )

    def select(self, columns: Mapping[str, str], from_clause: str) -> str:
        """Add the table `SELECT columns FROM from_clause`, and return its name."""
        self._selects[table := self.generate_name("t")] = columns, from_clause
        return table

    def get_columns(self, *tables: str) -> dict[str, str]:
        """Return all columns of `tables`, in the format that `select` takes."""
        return {name: name for table in tables for name in self._selects[table][0]}

    def extend(self, table: str, columns: Mapping[str, str]) -> str:
        return self.select(self.get_columns(table) | dict(columns), table) if columns else table

    def to_statement(self, outputs: Columns, result_table: str, order: str) -> Statement:
        """Build the statement, without the tables, columns and values that `outputs` do not need."""
        selection = ", ".join(f"{term} AS r{index}" for index, term in enumerate(outputs.values()))
        ctes, needed = list[str](), {result_table, *_GENERATED_NAME.findall(f"{selection} {order}")}
        for table, (columns, from_clause) in reversed(self._selects.items()):
            if table in needed:
                first = next(iter(columns))  # a SELECT needs at least one column
                selected = [f"{columns[n]} AS {n}" for n in columns if n in needed or n == first]
                ctes.insert(0, f"{table} AS (SELECT {', '.join(selected)} FROM {from_clause})")
                needed.update(_GENERATED_NAME.findall(ctes[0]))
        values = {name: value for name, value in self._values.items() if name in needed}
        inputs = {n: _prune_input(table, needed) for n, table in self.inputs.items() if n in needed}
        clauses = ", ".join(ctes), selection, result_table, order
        return Statement(*clauses, values, inputs, outputs, self.adds_floats)


def _prune_input(table: Input, needed: set[str]) -> Input:
    columns = {name: term for name, term in table.columns.items() if term.sql in needed}
    for name in (name for name, term in columns.items() if term.type.kind == "other"):
        raise DataError(
            f"Column {name!r} of {table.table!r} is not numbers, text, booleans or times; "
            "give it one of those types, or leave it out with Project."
        )
    return replace(table, columns=columns)
