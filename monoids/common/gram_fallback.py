"""The in-memory fallback for steps whose Gram matrix exceeds the memory limit."""

from typing import Any

from foldwise.monoids.fallback import InMemoryOperator
from foldwise.monoids.operator import FitContext, FitResult, make_budget_error
from foldwise.monoids.requests import FitGenerator
from foldwise.monoids.summaries.counts import ROW_COUNT

# Matrices being accumulated, matrices waiting to be merged, and a decomposition's workspace.
_COPIES = 12


def estimate_gram_memory(width: int, count: int = 1) -> int:
    """Estimate the bytes needed to train from `count` Gram matrices of `width` columns."""
    return _COPIES * 8 * count * width**2


def fit_in_memory_or_raise(
    estimator: Any, context: FitContext, required_bytes: int
) -> FitGenerator[FitResult]:
    """Fit on the collected rows, which are often few in a wide table, or raise BudgetError."""
    fallback, row_count = InMemoryOperator(estimator), (yield ROW_COUNT).value
    if not fallback.can_collect(context, row_count):
        cause = f"what it learns of {context.width:,} columns takes"
        raise make_budget_error(cause, required_bytes, context.memory_limit, "or use fewer columns")
    return (yield from fallback.fit_collected(context, row_count))
