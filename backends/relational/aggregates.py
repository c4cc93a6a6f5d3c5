"""Translation of aggregates, which ignore missing values.

The engines' own median, mode and first keep a whole group in memory or break ties arbitrarily.
These translations rank a group's rows with a window function, which can spill, and select by rank.
"""

from collections.abc import Sequence
from dataclasses import replace

from foldwise.backends.errors import FoldwiseError
from foldwise.backends.relational.conversions import require_kind, to_float, to_number, unify
from foldwise.backends.relational.expressions import Nodes, RowTranslator, make_unsupported_error
from foldwise.backends.relational.kinds import FLOAT, INTEGER, Type
from foldwise.backends.relational.narwhals_compat import ExprNode, format_nodes
from foldwise.backends.relational.query import Term


class GroupTranslator(RowTranslator):
    """Translate expressions that have one value per group. `order` is the SQL order of the rows."""

    def __init__(self, rows: RowTranslator, table: str, keys: Sequence[str], order: str) -> None:
        super().__init__(rows.query, rows.columns)
        self._rows, self._table, self._keys, self._order = rows, table, keys, order
        #: The name of the column with each group's row count.
        self.row_count_column = self.query.generate_name()
        self._results = {self.row_count_column: "count(*)"}
        self._added_columns: dict[str, str] = {}

    def build_table(self) -> str:
        """Add a table with the keys and the aggregates translated so far, and return its name."""
        grouping = f" GROUP BY {', '.join(self._keys)}" if self._keys else ""
        keys = {key: key for key in self._keys}
        return self.query.select(self._results | keys, self._table + grouping)

    def translate_column(self, node: ExprNode) -> Term:
        raise FoldwiseError(f"{node!r:.80} has many values in a group; add .sum() or .first().")

    def translate_aggregate(self, input_nodes: Nodes, node: ExprNode, depth: int) -> Term:
        if node.name == "len":
            return Term(self.row_count_column, INTEGER)
        if not input_nodes or any(value for name, value in node.kwargs.items() if name != "keep"):
            raise make_unsupported_error(node)
        value = self.query.replace_nan(self._rows.translate(input_nodes, depth))
        try:
            result = self._reduce(node, replace(value, sql=self._add_column(value.sql)))
        except FoldwiseError as error:
            raise type(error)(f"In {format_nodes(*input_nodes, node)}: {error}") from None
        self._results[name := self.query.generate_name()] = result.sql
        return replace(result, sql=name)

    def _reduce(self, node: ExprNode, value: Term) -> Term:
        [value] = unify(value)
        match node.name:
            case "count":
                return Term(f"count({value})", INTEGER)
            case "min" | "max":
                return Term(f"{node.name}({value})", value.type)
            case "sum":
                sum_type = to_number(value).type
                self.query.adds_floats |= sum_type == FLOAT
                sql = f"CAST(coalesce(sum({to_number(value)}), 0) AS {sum_type.sql})"
                return Term(sql, sum_type, may_be_nan=sum_type == FLOAT)
            case "mean":
                self.query.adds_floats = True
                return Term(f"avg({to_float(value)})", FLOAT, may_be_nan=True)
            case "median":
                rank = self._add_rank(f"{value} NULLS LAST")
                count = self._add_window(f"count({value})")
                is_middle = f"2 * CAST({rank} AS BIGINT) BETWEEN {count} AND {count} + 2"
                sql = f"avg(CASE WHEN {is_middle} THEN {to_float(value)} END)"
                return Term(sql, FLOAT, may_be_nan=True)
            case "mode":
                count = self._add_window(f"count({value})", extra_keys=[value.sql])
                return self._select_first(value, f"{count} DESC, {value}")
            case "first":
                return self._select_first(value, f"{value} IS NULL, {self._order}")
            case "unique":
                value = require_kind(value, "text", "integer", "float", "boolean")
                rank = self._add_window("row_number()", f"ORDER BY {self._order}", [value.sql])
                sql = self.query.render("sorted_list", value, f"{rank} = 1 AND {value} IS NOT NULL")
                return Term(sql, Type("list", inner=value.type))
        raise make_unsupported_error(node)

    def _select_first(self, value: Term, order: str) -> Term:
        return Term(f"max(CASE WHEN {self._add_rank(order)} = 1 THEN {value} END)", value.type)

    def _add_rank(self, order: str) -> str:
        return self._add_window("row_number()", f"ORDER BY {order}")

    def _add_window(self, function: str, order: str = "", extra_keys: Sequence[str] = ()) -> str:
        keys = ", ".join([*self._keys, *extra_keys])
        return self._add_column(f"{function} OVER ({keys and 'PARTITION BY '}{keys} {order})")

    def _add_column(self, sql: str) -> str:
        """Add the expression `sql` as a column of the ungrouped rows, and return its name."""
        if sql not in self._added_columns:
            self._added_columns[sql] = self.query.generate_name()
            self._table = self.query.extend(self._table, {self._added_columns[sql]: sql})
        return self._added_columns[sql]
