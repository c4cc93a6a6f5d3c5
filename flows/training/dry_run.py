"""A fit on the first rows, which finds each step's output width before the full run starts."""

import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace

from foldwise.backends.columnar.batch import Batch, LazyBatch, materialize
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import BudgetError
from foldwise.flows.folds.base import Folds
from foldwise.flows.planning.plan import PlannedEstimator, Step
from foldwise.flows.runtime.tracker import Tracker
from foldwise.flows.training.goals import Goal
from foldwise.flows.training.job import JobResources, create_job
from foldwise.flows.training.passes import LocalPassExecutor
from foldwise.flows.training.step_errors import handle_step_errors
from foldwise.flows.training.trainer import Trainer
from foldwise.monoids.fallback import InMemoryOperator
from foldwise.monoids.operator import FitContext, Operator, suppress_warnings
from foldwise.storage.sources import read
from foldwise.storage.store.store import Store

# Up to this many rows, the full run is about as fast as a dry run.
_MAX_ROWS_WITHOUT_DRY_RUN = 20_000


class DryRun:
    """Trains `steps` on `rows`, by default the head. An encoding of all rows may have more columns."""

    def __init__(
        self,
        trainer: Trainer,
        pipelines: Sequence[PlannedEstimator],
        steps: Iterable[Step],
        rows: Table | None = None,
    ) -> None:
        self._job = job = trainer.job
        store = Store(f"memory://foldwise/{uuid.uuid4().hex}")
        source = read((rows or job.source.head()).to_pandas())
        source.form = job.source.form
        options = replace(job.options, collect=True)
        resources = JobResources(
            source,
            options,
            store,
            store.results,
            store.results,
            Tracker(),
            0,
            job.create_step_input,
        )
        sample_job = create_job(resources, LocalPassExecutor(), True, job.budget)
        roles = replace(trainer.dataset.roles, features=tuple(trainer.dataset.features))
        view = trainer.dataset.view.without_selections()
        dataset = sample_job.create_dataset(roles).with_view(view, Folds())
        self._trainer = Trainer(sample_job, dataset, validation=trainer.goal_factory.validation)
        try:
            with suppress_warnings():
                self._trainer.prepare_pipelines(pipelines)
                self._trainer.run_goals(list(map(self.get_goal, steps)), strict=False)
            self._rows = dataset.scan_batch(0, dataset.features, keep=False)
        finally:
            store.results.clear()

    def get_goal(self, step: Step) -> Goal:
        return self._trainer.goal_factory.get_goal(step, None)

    def get_fit_context(self, step: Step, with_sample: bool = True) -> FitContext | None:
        """Return the context that `step` will get, or None if its inputs failed on so few rows."""
        goal = self.get_goal(step)
        if not all(dependency.result for dependency in goal.dependencies):
            return None
        return replace(
            self._trainer.goal_factory.get_fit_context(step, None),
            allow_collect=self._job.options.collect,
            column_names=self._trainer.models.get_input_names(goal.task),
            sample=materialize(self.get_input(step)) if with_sample else None,
        )

    def get_input(self, step: Step) -> Batch | LazyBatch:
        """Return the rows as `step` receives them."""
        return self._trainer.goal_factory.apply_steps(step.inputs[0], None, self._rows)


def check_memory_early(
    trainer: Trainer, pipelines: Sequence[PlannedEstimator], row_fraction: float = 1.0
) -> None:
    """Raise `BudgetError` if a step clearly cannot be fitted on `row_fraction` of the rows."""
    all_steps = (step for pipeline in pipelines for step in pipeline.output.upstream)
    if not (steps := [step for step in all_steps if _needs_memory_check(step.operator)]):
        return
    row_count = row_fraction * (trainer.job.source.estimate_rows() or 0)
    if row_count <= _MAX_ROWS_WITHOUT_DRY_RUN:
        return
    ancestors = (ancestor for step in steps for ancestor in step.upstream[1:-1])
    dry_run = DryRun(trainer, pipelines, ancestors)
    for step in steps:
        assert isinstance(step.operator, InMemoryOperator)
        if context := dry_run.get_fit_context(step):
            with handle_step_errors(), trainer.models.track_step(step):
                # The estimate may be high. The step checks again once the rows are counted.
                try:
                    step.operator.check_minimum_memory(context, int(0.7 * row_count))
                except BudgetError:
                    step.operator.check_minimum_memory(context, int(row_count))


def _needs_memory_check(operator: Operator) -> bool:
    return isinstance(operator, InMemoryOperator) and operator.can_refuse_rows
