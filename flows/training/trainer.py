"""The algorithm of the paper's Figure 5: advance goals from request to request until all are done."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import chain, filterfalse
from typing import Any

from foldwise.flows.data.dataset import Dataset
from foldwise.flows.folds.base import Folds
from foldwise.flows.planning.plan import INP, PlannedEstimator, Step
from foldwise.flows.planning.rules import build_dependency_graph
from foldwise.flows.planning.tasks import Task, get_fused_name
from foldwise.flows.runtime.scheduler import Node
from foldwise.flows.runtime.tracker import NodeResult
from foldwise.flows.training.goal_factory import GoalFactory
from foldwise.flows.training.goals import Goal
from foldwise.flows.training.job import JobContext, PassSpec
from foldwise.flows.training.model_registry import ModelRegistry
from foldwise.flows.training.reductions import Reduction, SequentialReduction, TreeReduction
from foldwise.flows.training.request_resolver import RequestResolver
from foldwise.flows.training.rowwise_checks import RowwiseChecks
from foldwise.flows.training.step_errors import handle_step_errors
from foldwise.flows.training.validation_set import ValidationSet
from foldwise.monoids.common.composition import ColumnSelector
from foldwise.monoids.operator import Operator
from foldwise.monoids.requests import (
    AggregateRequest,
    FitGenerator,
    FullDataRequest,
    NestedFitRequest,
    ResumableFitRequest,
    request_summary,
)
from foldwise.monoids.summaries.counts import ROW_COUNT

# Lowering a summary, for example to a list of Python strings, may take this many times its size.
_LOWERING_FACTOR = 8


class Trainer:
    """Trains pipelines on one dataset. All goals that wait for data share the next pass."""

    def __init__(
        self,
        job: JobContext,
        dataset: Dataset,
        regime: str = "full-transform",
        validation: ValidationSet | None = None,
    ) -> None:
        self.job, self.dataset = job, dataset
        self.models = ModelRegistry(dataset, regime, job.stats.timer)
        self.goal_factory = GoalFactory(job, self.models, validation)
        self.resolver = RequestResolver(job, self.models, self.goal_factory)
        self._checks = RowwiseChecks(self.models, self.resolver)
        #: For each waiting goal, the reductions of each of its requests.
        self._waiting: dict[Goal, list[list[Reduction]]] = {}
        self._prefetched: list[Reduction] = []
        self._applied_steps: set[Step] = set()

    def with_folds(self, folds: Folds, pipelines: Iterable[PlannedEstimator]) -> Trainer:
        """Return a new trainer that splits the dataset by `folds` and is prepared for `pipelines`."""
        return self._copy(self.dataset.with_folds(folds), self.goal_factory.validation, pipelines)

    def with_validation(
        self, validation: ValidationSet, pipelines: Iterable[PlannedEstimator]
    ) -> Trainer:
        """Return a new trainer whose boosted steps use `validation`, prepared for `pipelines`."""
        return self._copy(self.dataset, validation, pipelines)

    def _copy(
        self,
        dataset: Dataset,
        validation: ValidationSet | None,
        pipelines: Iterable[PlannedEstimator],
    ) -> Trainer:
        trainer = Trainer(self.job, dataset, self.models.regime, validation)
        trainer.prepare_pipelines(pipelines)
        return trainer

    def prepare_pipelines(self, pipelines: Iterable[PlannedEstimator]) -> None:
        """Determine the columns and Gram bases that `pipelines` use, before the first scan."""
        factory, outputs = self.goal_factory, [pipeline.output for pipeline in pipelines]
        steps = dict.fromkeys(step for output in outputs for step in output.upstream)
        factory.get_example(INP, None)  # here, so that a data error is not attributed to a step
        for step in steps:
            if isinstance(step.operator, ColumnSelector) and INP in step.inputs:
                self._start_goals([factory.get_goal(step, None)], strict=True)
        self.dataset.require_features(factory.get_raw_columns(steps))
        for output in outputs:
            if output is not INP and self.job.options.algebra and not self.job.is_single_batch:
                factory.find_basis(output)

    def get_goals(self, pipeline: PlannedEstimator, holdout: int | None = None) -> list[Goal]:
        return [self.goal_factory.get_goal(step, holdout) for step in pipeline.output.upstream[1:]]

    def run_generator(
        self, label: str, generator: FitGenerator[Any], is_final: bool = False
    ) -> Any:
        """Return the result of `generator`, whose requests read the raw data under the name `label`."""
        goal = Goal(Task("combine", Step("", label, Operator(None), (INP,))), lambda: generator)
        self.run_goals([goal], is_final)
        return goal.result

    def compute_aggregate(self, label: str, request: AggregateRequest) -> Any:
        """Return the summary of the raw data that `request` describes."""
        return self.run_generator(label, request_summary(request))

    def run_goals(self, goals: Iterable[Goal], is_final: bool = True, strict: bool = True) -> None:
        """Finish `goals` and their dependencies.

        `is_final` means that the job reads no data afterwards. With `strict`, a step's error is
        raised; otherwise it becomes the `failure` of the goals that depend on that step.
        """
        pending = list(build_dependency_graph(goals, lambda goal: goal.dependencies))
        self._prefetched = [
            reduction
            for goal in pending
            if not goal.is_done and goal.task.step not in self.goal_factory.bases
            for request in goal.task.step.operator.prefetch_requests
            for reduction in self.resolver.get_reductions(goal.task._replace(request=request))
        ]
        while pending := self._start_goals(pending, strict):
            if self._run_nested_fits(pending, strict):
                continue
            self._waiting = {goal: self._map_requests(goal) for goal in pending if goal.requests}
            reductions = self._get_reductions(self._waiting)
            self.resolver.retain_reductions([*reductions, *self._prefetched])
            checks = self._checks.find_pending(reductions)
            unresolved = dict.fromkeys(filterfalse(self._is_ready, reductions))
            is_resolved = unresolved.keys().isdisjoint
            ready = [goal for goal, groups in self._waiting.items() if is_resolved(chain(*groups))]
            if ready and not checks:
                self._advance_goals(ready, strict)
            else:
                prefetched = filterfalse(self._is_ready, self._prefetched)
                reductions = list(dict.fromkeys([*checks, *unresolved, *prefetched]))
                self._run_pass(reductions, pending, is_final, strict)

    def _start_goals(self, goals: Sequence[Goal], strict: bool) -> list[Goal]:
        """Start the goals whose dependencies are done, and return all that are unfinished."""
        for goal in goals:
            if goal.can_start:
                required = (
                    item for item in goal.dependencies if item is not goal.optional_dependency
                )
                if failures := [parent.failure for parent in required if parent.failure]:
                    goal.fail(failures[0])
                else:
                    self._advance_goal(goal, strict)
        return [goal for goal in goals if not goal.is_done]

    def _advance_goal(self, goal: Goal, strict: bool) -> None:
        task = goal.task
        with handle_step_errors(strict, goal.fail), self.models.track_step(task.step, task.holdout):
            goal.advance(list(map(self.resolver.get_result, self._waiting.get(goal, ()))))

    def _run_nested_fits(self, goals: Sequence[Goal], strict: bool) -> bool:
        """Run the nested fits that `goals` wait for, and return whether there were any."""
        requests = ((goal, request) for goal in goals for request in goal.requests)
        nested = [(goal, item) for goal, item in requests if isinstance(item, NestedFitRequest)]
        for goal, request in nested:
            step, holdout = goal.task.step, goal.task.holdout
            with handle_step_errors(strict, goal.fail), self.models.track_step(step, holdout):
                goal.advance([request.function(self.job.create_step_input(self, goal.task))])
        return bool(nested)

    def _map_requests(self, goal: Goal) -> list[list[Reduction]]:
        is_aggregate = isinstance(goal.requests[0], AggregateRequest)
        if not (is_aggregate or self.dataset.manifest.is_complete):
            self.compute_aggregate("INP", ROW_COUNT)  # the key of an epoch or a fit has all batches
        return list(map(self.resolver.get_reductions, goal.iter_tasks()))

    def _get_reductions(self, goals: Iterable[Goal]) -> list[Reduction]:
        return list(dict.fromkeys(item for goal in goals for item in chain(*self._waiting[goal])))

    def _is_ready(self, reduction: Reduction) -> bool:
        is_fit = isinstance(reduction.task.request, FullDataRequest)
        return self.resolver.is_resolved(reduction) or is_fit

    def _run_pass(
        self, reductions: Sequence[Reduction], pending: Sequence[Goal], is_final: bool, strict: bool
    ) -> None:
        tasks = self.models.build_task_graph(reduction.task for reduction in reductions)
        self._applied_steps.update(task.step for task in tasks if task.request is None)
        job, bases = self.job, self.goal_factory.bases
        basis_requests = [basis.request for basis in bases.values()]
        is_basis_pass = all(reduction.task.request in basis_requests for reduction in reductions)
        derived = {step for step in bases if is_basis_pass and step.operator.min_passes <= 1}
        underived = (goal for goal in pending if goal.task.step not in derived)
        is_last = is_final and all(map(_is_last_pass, underived))
        steps = {step for goal in pending for step in goal.task.step.upstream}
        read_later = {parent for step in steps - self._applied_steps for parent in step.inputs}
        is_epoch = any(isinstance(reduction, SequentialReduction) for reduction in reductions)
        if is_last:
            read_later.clear()
        elif is_epoch or self.dataset.folds.holdouts or not is_final:
            read_later.add(INP)
        job.runner.plan_fusion(len(tasks), len({goal.task.step.depth for goal in pending}))
        keep = not (is_last and job.runner.is_fused)
        self.resolver.run_pass(PassSpec(job, self.models, reductions, strict, keep, read_later))

    def _advance_goals(self, goals: Sequence[Goal], strict: bool) -> None:
        """Run the `combine` and `fit` nodes. Fused, the steps of one class share one per holdout."""
        groups: defaultdict[Hashable, list[Goal]] = defaultdict(list)
        for goal in goals:
            first, request = self._get_reductions([goal])[0], goal.requests[0]
            if isinstance(first, SequentialReduction):  # its last node has finished the epoch
                goal.node = first.nodes[-1] if first.nodes else goal.node
                self._advance_goal(goal, strict)
            elif isinstance(first, TreeReduction):
                fused_key = get_fused_name([goal.task]), goal.task.scope_label
                groups[fused_key if self.job.runner.is_fused else goal].append(goal)
            elif isinstance(request, ResumableFitRequest) and not request.collected:
                groups[self.resolver.get_input_key(first)].append(goal)  # they share their bins
            else:
                groups[first].append(goal)
        if nodes := [self._create_node(group, strict) for group in groups.values()]:
            self.job.runner.run_nodes(nodes)

    def _create_node(self, goals: Sequence[Goal], strict: bool) -> Node:
        reductions, per_worker = self._get_reductions(goals), self.job.budget.per_worker
        task, request = goals[0].task, goals[0].requests[0]
        dependencies = [node for reduction in reductions for node in reduction.nodes] or [
            parent.node for goal in goals for parent in (goal, *goal.dependencies) if parent.node
        ]
        name = task.name if len(goals) == 1 else get_fused_name([task]) + task.scope_label
        lowering_size = _LOWERING_FACTOR * sum(reduction.size for reduction in reductions)
        memory = lowering_size if lowering_size > per_worker else 0
        is_resumable = isinstance(request, ResumableFitRequest)
        if isinstance(request, FullDataRequest):
            name = task._replace(operation="fit").name
            memory = max(self._get_fit_memory(goal.requests[0]) for goal in goals)
            graph = self.models.build_task_graph([reductions[0].task])
            dependencies += self.models.get_producer_nodes(graph)
        function = partial(self._lower_goals, goals, reductions, strict)
        dependencies = list(dict.fromkeys(dependencies))
        node = Node(name, function, dependencies, memory=memory, is_blocking=is_resumable)
        for goal in goals:
            goal.node = node
        return node

    def _get_fit_memory(self, request: Any) -> int:
        if not isinstance(request, ResumableFitRequest):
            return int(request.memory)
        # It reads batches while it keeps its own copy of the data, or else it runs alone.
        budget = self.job.budget
        return budget.usable if request.thread_memory else request.memory + budget.per_worker

    def _lower_goals(
        self, goals: Sequence[Goal], reductions: Sequence[Reduction], strict: bool
    ) -> NodeResult:
        try:
            for goal in sorted(
                goals, key=lambda goal: getattr(goal.requests[0], "sharing_key", "")
            ):
                self._advance_goal(goal, strict)
        finally:
            if isinstance(reductions[0].task.request, ResumableFitRequest):
                self.resolver.release_input(reductions[0])
        refs = tuple(reduction.ref for reduction in reductions if reduction.ref)
        return NodeResult(refs, cached=not any(reduction.is_computed for reduction in reductions))


def _is_last_pass(goal: Goal) -> bool:
    """Predict whether the next pass is the last for `goal`. A wrong guess costs a second parse."""
    operator = goal.task.step.operator
    if not goal.requests:
        return not operator.requires_fit
    return operator.max_passes == 1 and not operator.prefetch_requests
