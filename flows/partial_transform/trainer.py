"""The single pass of the partial-transform regime, with a checkpoint after each batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from foldwise.backends.columnar.batch import Batch, LazyBatch, materialize
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.partial_transform.learning_curve import (
    LearningCurve,
    LearningCurveConfig,
    LearningCurveScorer,
)
from foldwise.flows.partial_transform.running_state import RunningState, UnknownClassError
from foldwise.flows.planning.plan import INP, PlannedEstimator, Step
from foldwise.flows.planning.rules import Chainer
from foldwise.flows.planning.tasks import Task
from foldwise.flows.reporting.sections import format_learning_curve
from foldwise.flows.runtime.scheduler import Node
from foldwise.flows.training.step_errors import handle_step_errors
from foldwise.flows.training.trainer import Trainer
from foldwise.monoids.fallback import SequentialOperator
from foldwise.monoids.summaries.counts import LABEL_COUNTS, ValueCounts
from foldwise.storage.hashing.keys import combine_keys, compute_code_fingerprint

type _Outputs = dict[Step, Batch | LazyBatch]


@dataclass
class _Checkpoint:
    """The training state after `batch_count` batches, whose combined key is `key`."""

    key: str
    state: RunningState
    batch_count: int = 0
    curve: LearningCurve = field(default_factory=LearningCurve)


class PartialTransformTrainer:
    """Trains one pipeline. After each batch, the model is lowered from the summaries so far."""

    def __init__(
        self, trainer: Trainer, pipeline: PlannedEstimator, config: LearningCurveConfig
    ) -> None:
        self._trainer, self._job, self._dataset = trainer, trainer.job, trainer.dataset
        self._pipeline, self._patience = pipeline, config.patience
        self._steps = pipeline.output.upstream[1:]
        for step in self._steps:
            _check_incremental(step)
        self._scorer = LearningCurveScorer(trainer, pipeline, config)
        #: The nodes of the latest batch, and the trainer that has the steps fitted up to it.
        self._nodes: dict[Task, Node] = {}
        self._latest: Trainer | None = None

    def train(self) -> tuple[Any, Trainer]:
        """Return the last model, or the best one with `patience`, and a trainer for the report."""
        try:
            self._run_pass(None)
        except UnknownClassError:
            self._run_pass(self._trainer.compute_aggregate("Classes", LABEL_COUNTS))
        if self._latest is None:
            raise self._dataset.create_empty_error()
        curve = self._checkpoint.curve
        if (model := curve.best_model) is None:
            model = self._latest.goal_factory.assemble_estimator(self._pipeline, None)
        vars(model)["learning_curve_"] = curve.points
        self._job.stats.report_sections.append(format_learning_curve(curve.points))
        return model, self._latest

    def _run_pass(self, labels: ValueCounts | None) -> None:
        job, dataset, operators = self._job, self._dataset, [step.operator for step in self._steps]
        keys = dataset.base_key, dataset.get_schema_key(dataset.features)
        code = compute_code_fingerprint(*keys, operators, self._scorer.identity, labels)
        checkpoint_key = key = self._trainer.models.get_code_key(code)
        saved = job.spills.get(checkpoint_key)
        self._checkpoint, self._latest = _Checkpoint(key, RunningState(labels)), None
        job.stats.pass_count += 1
        for index in dataset.manifest:
            key = combine_keys(key, dataset.get_batch_key(index))
            if saved and index < saved.batch_count:
                dataset.release_partition(index)
                if index + 1 < saved.batch_count and dataset.manifest.has_partition(index + 1):
                    continue
                if saved.key != key:  # the data has changed since the checkpoint
                    job.spills.remove(checkpoint_key)
                    self._run_pass(labels)
                    return
                self._checkpoint = saved
                if saved.curve.row_count:
                    self._latest = self._lower_steps(Trainer(job, dataset))
            else:
                self._process_batch(index)
                self._checkpoint.key, self._checkpoint.batch_count = key, index + 1
                job.spills.put(checkpoint_key, self._checkpoint)
            batch_count = dataset.manifest.estimate_count(job.source)
            job.tracker.report_progress("Training batch by batch", index + 1, batch_count)
            if self._checkpoint.curve.points_since_best == self._patience:
                break

    def _process_batch(self, index: int) -> None:
        curve, trainer = self._checkpoint.curve, Trainer(self._job, self._dataset)
        outputs: _Outputs = {}
        self._run_tasks(index, partial(self._execute_task, trainer, outputs))
        if len(batch := materialize(outputs[INP])):
            if self._latest:
                self._scorer.score_next_batch(curve, self._latest.goal_factory, batch)
            curve.row_count += len(batch)
            self._latest = self._lower_steps(trainer)
            self._scorer.score_validation_set(curve, trainer.goal_factory)

    def _run_tasks(self, index: int, execute: Callable[[Task], None]) -> None:
        """Run the tasks of batch `index`, fused or as one node each, after the previous batch's."""
        goals = [Task("combine", step, index, prefix=True) for step in self._steps]
        graph = Chainer("partial-transform", self._dataset.folds).build_graph(goals, [index])
        self._job.runner.plan_fusion(len(graph), 1)
        if self._job.runner.is_fused:
            name, parents = list(graph)[-1].name, list(set(self._nodes.values()))
            nodes = dict.fromkeys(graph, Node(name, lambda: list(map(execute, graph))[-1], parents))
        else:
            nodes = {}
            for task, dependencies in graph.items():
                parents = list(filter(None, map((self._nodes | nodes).get, dependencies)))
                function = partial(execute, task)
                nodes[task] = Node(task.name, function, parents, step=task.step.depth, batch=index)
        self._job.runner.run_nodes(list(dict.fromkeys(nodes.values())))
        self._nodes = nodes

    def _execute_task(self, trainer: Trainer, outputs: _Outputs, task: Task) -> None:
        step, state, factory = task.step, self._checkpoint.state, trainer.goal_factory
        if step is INP:
            outputs[INP] = self._dataset.scan_batch(task.batch or 0, self._dataset.features)
        elif len(outputs[INP]):
            inputs = [outputs[parent] for parent in step.inputs if task.operation != "combine"]
            with handle_step_errors(), trainer.models.track_step(step):
                if task.operation == "transform":
                    outputs[step] = state.lower_step(factory, step).apply(inputs, verify=True)
                elif task.operation == "partial_fit":
                    state.partial_fit(step, inputs[:1])
                elif task.operation == "to_monoid":
                    state.to_monoid(factory, step, inputs[:1])
                else:
                    state.lower_step(factory, step)

    def _lower_steps(self, trainer: Trainer) -> Trainer:
        for step in self._steps:
            self._checkpoint.state.lower_step(trainer.goal_factory, step)
        return trainer


def _check_incremental(step: Step) -> None:
    if step.operator.max_passes not in (0, 1) and not isinstance(step.operator, SequentialOperator):
        raise FoldwiseError(f"{step} does not learn batch by batch; use the full-transform regime.")
    if step.operator.fidelity == "in-memory":
        raise FoldwiseError(f"{step} has no partial_fit; use the full-transform regime.")
