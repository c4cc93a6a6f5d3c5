"""Scheduling of each step's row-dependence check, once for all passes, folds and candidates."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache

from foldwise.flows.planning.plan import INP
from foldwise.flows.planning.tasks import Task
from foldwise.flows.training.model_registry import ModelRegistry
from foldwise.flows.training.reductions import Reduction
from foldwise.flows.training.request_resolver import RequestResolver
from foldwise.storage.hashing.keys import compute_lenient_fingerprint


class RowwiseChecks:
    """Runs each check as a reduction in the first pass that applies the step.

    A check raises `RowDependenceError` on the first batch that fails. Its result is stored like
    any other summary.
    """

    def __init__(self, models: ModelRegistry, resolver: RequestResolver) -> None:
        self._models, self._resolver = models, resolver
        self._passed: set[Hashable] = set()
        self._scheduled: dict[Hashable, tuple[Task, list[Reduction]]] = {}
        self._failed: set[Task] = set()
        # Cached, because a function's key changes when it modifies one of its globals.
        self._get_fingerprint = cache(lambda step: compute_lenient_fingerprint(step.operator))

    def find_pending(self, reductions: Sequence[Reduction]) -> list[Reduction]:
        """Return the checks that must run before the totals of `reductions` may be used."""
        for scope, (task, checks) in self._scheduled.items():
            # An exception in the step fails one trial. Another trial then repeats the check.
            if any(check.failure for check in checks):
                self._failed.add(task)
            else:
                self._passed.add(scope)
        self._scheduled = {}
        for task in self._iter_unverified_tasks(reductions):
            self._models.verified_steps.add(task.step)
            scope = self._get_scope(task)
            if scope in self._passed or scope in self._scheduled or task in self._failed:
                continue
            request = self._models.get_model(task.step, task.holdout).request_check(task.operation)
            check = task._replace(operation="combine", batch=None, request=request)
            if task.is_source:
                check = check._replace(fold=None, holdout=None)
            self._scheduled[scope] = task, self._resolver.get_reductions(check)
        checks = [check for _, checks in self._scheduled.values() for check in checks]
        return [check for check in checks if not self._resolver.is_resolved(check)]

    def _iter_unverified_tasks(self, reductions: Sequence[Reduction]) -> Iterator[Task]:
        for task in self._models.build_task_graph(item.get_task(0) for item in reductions):
            if task.step is not INP and not task.request:
                model = self._models.get_model(task.step, task.holdout)
                if model.needs_check(task.operation, task.training):
                    yield task

    def _get_scope(self, task: Task) -> Hashable:
        """Return a value that is equal for the apply tasks that one check covers.

        After a trained step, the input differs by holdout. Each test fold is then covered under
        one holdout, and so is one split's training set.
        """
        fold: Hashable = None if task.is_source else task.fold
        if fold is not None and fold not in self._models.dataset.folds.holdouts:
            fold = "training"
        return task.step.name, self._get_fingerprint(task.step), task.operation, fold
