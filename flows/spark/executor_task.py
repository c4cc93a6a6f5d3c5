"""The executor's side of a pass: the train tasks on each of its batches."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from foldwise.backends.columnar.table import Table
from foldwise.backends.spark.stages import CapturedFailure
from foldwise.flows.data.dataset import RowCounts
from foldwise.flows.spark.dataset import IndexedTables
from foldwise.flows.spark.model_snapshot import ModelSnapshot
from foldwise.flows.spark.tree_reduce import IndexedSummary
from foldwise.flows.training.batch_evaluator import BatchEvaluator
from foldwise.flows.training.reductions import Reduction, SequentialReduction, TreeReduction
from foldwise.monoids.monoid import combine, get_summary_size


class SummaryTooLargeError(Exception):
    """`args` are the index of a reduction, and a placeholder that reports its summary's size."""


@dataclass(eq=False)
class ExecutorResult:
    """The results of some batches. Reductions and steps are keyed by index in the `ExecutorTask`."""

    results: dict[int, Any] = field(default_factory=dict)
    failures: dict[int, CapturedFailure] = field(default_factory=dict)
    seconds: Counter[Any] = field(default_factory=Counter)
    row_counts: dict[int, RowCounts] = field(default_factory=dict)
    max_size: int = 0

    def combine(self, other: ExecutorResult) -> ExecutorResult:
        failures = other.failures | self.failures
        results = {
            index: combine(self.results.get(index), other.results.get(index))
            for index in (self.results.keys() | other.results.keys()) - failures.keys()
        }
        for index, summary in results.items():
            if get_summary_size(summary) > self.max_size:
                raise SummaryTooLargeError(index, _to_placeholder(summary))
        seconds, row_counts = self.seconds + other.seconds, self.row_counts | other.row_counts
        return ExecutorResult(results, failures, seconds, row_counts, self.max_size)


class ExecutorTask:
    """The description of a pass, which is broadcast once and never modified."""

    def __init__(
        self, models: ModelSnapshot, reductions: Sequence[Reduction], strict: bool, max_size: int
    ) -> None:
        self._models, self._strict, self._max_size = models, strict, max_size
        self._arguments = [(item.task, item.key, item.folds, models.dataset) for item in reductions]
        graph = models.build_task_graph(reduction.get_task(0) for reduction in reductions)
        self.steps = list(dict.fromkeys(task.step for task in graph))

    def lift_batches(
        self, indices: Sequence[int], _: int, tables: IndexedTables
    ) -> Iterator[IndexedSummary]:
        """Run `to_monoid` on each batch, for the reductions at `indices`."""
        reductions = {index: TreeReduction(*self._arguments[index]) for index in indices}
        for batch_index, table in tables:
            yield batch_index, self._train_reductions(reductions, batch_index, table)

    def fit_batches(
        self, _: int, tables: IndexedTables, starts: dict[int, tuple[int, Any]]
    ) -> Iterator[ExecutorResult]:
        """Run `partial_fit` on each batch. `starts` has each reduction's first batch and state."""
        reductions = {index: SequentialReduction(*self._arguments[index]) for index in starts}
        for index, reduction in reductions.items():
            reduction.resume(*starts[index])
        total = ExecutorResult()
        for batch_index, table in tables:
            for reduction in reductions.values():  # only the driver commits batches
                reduction.resume(max(batch_index, reduction.next_index), reduction.state)
            total = total.combine(self._train_reductions(reductions, batch_index, table))
        total.results = {key: item.state for key, item in reductions.items() if not item.failure}
        yield total

    def _train_reductions(
        self, reductions: Mapping[int, Reduction], batch_index: int, table: Table
    ) -> ExecutorResult:
        models = self._models.with_table(table)
        active = {item: key for key, item in reductions.items() if not item.is_idle(batch_index)}
        tasks = [reduction.get_task(batch_index) for reduction in active]
        result = ExecutorResult(row_counts=models.dataset.row_counts, max_size=self._max_size)

        def record_summary(reduction: Reduction, summary: Any) -> None:
            if isinstance(reduction, TreeReduction):
                result.results[active[reduction]] = summary

        evaluator = BatchEvaluator(tasks, models, models.dataset)
        evaluator.train_reductions(active, batch_index, self._strict, record_summary)
        for reduction, index in active.items():
            if reduction.failure:
                result.failures[index] = CapturedFailure.from_exception(reduction.failure)
        step_indices = {step: index for index, step in enumerate(self.steps)}
        for (step, holdout), seconds in models.timer.seconds.items():
            result.seconds[step_indices[step], holdout] = seconds  # type: ignore[assignment]
        return result


def _to_placeholder(summary: Any) -> Any:
    if isinstance(summary, tuple):
        return tuple(map(_to_placeholder, summary))
    return SimpleNamespace(nbytes=get_summary_size(summary))
