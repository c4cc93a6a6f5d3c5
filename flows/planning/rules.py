"""The paper's backward-chaining rules (Figures 7, 9, 11 and 13), and the chainer that applies them.

`left -> right` means that the right task depends on the left one. `P` is a predecessor of step `S`, `i` a
batch, `f` a fold and `h` the holdout. `train` is `to_monoid`, `partial_fit` or `fit`. `combine`
stands for the task that ends a step's training: an incremental step has a chain of `partial_fit`
tasks in place of `to_monoid` and `combine`, any other has one `fit` task, a pretrained one has none.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from foldwise.flows.folds.base import Folds
from foldwise.flows.planning.plan import INP, Step
from foldwise.flows.planning.tasks import APPLY_METHODS, RESPONSE_METHODS, Task
from foldwise.monoids.requests import AggregateRequest

type _Predicate = Callable[[Task], bool]
_ALIASES = {"apply": APPLY_METHODS, "train": ("to_monoid", "partial_fit", "fit")}


class Term(NamedTuple):
    operation: str
    step: str
    batches: str
    holdout: str


class Rule:
    """The rule `text`, which is limited to the right tasks for which `applies` returns True."""

    def __init__(self, name: str, text: str, applies: _Predicate = lambda task: True) -> None:
        self.name, self.applies = name, applies
        self.left, self.right = map(Term._make, re.findall(r"(\w+) (\w+)\((.*?)\)\\?(\w?)", text))


def _has_prefix(task: Task) -> bool:
    return bool(task.batch)


R1 = Rule("R1", "apply P(di) -> apply S(di)")
R2 = Rule("R2", "apply P(di) -> train S(di)")
CHAIN = Rule("chain", "partial_fit S(d0..di-1)\\h -> partial_fit S(d0..di)\\h", _has_prefix)
R9 = Rule("R9", "scan INP(di) -> split INP(fi)")

REGIMES: dict[str, tuple[Rule, ...]] = {
    "full-transform": (
        R1,
        R2,
        Rule("R3", "to_monoid S(di) -> combine S(d*)"),
        Rule("R4", "combine S(d*) -> apply S(di)"),
        CHAIN,
    ),
    "partial-transform": (
        R1,
        R2,
        Rule("R5, R6", "combine S(d0..di) -> apply S(di)"),
        Rule("R7", "combine S(d0..di-1) -> combine S(d0..di)", _has_prefix),
        Rule("R8", "to_monoid S(di) -> combine S(d0..di)"),
        CHAIN,
    ),
    "in-fold": (
        R9,
        Rule("R10", "split INP(fi) -> apply S(fi)\\h"),
        Rule("R11", "split INP(fi) -> train S(fi)"),
        Rule("R12", "to_monoid S(fi) -> combine S(d\\h)\\h", lambda task: task.is_source),
        Rule("R13", "apply P(fi)\\h -> apply S(fi)\\h", lambda task: task.inputs != (INP,)),
        Rule("R14", "apply P(fi)\\h -> train S(fi)\\h", lambda task: task.inputs != (INP,)),
        Rule("R15", "to_monoid S(fi)\\h -> combine S(d\\h)\\h", lambda task: not task.is_source),
        Rule("R16", "combine S(d\\h)\\h -> apply S(fi)\\h"),
        CHAIN,
    ),
    "out-of-fold": (
        R9,
        Rule("R17", "apply P(fi)\\f -> train S(fi)"),
        Rule("R18", "to_monoid S(fi) -> combine S(d\\h)"),
        Rule("R19", "combine S(d\\f)\\f -> apply S(fi)\\f"),
        Rule("R20", "apply P(fi)\\f -> apply S(fi)\\f"),
        CHAIN,
    ),
}


def build_dependency_graph[T](
    roots: Iterable[T],
    get_parents: Callable[[T], Sequence[T]],
    is_included: Callable[[T], bool] = lambda item: True,
) -> dict[T, Sequence[T]]:
    """Map `roots` and their ancestors to their parents, in depth-first topological order."""
    graph: dict[T, Sequence[T]] = {}

    def visit(item: T) -> None:
        if item not in graph and is_included(item):
            parents = get_parents(item)
            for parent in parents:
                visit(parent)
            graph[item] = parents

    for root in roots:
        visit(root)
    return graph


@dataclass(frozen=True)
class Chainer:
    """Finds a task's dependencies under the rules of one regime."""

    regime: str
    folds: Folds

    def get_dependencies(self, task: Task, batches: Iterable[int] = ()) -> list[Task]:
        """Return the dependencies of `task`, limited to `batches` if it spans all batches."""
        return [
            left
            for rule in REGIMES[self.regime]
            if task.operation in _ALIASES.get(rule.right.operation, (rule.right.operation,))
            and rule.applies(task)
            for left in self._expand_term(rule.left, task, batches)
        ]

    def build_graph(
        self, goals: Iterable[Task], batches: Sequence[int]
    ) -> dict[Task, Sequence[Task]]:
        """Map `goals` and their ancestors on `batches` to their dependencies, ancestors first."""

        def get_parents(task: Task) -> list[Task]:
            return self._resolve_training(self.get_dependencies(task, batches), batches)

        roots, indices = self._resolve_training(goals, batches), (None, *batches)
        return build_dependency_graph(roots, get_parents, lambda task: task.batch in indices)

    def _resolve_training(self, tasks: Iterable[Task], batches: Sequence[int]) -> list[Task]:
        """Replace each `combine` task by the task that ends its step's training, if there is one."""
        resolved = []
        for task in tasks:
            operator = task.step.operator
            if task.operation != "combine":
                resolved.append(task)
            elif operator.requires_fit and operator.fidelity == "sequential":
                batch = task.batch if task.prefix else max(batches)
                resolved.append(task._replace(operation="partial_fit", batch=batch, prefix=True))
            elif operator.requires_fit:
                is_in_memory = operator.fidelity == "in-memory"
                resolved.append(task._replace(operation="fit") if is_in_memory else task)
        return resolved

    def _expand_term(self, term: Term, task: Task, batches: Iterable[int]) -> Iterator[Task]:
        if term.batches.endswith("-1"):
            yield task._replace(batch=(task.batch or 0) - 1)
        elif term.operation != "combine":
            yield from self._expand_batches(term, task, batches)
        elif term.batches == "d0..di":
            yield Task("combine", task.step, task.batch, prefix=True)
        else:
            yield Task("combine", task.step, holdout=task.holdout)

    def _expand_batches(self, term: Term, task: Task, batches: Iterable[int]) -> Iterator[Task]:
        steps = {"S": (task.step,), "P": task.inputs}.get(term.step)
        if steps is None:
            steps = (INP,) if task.operation == "split" or task.inputs == (INP,) else ()
        for batch in batches if task.batch is None else (task.batch,):
            for fold in self._get_folds(task) if term.batches == "fi" else (None,):
                tested = fold if fold in self.folds.holdouts else None
                holdout = {"h": task.holdout, "f": tested}.get(term.holdout)
                for step in steps:
                    yield self._create_batch_task(term, task, step, batch, fold, holdout)

    def _create_batch_task(
        self, term: Term, task: Task, step: Step, batch: int, fold: int | None, holdout: int | None
    ) -> Task:
        if term.operation == "to_monoid":
            return Task("to_monoid", step, batch, fold, holdout, False, task.training, task.request)
        if step is INP:
            return Task("scan" if fold is None else "split", INP, batch, fold)
        operation = task.input_kind if task.input_kind in RESPONSE_METHODS else "transform"
        training = step.is_replayed or (task.training and term.holdout != "f")
        holdout = holdout if step.depends_on_training else None
        return Task(operation, step, batch, fold, holdout, training=training)

    def _get_folds(self, task: Task) -> Iterable[Any]:
        if task.fold is not None or task.holdout is None:
            return (task.fold,)
        is_unordered = isinstance(task.request, AggregateRequest) and not task.request.ordered
        is_shared = is_unordered or task.request is None
        if self.regime == "out-of-fold" or (is_shared and task.operation == "combine"):
            return self.folds.training_folds[task.holdout]
        return (self.folds.get_merged_training_fold(task.holdout),)
