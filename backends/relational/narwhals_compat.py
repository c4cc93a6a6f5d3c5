"""The only module that uses narwhals' private API. Importing it fails if a name is gone."""

from collections.abc import Sequence
from operator import attrgetter

import narwhals as nw
from narwhals._expression_parsing import ExprKind, ExprNode

__all__ = ["ExprNode", "append_node", "format_nodes", "get_nodes"]


def get_nodes(expression: nw.Expr) -> Sequence[ExprNode]:
    """Return the operations of `expression`, in order of application."""
    return expression._nodes


def append_node(expression: nw.Expr, name: str) -> nw.Expr:
    """Return `expression` followed by the element-wise operation `name`."""
    return expression._append_node(ExprNode(ExprKind.ELEMENTWISE, name))


def format_nodes(*nodes: ExprNode) -> str:
    """Return the expression that `nodes` form, truncated for an error message."""
    return f"{nw.Expr(*nodes)!r:.120}"


try:
    _node = get_nodes(append_node(nw.col("x"), "hash"))[-1]
    attrgetter("name", "kind.is_elementwise", "exprs", "kwargs", "str_as_lit")(_node)
except (AttributeError, TypeError) as error:
    raise ImportError(f"foldwise does not support narwhals {nw.__version__}: {error}") from error
