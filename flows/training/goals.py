"""The paper's goal tasks: the training of one step, or the computation of one metric."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from foldwise.flows.planning.plan import Step
from foldwise.flows.planning.tasks import Task
from foldwise.flows.runtime.scheduler import Node
from foldwise.monoids.requests import AggregateRequest, FitGenerator, Request

#: The goal of each `(step, holdout)`.
type StepGoals = dict[tuple[Step, int | None], Goal]


@dataclass(eq=False)
class Goal:
    """A generator of requests. It starts after its `dependencies`, and fails if one of them does."""

    task: Task
    create_generator: Callable[[], FitGenerator[Any]]
    dependencies: Sequence[Goal] = ()
    #: Its aggregate requests get the rows of each batch in one chunk, in dataset order.
    ordered: bool = False
    requests: tuple[Request, ...] = ()
    is_done: bool = False
    result: Any = None
    failure: Exception | None = None
    #: One of `dependencies`, without whose result the goal can still succeed.
    optional_dependency: Goal | None = None
    #: The node that last advanced it.
    node: Node | None = None
    _generator: FitGenerator[Any] | None = None
    _expects_tuple: bool = False

    @property
    def can_start(self) -> bool:
        is_started = self.is_done or self._generator is not None
        return not is_started and all(goal.is_done for goal in self.dependencies)

    def iter_tasks(self) -> Iterator[Task]:
        """Yield the task that computes each of `requests`."""
        for request in self.requests:
            if self.ordered and isinstance(request, AggregateRequest) and request.view != "source":
                request = replace(request, ordered=True)
            yield self.task._replace(request=request)

    def advance(self, responses: Sequence[Any] = ()) -> None:
        """Send one response per entry of `requests`, and store the next requests or the result."""
        response = None
        if self._generator is None:
            self._generator = self.create_generator()
        else:
            response = tuple(responses) if self._expects_tuple else responses[0]
        try:
            yielded = self._generator.send(response)
        except StopIteration as stop:
            self.finish(stop.value)
        else:
            self._expects_tuple = isinstance(yielded, tuple)
            self.requests = yielded if isinstance(yielded, tuple) else (yielded,)

    def finish(self, result: Any) -> None:
        self.result, self.is_done, self.requests, self._generator = result, True, (), None

    def fail(self, failure: Exception) -> None:
        self.failure = failure
        self.finish(None)
