"""The tracker that records each node of the task graph as a Prefect task run."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from contextvars import copy_context
from functools import cache
from typing import Any
from uuid import UUID, uuid4

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun, TaskRunResult
from prefect.states import Cancelled, Completed, Failed, Pending
from prefect.task_engine import SyncTaskRunEngine

from foldwise.flows.orchestration.client.artifacts import sanitize_text
from foldwise.flows.orchestration.client.event_sender import EventSender
from foldwise.flows.orchestration.errors import RunCancelledError
from foldwise.flows.runtime.tracker import NodeResult, Tracker

# The server rejects the graph of a run with more than 10,000 tasks. Jobs fuse their tasks well
# below that, but cannot fuse the separate fits of a very large search.
MAX_RECORDED_TASKS = 9000

type _Node = Callable[[], NodeResult]


class PrefectTracker(Tracker):
    """Runs nodes, in any thread, in the context of the flow run that constructed it."""

    is_recording = True

    def __init__(self, run_id: UUID, sender: EventSender) -> None:
        self._run_id, self._sender = run_id, sender
        self._context = copy_context()
        self._running_engines: dict[UUID, _TaskEngine] = {}
        self._task_counter = itertools.count()

    def run_task(self, name: str, upstream_ids: Sequence[Hashable], function: _Node) -> Hashable:
        self._raise_if_cancelled()
        if (index := next(self._task_counter)) < MAX_RECORDED_TASKS:
            return self._context.copy().run(self._run_in_engine, name, upstream_ids, function)
        if index == MAX_RECORDED_TASKS:
            self._sender.artifacts.log(f"Tasks after the first {index:,} run unrecorded.")
        return super().run_task(name, upstream_ids, function)

    def report_progress(self, label: str, completed: float, total: float | None) -> None:
        self._raise_if_cancelled()
        self._sender.artifacts.update_progress(label, completed, total)

    def publish_markdown(self, key: str, markdown: str) -> None:
        self._sender.artifacts.add_markdown(key, markdown)

    def cancel_running_tasks(self) -> None:
        """Mark unfinished task runs as Cancelled, since they would otherwise stay Running."""
        for engine in list(self._running_engines.values()):
            engine.set_state(Cancelled(message="The job ended before this task."))

    def _raise_if_cancelled(self) -> None:
        if self._sender.is_cancelled:
            raise RunCancelledError("The run was cancelled. Run the job again to resume it.")

    def _run_in_engine(self, name: str, upstream_ids: Sequence[Hashable], function: _Node) -> UUID:
        # Calling a Task would format its name as a template, search its arguments for edges, and
        # open a transaction for a result that is in our store. The engine accepts a TaskRun as is.
        name = sanitize_text(name)
        task, task_id = _get_task(name.partition(" ")[0]), uuid4()
        pending: State[Any] = Pending()
        task_ids = [item for item in dict.fromkeys(upstream_ids) if isinstance(item, UUID)]
        task_run = TaskRun(
            id=task_id,
            name=name,
            flow_run_id=self._run_id,
            task_key=task.task_key,
            dynamic_key=str(task_id),
            task_inputs={"needs": [TaskRunResult(id=upstream_id) for upstream_id in task_ids]},
            expected_start_time=pending.timestamp,  # type: ignore[arg-type]
            state=pending,
        )
        engine = _TaskEngine(task=task, task_run=task_run)
        with engine.initialize_run():
            engine.begin_run()
            self._running_engines[task_id] = engine
            try:
                result = task.fn(function)
            except Exception as error:
                engine.set_state(get_final_state(error))
                raise
            finally:
                del self._running_engines[task_id]
            state_name = "Cached" if result.cached else "Completed"
            engine.set_state(Completed(name=state_name, data=result.refs))
        return task_id


def get_final_state(error: BaseException) -> State[Any]:
    """Return the state of a run that raised `error`. It has only text, so nothing is pickled."""
    if isinstance(error, KeyboardInterrupt):
        return Cancelled(message="Interrupted.")
    if isinstance(error, RunCancelledError):
        return Cancelled(message="Cancelled on the server.")
    return Failed(message=sanitize_text(f"{type(error).__name__}: {error}"))


class _TaskEngine(SyncTaskRunEngine[Any, Any]):
    def log_finished_message(self) -> None:
        """Log nothing: the message repeats the state, and one per node would flood the log."""


@cache
def _get_task(operation: str) -> Task[Any, NodeResult]:
    def run_node(function: _Node) -> NodeResult:
        return function()

    task: Task[Any, NodeResult] = Task(
        run_node, name=operation, cache_policy=NO_CACHE, persist_result=False, log_prints=False
    )
    task.task_key = operation
    return task
