"""The fitted steps of a job, and the cache keys and columns of the tasks that apply them."""

import time
import uuid
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain

from foldwise.backends.columnar.table import Table
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.planning.plan import INP, Step
from foldwise.flows.planning.rules import Chainer, build_dependency_graph
from foldwise.flows.planning.tasks import BATCH_OPERATIONS, Task
from foldwise.flows.runtime.scheduler import Node
from foldwise.flows.runtime.stats import StepTimer
from foldwise.flows.training.error_context import add_column_context
from foldwise.flows.training.goals import Goal, StepGoals
from foldwise.flows.training.step_errors import attribute_errors
from foldwise.monoids.common.composition import ColumnSelection
from foldwise.monoids.model import FittedStep
from foldwise.monoids.requests import AggregateRequest
from foldwise.storage.hashing.keys import CodeFingerprint, combine_keys


class ModelRegistry:
    """One goal per `(step, holdout)`, whose result is the fitted step."""

    def __init__(self, dataset: Dataset, regime: str, timer: StepTimer) -> None:
        self.dataset, self.regime, self.timer = dataset, regime, timer
        self.goals: StepGoals = {}
        #: The steps that a reduction tests for row dependence, so that `apply` need not.
        self.verified_steps: set[Step] = set()
        self._keys: dict[Task, str] = {}
        self._nonce = uuid.uuid4().hex

    @contextmanager
    def track_step(self, step: Step, holdout: int | None = None) -> Iterator[None]:
        """Attribute the block's time and errors to `step`. Use it inside `handle_step_errors`."""
        start = time.perf_counter()
        try:
            with attribute_errors(step, partial(self._clarify_error, step, holdout)):
                yield
        finally:
            self.timer.add_seconds(step, holdout, time.perf_counter() - start)

    def get_chainer(self, task: Task) -> Chainer:
        """Return the rules for `task`: full-transform if it reads all rows, as a refit does."""
        reads_all_rows = task.fold is None and task.holdout is None
        return Chainer("full-transform" if reads_all_rows else self.regime, self.dataset.folds)

    def get_input_tasks(self, task: Task) -> list[Task]:
        """Return the tasks whose output batches `task` reads."""
        dependencies = self.get_chainer(task).get_dependencies(task)
        return [left for left in dependencies if left.operation in BATCH_OPERATIONS]

    def get_goal(self, step: Step, holdout: int | None) -> Goal:
        return self.goals[step, holdout if step.depends_on_training else None]

    def get_model(self, step: Step, holdout: int | None) -> FittedStep:
        model: FittedStep = self.get_goal(step, holdout).result
        return model

    def release_model(self, step: Step, holdout: int) -> None:
        """Free a final estimator that will not be applied again, and keep only its fidelity."""
        goal = self.get_goal(step, holdout)
        if goal.result and not step.has_consumers:
            fit_result = replace(goal.result.fit_result, estimator=None)
            goal.result = FittedStep(step.operator, fit_result, ())

    def get_producer_nodes(self, tasks: Iterable[Task]) -> list[Node]:
        """Return the nodes that trained the models which `tasks` apply."""
        parents = chain(*(self.get_chainer(task).get_dependencies(task) for task in tasks))
        combines = (parent for parent in parents if parent.operation == "combine")
        goals = dict.fromkeys(self.get_goal(task.step, task.holdout) for task in combines)
        return [goal.node for goal in goals if goal.node]

    def build_task_graph(self, tasks: Iterable[Task]) -> dict[Task, Sequence[Task]]:
        """Map `tasks` and their ancestors on the same batch to their inputs, in topological order."""
        return build_dependency_graph(tasks, self.get_input_tasks)

    def get_task_key(self, task: Task) -> str:
        """Return a key that is equal for tasks that give equal results on the same batch."""
        if task.request:
            return self._compute_task_key(task)
        task = task._replace(batch=0)
        if task not in self._keys:
            self._keys[task] = self._compute_task_key(task)
        return self._keys[task]

    def get_code_key(self, code: CodeFingerprint) -> str:
        """Return a key for the results of `code`, which is unique to this job unless it is pure."""
        return code.key if code.is_pure else combine_keys(code.key, self._nonce)

    def get_raw_columns(self, task: Task) -> Iterable[Hashable]:
        """Return the features that `task` reads directly from the dataset."""
        if isinstance(task.request, AggregateRequest) and task.input_kind == "source":
            return task.request.columns
        if INP not in task.inputs:
            return ()
        estimator = None if task.request else self.get_model(task.step, task.holdout).estimator
        return estimator.names if isinstance(estimator, ColumnSelection) else self.dataset.features

    def get_input_names(self, task: Task) -> Sequence[Hashable]:
        """Return the user's names for the input columns of `task`, even after steps that drop them."""
        step = task.inputs[0]
        while step is not INP:
            model = self.get_model(step, task.holdout)
            X = model.example.X
            if isinstance(X, Table) and X.form != "array":
                return X.names
            if len(step.inputs) > 1 or X.shape[1] != model.examples[0].X.shape[1]:
                return range(X.shape[1])
            step = step.inputs[0]
        return self.dataset.features

    def _clarify_error(self, step: Step, holdout: int | None, error: Exception) -> Exception:
        return add_column_context(error, self.dataset, self.goals, step, holdout)

    def _compute_task_key(self, task: Task) -> str:
        if task.step is INP:
            return self.dataset.base_key
        input_keys = map(self.get_task_key, self.get_input_tasks(task))
        if task.request:
            code_key = self.get_code_key(task.request.fingerprint)
        else:
            model = self.get_model(task.step, task.holdout)
            is_training = task.training and bool(model.fit_result.training_kernel)
            code_key = combine_keys(self.get_code_key(model.fingerprint), is_training)
        schema_key = self.dataset.get_schema_key(self.get_raw_columns(task))
        return combine_keys(task.operation, code_key, schema_key, *input_keys)
