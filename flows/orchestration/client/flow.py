"""Runs a job as a Prefect flow run. The job's result and exceptions bypass Prefect."""

import json
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any

import httpx
from prefect import Flow
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.events import Event
from prefect.exceptions import Abort
from prefect.states import Completed

from foldwise.flows.orchestration.client import server_selection
from foldwise.flows.orchestration.client.artifacts import sanitize_text
from foldwise.flows.orchestration.client.connection import Connection, connect
from foldwise.flows.orchestration.client.event_sender import EventSender
from foldwise.flows.orchestration.client.prefect_patches import capture_engine_output
from foldwise.flows.orchestration.client.tasks import PrefectTracker, get_final_state
from foldwise.flows.orchestration.errors import ServerError, ServerLostWarning, summarize_error
from foldwise.flows.orchestration.server.run_lock import RunLock
from foldwise.flows.orchestration.server.ui import find_ui_server
from foldwise.flows.runtime.tracker import Tracker
from foldwise.storage.remote.urls import redact_text


def run_flow[T](name: str, parameters: Mapping[str, object], body: Callable[[Tracker], T]) -> T:
    """Run `body` as a new run of the flow `name`. Raise ServerError if the run cannot start."""
    user_settings = server_selection.get_user_server_settings()
    ui_server = None if user_settings else find_ui_server()
    settings = user_settings or (ui_server or server_selection.get_embedded_server()).environment
    job = _JobRun(body)

    def run() -> State[Any]:
        if ui_server is not None:
            run_id = _get_current_run()[1].id
            print(f"Watch at {ui_server.url}/v2/runs/flow-run/{run_id}", file=sys.stderr)
        return job.run(connection)

    flow = _Flow(run, name=name, validate_parameters=False, persist_result=False, retries=0)
    flow.display_parameters = parameters
    is_managed = not user_settings
    try:
        # The engine's heartbeats start here, and must be captured too.
        with capture_engine_output(job.emit), connect(settings, is_managed) as connection:
            state = flow(return_state=True)
            if not job.future.done():
                raise RuntimeError(f"the run entered the state {state}")
    except KeyboardInterrupt as interrupt:
        job.server_error = job.server_error or interrupt  # the run's record may be incomplete
        raise
    except (Exception, Abort) as error:
        if not job.future.done():
            url = httpx.URL(settings["PREFECT_API_URL"]).copy_with(userinfo=b"")  # no password
            raise ServerError(
                f"Cannot start a run on the Prefect server at {url} "
                f"({summarize_error(error)}). Check that it is running, or pass orchestrate=False."
            ) from None
        # The server aborts the final state transition if the run has already been ended.
        if not isinstance(error, Abort):
            job.server_error = job.server_error or error
    finally:
        job.close()
    return job.get_result()


def run_in_current_flow[T](body: Callable[[Tracker], T]) -> T:
    """Run `body` as part of the calling flow run."""
    job, settings = _JobRun(body), server_selection.get_user_server_settings() or {}
    with closing(job), capture_engine_output(job.emit), connect(settings) as connection:
        job.run(connection)
    return job.get_result()


class _Flow(Flow[[], Any]):
    """Displays parameters that are not its function's, so Prefect does not traverse them."""

    display_parameters: Mapping[str, object]

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return {name: _sanitize_parameter(value) for name, value in self.display_parameters.items()}


def _sanitize_parameter(value: object) -> object:
    """Return `value`, or sanitized text if it has a credential, a NaN or too many bytes."""
    with suppress(TypeError, ValueError):
        text = json.dumps(value, allow_nan=False, ensure_ascii=False)
        if len(text.encode()) <= 20_000 and redact_text(text) == text:
            return value
    return sanitize_text(str(value))


class _JobRun[T]:
    """One execution of `body`: its result in `future`, and any failure to record it."""

    def __init__(self, body: Callable[[Tracker], T]) -> None:
        self._body = body
        self._sender: EventSender | None = None
        self._lock: RunLock | None = None
        self.future: Future[T] = Future()
        self.server_error: BaseException | None = None

    def emit(self, event: Event) -> None:
        if self._sender is not None:
            self._sender.events.put(event)

    def run(self, connection: Connection) -> State[Any]:
        """Run the body in the current flow run, and return that run's final state."""
        flow_name, run = _get_current_run()
        self._lock = RunLock(run.id)
        sender = self._sender = EventSender(connection, flow_name, run)
        tracker = PrefectTracker(run.id, sender)
        state: State[Any] | None = None
        try:
            self.future.set_result(self._body(tracker))
            state = Completed()
        except (Exception, KeyboardInterrupt) as error:
            self.future.set_exception(error)
            state = get_final_state(error)
            if isinstance(error, KeyboardInterrupt):
                connection.interrupt()
            if state.is_failed():
                sender.artifacts.log("".join(traceback.format_exception(error)), logging.ERROR)
        finally:
            # `state` is None after SIGTERM or a suspension, which Prefect's engine handles.
            tracker.cancel_running_tasks()
            sender.close(use_timeout=state is None or state.is_cancelled())
        self.server_error = sender.error
        return state

    def close(self) -> None:
        """Release the run's lock."""
        if self._lock is not None:
            self._lock.release(is_recorded=self.server_error is None)

    def get_result(self) -> T:
        if self.server_error is not None:
            warnings.warn(
                f"The Prefect server was lost ({summarize_error(self.server_error)}), so its record "
                "of this run is incomplete. The job itself was not affected.",
                ServerLostWarning,
                stacklevel=4,
            )
        return self.future.result()


def _get_current_run() -> tuple[str, FlowRun]:
    """Return the name of the current flow, and its run."""
    context = FlowRunContext.get()
    if context is None or context.flow is None or context.flow_run is None:
        raise RuntimeError("There is no current flow run. Call run_flow to start one.")
    return context.flow.name, context.flow_run
