"""Order-dependent steps under a splitter that shuffles the training rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import BudgetError
from foldwise.flows.folds.base import Folds
from foldwise.monoids.fallback import InMemoryOperator
from foldwise.monoids.operator import FitContext, Operator
from foldwise.monoids.requests import AggregateRequest, EpochRequest, FitGenerator, GeneratorDriver
from foldwise.monoids.summaries.counts import ROW_COUNT


class ReorderedRows(Folds):
    """The undivided rows of a nested fit, in the order in which `folds` trains `holdout`."""

    def __init__(self, folds: Folds, holdout: int | None) -> None:
        super().__init__()
        self._folds, self._holdout = folds, holdout

    def is_shuffled(self, holdout: int | None) -> bool:
        return self._folds.is_shuffled(self._holdout)

    def get_row_order(self, holdout: int | None) -> Array | None:
        return self._folds.get_row_order(self._holdout)


@dataclass(frozen=True)
class ReorderedSplitter:
    """The splits that `splitter` makes of the rows in `order`, as indices in data order."""

    splitter: Any
    order: Array

    def split(self, X: Any, y: Any, groups: Any) -> Iterator[tuple[Array, Array]]:
        arguments = (values if values is None else values[self.order] for values in (X, y, groups))
        for train, test in self.splitter.split(*arguments):
            yield self.order[train], self.order[test]


def fit_in_splitter_order(
    generator: FitGenerator[Any], operator: Operator, context: FitContext
) -> FitGenerator[Any]:
    """Delegate to `generator`, but fit in memory if it makes an order-dependent request.

    Only collected rows can be put in the splitter's order.
    """
    if operator.allows_reordering:
        result = yield from generator
        return result if result.fidelity == "in-memory" else replace(result, fidelity="equivalent")
    if context.validation:  # its requests need the row IDs, but not their order
        return (yield from generator)
    for request in (driver := GeneratorDriver(generator)):
        requests = request if isinstance(request, tuple) else (request,)
        uses_row_ids = any(isinstance(r, AggregateRequest) and r.uses_row_ids for r in requests)
        if uses_row_ids or (isinstance(request, EpochRequest) and not request.shuffled):
            in_memory, row_count = InMemoryOperator(operator.estimator), (yield ROW_COUNT).value
            if in_memory.can_collect(context, row_count):
                return (yield from in_memory.fit_collected(context, row_count))
            if uses_row_ids and operator.fidelity == "exact":
                reason = (
                    "they do not fit in memory. Raise memory="
                    if context.allow_collect
                    else "collect=False forbids collecting them. Remove collect=False"
                )
                raise BudgetError(
                    "its result depends on the order of the rows, which this splitter shuffles, "
                    f"and {reason}, or use KFold(shuffle=True) or foldwise.HashedKFold."
                )
        driver.response = yield request
    return driver.result
