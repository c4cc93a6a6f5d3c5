"""The flow runner, which jobs call. Only this package imports Prefect, and only on first use.

`serving` and `deployed` call the jobs, so this module must not import them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from foldwise.flows.orchestration.client.server_selection import prestart_embedded_server
from foldwise.flows.orchestration.client.telemetry import disable_telemetry
from foldwise.flows.orchestration.errors import RunCancelledError, ServerError, ServerLostWarning
from foldwise.flows.orchestration.importing import import_modules
from foldwise.flows.orchestration.server.process import Server, run_local_server
lazy from foldwise.flows.orchestration.client import flow
lazy from foldwise.flows.orchestration.client.prefect_patches import restrict_logging_setup
lazy from foldwise.flows.runtime.tracker import Tracker

# Re-exported from the submodules.
__all__ = ["RunCancelledError", "Server", "ServerError", "ServerLostWarning", "run_local_server"]

_active_tracker: ContextVar[Tracker | None] = ContextVar("active_tracker", default=None)


def prestart_server() -> None:
    """Launch the embedded server if a job will need it, and return without waiting."""
    if _active_tracker.get() is None:
        prestart_embedded_server()


def run_flow[T](name: str, parameters: Mapping[str, object], body: Callable[[Tracker], T]) -> T:
    """Run `body` in this thread as a run of the flow `name`, or as a subflow inside a flow.

    `parameters` are JSON values for display only. The result of `body` and its exceptions bypass
    Prefect.
    """
    if (tracker := _active_tracker.get()) is not None:
        return body(tracker)
    prestart_server()
    with disable_telemetry():
        import_modules("foldwise.flows.orchestration.client.prefect_logging")
        with restrict_logging_setup():
            import_modules("foldwise.flows.orchestration.client.flow")
        return flow.run_flow(name, parameters, body)


def run_in_current_flow[T](body: Callable[[Tracker], T]) -> T:
    """Run `body` as part of the calling flow run, and return its result."""
    with disable_telemetry():
        return flow.run_in_current_flow(body)


@contextmanager
def use_tracker(tracker: Tracker) -> Iterator[None]:
    """Make jobs report to `tracker` and start no flow, so that a deployed run owns their tasks."""
    with _active_tracker.set(tracker):
        yield
