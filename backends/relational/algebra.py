"""The paper's relation, which has a name and an index, and its operators (Table 4)."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from foldwise.backends.errors import FoldwiseError, OperandTypeError
from foldwise.backends.relational.aggregates import GroupTranslator
from foldwise.backends.relational.conversions import unify
from foldwise.backends.relational.expressions import Expression, RowTranslator
from foldwise.backends.relational.functions import combine_conditions, compare
from foldwise.backends.relational.kinds import FLOAT, ColumnTypes
from foldwise.backends.relational.query import ROW_ID_COLUMN, Columns, Input, Query, Statement, Term


class SortKey(NamedTuple):
    column: str
    descending: bool = False


@dataclass(frozen=True)
class Relation:
    """A table of a query. `columns` are the columns of `table` that are visible to the user.

    `index` lists hidden columns that identify and order the rows, so an engine may reorder rows
    until the final sort. Relations with equal `row_set_id` have the same rows in the same order.
    `in_order` is true if no operator has reordered the rows.
    """

    query: Query
    table: str
    name: str
    columns: Columns
    index: tuple[SortKey, ...]
    row_set_id: str
    in_order: bool = False

    @classmethod
    def scan(
        cls, query: Query, name: str, types: ColumnTypes, non_null_columns: Iterable[Hashable] = ()
    ) -> Relation:
        """Add the input table `name`, whose columns have `types`, to `query`."""
        non_null, new_name = set(non_null_columns), query.generate_name
        source, row_id = new_name("t"), new_name()
        inputs = {n: Term(new_name(), t, n not in non_null, t == FLOAT) for n, t in types.items()}
        query.inputs[source] = Input(name, inputs)
        columns = {n: Term(new_name(), t.type, t.nullable) for n, t in inputs.items()}
        selection = {columns[n].sql: query.replace_nan(term).sql for n, term in inputs.items()}
        table = query.select({row_id: ROW_ID_COLUMN} | selection, source)
        return cls(query, table, name, columns, (SortKey(row_id),), table, in_order=True)

    def project(self, names: Iterable[Hashable]) -> Relation:
        return replace(self, columns={name: self._scope.get_column(name) for name in names})

    def map(self, expressions: Mapping[str, Expression], keep: bool) -> Relation:
        table, terms = self._add_terms(self.table, map(self._scope.to_term, expressions.values()))
        columns = dict(self.columns if keep else {}) | dict(zip(expressions, terms, strict=True))
        return replace(self, table=table, columns=columns)

    def filter(self, condition: Expression) -> Relation:
        term = self._scope.to_term(condition)
        if term.type.kind != "boolean":
            raise OperandTypeError(f"{condition!r:.120} is {term.type}; filter by a comparison.")
        table = self.query.select(self.query.get_columns(self.table), f"{self.table} WHERE {term}")
        return replace(self, table=table, row_set_id=table)

    def order_by(self, keys: Sequence[Expression], descending: Sequence[bool]) -> Relation:
        table, terms = self._add_terms(self.table, (unify(self._scope.to_term(k))[0] for k in keys))
        sort_keys = map(SortKey, (term.sql for term in terms), descending, strict=True)
        return self._with_new_rows(table, self.columns, (*sort_keys, *self.index))

    def aggregate(self, keys: Sequence[str], expressions: Mapping[str, Expression]) -> Relation:
        columns = {name: unify(term)[0] for name, term in self.project(keys).columns.items()}
        grouping = list(dict.fromkeys(term.sql for term in columns.values()))
        groups = GroupTranslator(self._scope, self.table, grouping, self._order)
        results = list(map(groups.to_term, expressions.values()))
        table, terms = self._add_terms(groups.build_table(), results)
        columns = _merge_columns(columns, dict(zip(expressions, terms, strict=True)))
        index = tuple(map(SortKey, grouping or [groups.row_count_column]))
        return self._with_new_rows(table, columns, index)

    def join(self, right: Relation, on: Mapping[str, str], how: str) -> Relation:
        query, right = self.query, right._rename_columns()
        pairs = [(self._scope.get_column(a), right._scope.get_column(b)) for a, b in on.items()]
        try:
            equalities = (compare("=", query, *pair) for pair in pairs)
            condition = combine_conditions("AND", query, *equalities)
        except OperandTypeError as error:
            raise OperandTypeError(f"In the join with {right.name!r} on {[*on]}, {error}") from None
        table = self._select_join(right, f"{how.upper()} JOIN {right.table} ON {condition}")
        shared = {name for name, other in on.items() if name == other}
        key_side = right if how == "right" else self
        left = {n: (key_side if n in shared else self).columns[n] for n in self.columns}
        right_columns = ((name, term) for name, term in right.columns.items() if name not in shared)
        added = ({f"{n}_{right.name}" if n in left else n: term} for n, term in right_columns)
        index = (*right.index, *self.index) if how == "right" else (*self.index, *right.index)
        return self._with_new_rows(table, _merge_columns(left, *added), index)

    def rebase(self, other: Relation) -> Relation:
        """Read this relation from the table of `other`, if that has its rows and all its columns."""
        names, other_names = (self.query.get_columns(side.table).keys() for side in (self, other))
        is_contained = self.row_set_id == other.row_set_id and names <= other_names
        return replace(self, table=other.table) if is_contained else self

    def concatenate(self, right: Relation) -> Relation:
        """Concatenate columns. No join is needed if `right` is derived from this relation."""
        if self.row_set_id == right.row_set_id and self.rebase(right).table == right.table:
            columns = _merge_columns(self.columns, right.columns)
            return replace(self, table=right.table, columns=columns)
        left, left_id = self._add_row_numbers()
        right, right_id = right._rename_columns()._add_row_numbers()
        error = self.query.fail("ConcatFeatures needs tables of equal length; use Join for others.")
        check = f"CASE WHEN {left_id} IS NULL OR {right_id} IS NULL THEN {error} ELSE TRUE END"
        clause = f"FULL JOIN {right.table} ON {left_id} = {right_id} WHERE {check}"
        columns = _merge_columns(left.columns, right.columns)
        return self._with_new_rows(left._select_join(right, clause), columns, (SortKey(left_id),))

    def to_statement(self) -> Statement:
        if not self.columns:
            raise FoldwiseError("The steps leave no columns; keep at least one.")
        order = "" if self.in_order else self._order
        return self.query.to_statement(self.columns, self.table, order)

    @property
    def _scope(self) -> RowTranslator:
        return RowTranslator(self.query, self.columns)

    @property
    def _order(self) -> str:
        keys = (f"{key.column} {'DESC' if key.descending else 'ASC'}" for key in self.index)
        return ", ".join(f"{key} NULLS LAST" for key in keys)

    def _add_terms(self, table: str, terms: Iterable[Term]) -> tuple[str, list[Term]]:
        """Add `terms` as columns of `table`. Return the new table and references to them."""
        added, columns = dict[str, str](), []
        for term in terms:
            name = term.sql if term.sql.isidentifier() else self.query.generate_name()
            added |= {name: term.sql} if name != term.sql else {}
            columns.append(replace(term, sql=name))
        return self.query.extend(table, added), columns

    def _with_new_rows(self, table: str, columns: Columns, index: tuple[SortKey, ...]) -> Relation:
        return Relation(self.query, table, self.name, columns, index, self.query.generate_name("t"))

    def _select_join(self, right: Relation, clause: str) -> str:
        columns = self.query.get_columns(self.table, right.table)
        return self.query.select(columns, f"{self.table} {clause}")

    def _rename_columns(self) -> Relation:
        """Generate new column names, because both sides of a join may be the same table."""
        names = {old: self.query.generate_name() for old in self.query.get_columns(self.table)}
        table = self.query.select({new: old for old, new in names.items()}, self.table)
        columns = {n: replace(term, sql=names[term.sql]) for n, term in self.columns.items()}
        index = tuple(SortKey(names[key.column], key.descending) for key in self.index)
        return replace(self, table=table, columns=columns, index=index)

    def _add_row_numbers(self) -> tuple[Relation, str]:
        row_number = self.query.generate_name()
        column = {row_number: f"row_number() OVER (ORDER BY {self._order})"}
        return replace(self, table=self.query.extend(self.table, column)), row_number


def _merge_columns(*parts: Mapping[Any, Term]) -> dict[Hashable, Term]:
    columns: dict[Hashable, Term] = {}
    for part in parts:
        for name in (name for name in part if name in columns):
            raise FoldwiseError(f"Two columns would be named {name!r}; rename one with Map.")
        columns.update(part)
    return columns
