"""The input of full-data fits: its batches, and what the fits on that input share."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from foldwise.backends.columnar.batch import Batch, stack
from foldwise.backends.runtime.cancellation import check_cancelled
from foldwise.flows.training.batch_evaluator import BatchEvaluator
from foldwise.flows.training.model_registry import ModelRegistry
from foldwise.flows.training.reductions import Reduction


@dataclass(frozen=True)
class FitInput:
    """The input of `reduction` in the batches `indices`, which is computed anew on each iteration."""

    reduction: Reduction
    models: ModelRegistry
    keep_batches: bool
    indices: Sequence[int]

    def __iter__(self) -> Iterator[Batch]:
        for index in self.indices:
            check_cancelled()
            if not self.reduction.is_idle(index):
                task, dataset = self.reduction.get_task(index), self.reduction.dataset
                evaluator = BatchEvaluator([task], self.models, dataset, self.keep_batches)
                yield from iter_slices(evaluator.get_inputs(task))

    def collect_rows(self, check_memory: Callable[[int], None]) -> Batch:
        """Return all rows as one batch, in the order of scikit-learn's splitter."""
        chunks, size = [], 0
        for chunk in self:
            chunks.append(chunk)
            size += chunk.nbytes
            check_memory(size)  # for the stacked copy
        batch = replace(stack(chunks), fold=None)
        chunks.clear()
        if len(self.reduction.folds) > 1:
            batch = batch.take(batch.row_ids.argsort(kind="stable"))
        order = self.reduction.dataset.folds.get_row_order(self.reduction.task.holdout)
        return batch if order is None else batch.take(order)


def iter_slices(inputs: Iterable[Any]) -> Iterator[Batch]:
    return (chunk for batch in inputs if len(batch) for chunk in batch.iter_slices())


class SharedValues(ExitStack):
    """Values such as binned rows, which consecutive fits on one input create only once."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[Hashable, Any] = {}
        self.callback(self._values.clear)

    def get_value[T](self, key: Hashable, create: Callable[[], T]) -> T:
        if key not in self._values:
            self._values[key] = create()
        value: T = self._values[key]
        return value
