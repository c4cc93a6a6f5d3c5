"""The serializable subset of a job's fitted steps that an executor needs."""

import copy
from collections.abc import Sequence
from typing import Self

from foldwise.backends.columnar.table import Table
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.planning.plan import INP, Step
from foldwise.flows.planning.tasks import Task
from foldwise.flows.runtime.stats import StepTimer
from foldwise.flows.training.model_registry import ModelRegistry
from foldwise.monoids.model import FittedStep


class ModelSnapshot(ModelRegistry):
    """The models that `tasks` apply, without their goals. `names` are the features that they read."""

    def __init__(self, models: ModelRegistry, dataset: Dataset, tasks: Sequence[Task]) -> None:
        super().__init__(dataset, models.regime, StepTimer())
        graph = models.build_task_graph(task._replace(batch=0) for task in tasks)
        applied = [task for task in graph if not task.request]
        self.verified_steps = models.verified_steps & {task.step for task in applied}
        self._keys = {task: models.get_task_key(task) for task in applied}
        keys = {(task.step, task.holdout) for task in applied if task.step is not INP}
        self._models = {key: models.get_model(*key).copy() for key in keys}
        self.names = {name for task in graph for name in models.get_raw_columns(task)}

    def with_table(self, table: Table) -> Self:
        """Return a copy with a new timer, whose dataset scans `table`."""
        snapshot = copy.copy(self)
        snapshot.dataset, snapshot.timer = self.dataset.with_table(table), StepTimer()
        return snapshot

    def get_model(self, step: Step, holdout: int | None) -> FittedStep:
        return self._models[step, holdout]

    def _clarify_error(self, step: Step, holdout: int | None, error: Exception) -> Exception:
        return error  # an executor has neither the goals nor the first rows
