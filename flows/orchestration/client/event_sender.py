"""The only thread that sends requests during a job, so that no worker blocks on the server."""

import threading
import time
from contextvars import copy_context

import httpx
from prefect.client.schemas.objects import FlowRun, StateType

from foldwise.flows.orchestration.client.artifacts import ArtifactBuffer
from foldwise.flows.orchestration.client.connection import INTERRUPT_TIMEOUT_SECONDS, Connection
from foldwise.flows.orchestration.client.event_queue import EventQueue

_FLUSH_INTERVAL_SECONDS = 2.0
_MAX_FINAL_ATTEMPTS = 4
_CANCEL_TIMEOUT_SECONDS = 3.0
# A flush that fails after this long has exhausted the retries of Prefect's client.
_RETRY_SECONDS = 10.0


class EventSender:
    """Periodically flushes `events` and `artifacts`, and polls the run for cancellation.

    A failed flush is stored in `error` and repeated, so a server that recovers loses nothing.
    """

    def __init__(self, connection: Connection, flow_name: str, run: FlowRun) -> None:
        self.events = EventQueue(connection.client, flow_name, run)
        self.artifacts = ArtifactBuffer(connection.client, run.id)
        self.is_cancelled = False
        self.error: Exception | None = None
        self._connection, self._run = connection, run
        self._closing, self._closed_at = threading.Event(), 0.0
        self._thread = threading.Thread(
            target=self._run_loop, name="foldwise-events", daemon=True, context=copy_context()
        )
        self._thread.start()

    def close(self, *, use_timeout: bool) -> None:
        """Flush the remaining items, for at most `_CANCEL_TIMEOUT_SECONDS` if `use_timeout`."""
        self._closed_at = time.monotonic()
        self._closing.set()
        if self._connection.is_interrupted:
            self._thread.join(0.7 * INTERRUPT_TIMEOUT_SECONDS)  # the rest is for the final state
        else:
            self._thread.join(_CANCEL_TIMEOUT_SECONDS if use_timeout else None)
        if isinstance(self.error, httpx.TransportError):
            self._connection.is_aborted = True

    def _run_loop(self) -> None:
        while not self._closing.wait(_FLUSH_INTERVAL_SECONDS):
            self._flush()
        attempts = 0
        # If the last flush timed out, another would only time out too.
        while attempts < _MAX_FINAL_ATTEMPTS and not isinstance(self.error, httpx.TimeoutException):
            if self.error and time.monotonic() - self._closed_at > _RETRY_SECONDS:
                return
            self._flush()
            if isinstance(self.error, httpx.TransportError) or not (self.error or self.events):
                return
            attempts = attempts + 1 if self.error else 0
            time.sleep(0.5)

    def _flush(self) -> None:
        last_error, started_at = None, time.monotonic()
        # Artifacts are first, because creating one emits an event.
        for operation in (self.artifacts.flush, self.events.flush, self._poll_cancellation):
            try:
                operation()
            except Exception as error:
                last_error = error
                has_retried = time.monotonic() - started_at > _RETRY_SECONDS
                if has_retried or isinstance(error, httpx.TransportError):
                    break
        self.error = last_error

    def _poll_cancellation(self) -> None:
        # A deployment's runner cancels its runs itself.
        if not self._closing.is_set() and self._run.deployment_id is None:
            state = self._connection.client.read_flow_run(self._run.id).state_type
            self.is_cancelled |= state in (StateType.CANCELLING, StateType.CANCELLED)
