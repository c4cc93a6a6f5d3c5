"""Translation of row-wise narwhals expressions to SQL, and three expressions that narwhals lacks."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import narwhals as nw

from foldwise.backends.columnar.schema import Schema
from foldwise.backends.errors import FoldwiseError
from foldwise.backends.relational import arithmetic, datetime_functions, functions, narwhals_compat
from foldwise.backends.relational.conversions import cast
from foldwise.backends.relational.narwhals_compat import ExprNode, format_nodes, get_nodes
from foldwise.backends.relational.query import Query, Term

#: An expression, or the name of a column.
type Expression = nw.Expr | str
type Nodes = Sequence[ExprNode]

MAX_DEPTH = 200
# Some operations repeat an operand, so the SQL grows exponentially with their nesting depth.
_MAX_SQL_LENGTH = 2_000_000
_RULES = arithmetic.RULES | functions.RULES | datetime_functions.RULES


def hashed(value: Expression) -> nw.Expr:
    """Hash a value to a non-negative integer that is the same on every backend.

    Parameters
    ----------
    value : str or narwhals.Expr
        A column name or an expression of text, numbers or booleans.

    Returns
    -------
    narwhals.Expr
        The first 52 bits of the MD5 digest of the value as text. A missing value stays missing.

    Examples
    --------
    >>> import pandas as pd
    >>> from foldwise.relational import Map, hashed
    >>> frame = pd.DataFrame({"user": ["a", "b", "a"]})
    >>> Map({"bucket": hashed("user") % 16}).fit_transform(frame)["bucket"].tolist()
    [11.0, 2.0, 11.0]
    """
    return narwhals_compat.append_node(_to_expression(value), "hash")


def replace(value: Expression, mapping: Mapping[Any, Any]) -> nw.Expr:
    """Replace the values that are keys of `mapping`, and leave the others unchanged.

    Parameters
    ----------
    value : str or narwhals.Expr
        A column name or an expression.
    mapping : dict
        The replacement for each value. The key None matches missing values.

    Returns
    -------
    narwhals.Expr
        The replaced values.

    Examples
    --------
    >>> import pandas as pd
    >>> from foldwise.relational import Map, replace
    >>> frame = pd.DataFrame({"size": ["S", "M"]})
    >>> Map({"size": replace("size", {"S": "small"})}).fit_transform(frame)["size"].tolist()
    ['small', 'M']
    """
    return _to_expression(value).replace_strict(dict(mapping), default=_to_expression(value))


def collect_set(value: Expression) -> nw.Expr:
    """Collect the distinct values of each group. Use it in `Aggregate`.

    Parameters
    ----------
    value : str or narwhals.Expr
        A column name or an expression of text, numbers or booleans.

    Returns
    -------
    narwhals.Expr
        A sorted list for each group, without missing values. The lists are held in memory.

    Examples
    --------
    >>> from sklearn.pipeline import make_pipeline
    >>> from foldwise.relational import Aggregate, GroupBy, collect_set
    >>> steps = make_pipeline(GroupBy(["user"]), Aggregate({"items": collect_set("item")}))
    """
    return _to_expression(value).unique()


def _to_expression(value: Any) -> nw.Expr:
    if not isinstance(value, nw.Expr | str):
        raise FoldwiseError(
            f"{value!r:.80} is not an expression; use col(name), or lit(value) for a constant."
        )
    return nw.col(value) if isinstance(value, str) else value


class RowTranslator:
    """Translate expressions that have one value per row of a table with `columns`."""

    def __init__(self, query: Query, columns: Mapping[Hashable, Term]) -> None:
        self.query, self.columns = query, columns

    def to_term(self, value: Expression) -> Term:
        return self.query.replace_nan(self.translate(get_nodes(_to_expression(value)), 0))

    def translate(self, nodes: Nodes, depth: int) -> Term:
        """Translate a chain of nodes, each of which operates on the result of its predecessors."""
        *input_nodes, node = nodes
        if depth > MAX_DEPTH:
            raise FoldwiseError(f"An expression is over {MAX_DEPTH} operations deep; split it.")
        if not node.kind.is_elementwise:
            return self.translate_aggregate(input_nodes, node, depth + 1)
        if node.name in ("col", "nth"):
            return self.translate_column(node)
        if node.name == "lit":
            value, dtype = self.query.bind(node.kwargs["value"]), node.kwargs["dtype"]
            return cast(self.query, value, dtype) if dtype else value
        if node.name not in _RULES:
            raise make_unsupported_error(node)
        operands = [self.translate(input_nodes, depth + 1)] if input_nodes else []
        operands += [self._translate_operand(value, node, depth + 1) for value in node.exprs]
        if node.name not in arithmetic.RULES:
            operands = list(map(self.query.replace_nan, operands))
        try:
            term = _RULES[node.name](self.query, *operands, **node.kwargs)
        except FoldwiseError as error:
            raise type(error)(f"In {format_nodes(*nodes)}, {error}") from None
        if len(term.sql) > _MAX_SQL_LENGTH:
            raise FoldwiseError("An expression is too long; split it over Maps, or use a Join.")
        return term

    def translate_column(self, node: ExprNode) -> Term:
        [keys] = node.kwargs.values()
        if len(keys) != 1:
            raise FoldwiseError(f"{node!r:.80} is several columns; write an expression for each.")
        if node.name == "col":
            return self.get_column(keys[0])
        if not -(count := len(self.columns)) <= keys[0] < count:
            raise FoldwiseError(f"nth({keys[0]}) is past the table's {count} columns.")
        return list(self.columns.values())[int(keys[0])]

    def get_column(self, name: Hashable) -> Term:
        if name not in self.columns:
            Schema(dict.fromkeys(self.columns, "")).require_columns([name], "column")
        return self.columns[name]

    def translate_aggregate(self, input_nodes: Nodes, node: ExprNode, depth: int) -> Term:
        raise FoldwiseError(
            f"{format_nodes(*input_nodes, node)} depends on other rows. Use a step that learns it, "
            "such as StandardScaler, or prepare the data with GroupBy, Aggregate and Join."
        )

    def _translate_operand(self, value: Any, node: ExprNode, depth: int) -> Term:
        if isinstance(value, nw.Expr) or (isinstance(value, str) and not node.str_as_lit):
            return self.translate(get_nodes(_to_expression(value)), depth)
        return self.query.bind(value)


def make_unsupported_error(node: ExprNode) -> FoldwiseError:
    return FoldwiseError(
        f"The operation {node.name!r} is not supported; docs/relational.md lists those that are."
    )
