"""Evaluation of the tasks on one batch. An output is freed as soon as its last reader has it."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch, LazyBatch, materialize
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.planning.tasks import Task
from foldwise.flows.training.model_registry import ModelRegistry
from foldwise.flows.training.reductions import Reduction
from foldwise.flows.training.step_errors import handle_step_errors

#: Receives a reduction, and its summary of a batch or its state after the batch.
type _ResultCallback = Callable[[Reduction, Any], None]


class BatchEvaluator:
    """Computes the inputs and outputs of `tasks`. Tasks with equal keys run once.

    `keep_batches` caches the scanned batch. `get_cached` returns a task's cached output, or None.
    A step's exception is raised as a `StepError`.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        models: ModelRegistry,
        dataset: Dataset,
        keep_batches: bool = True,
        get_cached: Callable[[Task], Batch | LazyBatch | None] = lambda task: None,
    ) -> None:
        self.tasks, self.models, self._dataset = set(tasks), models, dataset
        self._keep_batches, self._get_cached = keep_batches, get_cached
        self._graph = graph = models.build_task_graph(tasks)
        self._columns = {name for task in graph for name in models.get_raw_columns(task)}
        if any(task.operation == "split" for task in tasks):  # its readers are not known yet
            self._columns.update(dataset.required_features)
        self._outputs: dict[Hashable, Batch | LazyBatch] = {}
        distinct = {task if task.request else self._get_key(task): task for task in graph}
        inputs = (parent for task in distinct.values() for parent in graph[task])
        self._reader_counts = Counter(map(self._get_key, inputs))

    def get_inputs(self, task: Task) -> list[Batch | LazyBatch]:
        batches = list(map(self.get_output, self._graph[task]))
        if task.input_kind != "source":
            return batches
        names = self.models.get_raw_columns(task)
        raw_batches = map(materialize, batches)
        return [replace(raw, X=features.to_table(raw.X).select(names)) for raw in raw_batches]

    def get_output(self, task: Task) -> Batch | LazyBatch:
        key = self._get_key(task)
        if key not in self._outputs:
            cached = self._get_cached(task)
            if isinstance(cached, Batch) and task.operation == "split":
                cached = cached if self._columns <= {*features.to_table(cached.X).names} else None
            self._outputs[key] = self._compute_output(task) if cached is None else cached
        self._reader_counts[key] -= 1
        return self._outputs[key] if self._reader_counts[key] > 0 else self._outputs.pop(key)

    def train_reductions(
        self, reductions: Iterable[Reduction], index: int, strict: bool, on_result: _ResultCallback
    ) -> None:
        """Train each reduction on batch `index`. One whose task is not in `tasks` gets no inputs."""
        for reduction in reductions:
            task = reduction.get_task(index)
            with handle_step_errors(strict, reduction.fail):
                inputs = self.get_inputs(task) if task in self.tasks else []
                if reduction.wait_for_batch(index):
                    with self.models.track_step(task.step, task.holdout):
                        result = reduction.train(inputs)
                    on_result(reduction, result)

    def _get_key(self, task: Task) -> Hashable:
        return self.models.get_task_key(task), task.fold

    def _compute_output(self, task: Task) -> Batch | LazyBatch:
        if task.operation == "scan":
            return self._dataset.scan_batch(task.batch or 0, self._columns, self._keep_batches)
        inputs = self.get_inputs(task)
        if task.operation == "split":
            return self._dataset.folds.split(materialize(inputs[0]), task.fold or 0)
        with self.models.track_step(task.step, task.holdout):
            model = self.models.get_model(task.step, task.holdout)
            verify = task.step not in self.models.verified_steps
            return model.apply(inputs, task.operation, task.training, verify)


def evaluate_task(task: Task, models: ModelRegistry) -> Batch | LazyBatch:
    """Return the output of the apply task `task`, without caching the batch that it scans."""
    with handle_step_errors():
        return BatchEvaluator([task], models, models.dataset, keep_batches=False).get_output(task)
