"""An encode function that looks up each category's precomputed output."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.lookup import UNKNOWN, CategoryLookup
from foldwise.backends.columnar.table import Table
from foldwise.monoids.operators.category_encoders import inputs
from foldwise.monoids.summaries.categories import replace_columns


@dataclass(frozen=True)
class _ColumnTable:
    """The encoding of one input column. `table` has a row per output and a column per category."""

    name: Hashable
    outputs: list[Hashable]
    lookup: CategoryLookup
    table: Array


@dataclass(frozen=True)
class LookupEncoding:
    """Encodes with tables that `fitted` fills, and calls `fitted` for any value not in them.

    The library therefore handles all unknown and missing values, including errors and callables.
    """

    fitted: Any
    parts: list[_ColumnTable]

    @classmethod
    def from_encoder(cls, fitted: Any, example: Batch) -> Self:
        table, by_name = inputs.get_input_table(fitted, example), _get_categories(fitted)
        non_empty = [name for name, categories in by_name.items() if len(categories)]
        by_index = {table.names.index(name): by_name[name] for name in non_empty}
        output = _transform(fitted, replace_columns(table, by_index))
        parts = []
        for name, categories in by_name.items():
            outputs = _get_output_columns(fitted, name)
            codes = np.ascontiguousarray(output[outputs].to_numpy()[: len(categories)].T)
            parts.append(_ColumnTable(name, outputs, CategoryLookup(categories.to_numpy()), codes))
        return cls(fitted, parts)

    def __call__(self, table: Table, batch: Batch) -> dict[Hashable, Array]:
        selected = (table[part.name] for part in self.parts)
        coded = [columns.dictionary_encode(column, allow_mixed=True) for column in selected]
        indices = [part.lookup(column) for part, column in zip(self.parts, coded, strict=True)]
        # For each column, one row per distinct value that is not in the table.
        unknown_rows = []
        for column, index in zip(coded, indices, strict=True):
            rows = np.flatnonzero((index == UNKNOWN)[column.codes])
            representatives = inputs.find_representative_rows(column.codes[rows], len(index))
            unknown_rows.append(rows[representatives[representatives >= 0]])
        query_rows = np.unique(np.concatenate(unknown_rows))
        fallback = _transform(self.fitted, table.take(query_rows)) if len(query_rows) else None
        encoded: dict[Hashable, Array] = {}
        for part, column, index, rows in zip(self.parts, coded, indices, unknown_rows, strict=True):
            codes = part.table
            if fallback is not None and len(rows):
                index[column.codes[rows]] = codes.shape[1] + np.arange(len(rows))
                extra = fallback[part.outputs].to_numpy()[np.searchsorted(query_rows, rows)]
                codes = np.hstack([codes, extra.T])
            encoded |= zip(part.outputs, codes.take(index[column.codes], axis=1), strict=True)
        return encoded


def _transform(fitted: Any, table: Table) -> pd.DataFrame:
    """Run the core of `transform`, which neither builds composite columns nor drops any."""
    frame = table.to_pandas().copy()
    # pandas converts None to NaN only in a column with strings, which these rows may lack.
    frame = frame.fillna(dict.fromkeys(frame.columns[frame.dtypes.eq(np.dtype(object))], np.nan))
    fitted._check_transform_inputs(frame)
    fitted._apply_min_group_lumping(frame)
    return fitted._transform(frame)


def _get_categories(fitted: Any) -> dict[Hashable, pd.Series]:
    """Return the non-missing training categories of each encoded column."""
    mapping = (getattr(fitted, "ordinal_encoder", None) or fitted).mapping
    if isinstance(mapping, list):
        mapping = {entry["col"]: entry["mapping"] for entry in mapping}
    by_name = {}
    for name, codes in mapping.items():
        values = codes.index
        if lumping := fitted.min_group_lumping_.get(name):
            values = values[~values.isin(set(lumping.values()))].append(pd.Index(list(lumping)))
        by_name[name] = pd.Series(values.dropna().unique()).infer_objects()
    return by_name


def _get_output_columns(fitted: Any, name: Hashable) -> list[Hashable]:
    for entry in fitted.mapping if isinstance(fitted.mapping, list) else ():
        if entry["col"] == name and isinstance(entry["mapping"], pd.DataFrame):
            return list(entry["mapping"].columns)
    return [name]
