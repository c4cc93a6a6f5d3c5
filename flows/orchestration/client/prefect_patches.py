"""Every patch of Prefect's client. The server process adds its routes in `server/application.py`.

Each patch checks its target first, and raises ImportError if Prefect no longer has it. Prefect is
imported lazily, because `restrict_logging_setup` must be active before its engine is imported.
"""

import logging
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from types import SimpleNamespace
from typing import Any
lazy from unittest.mock import patch

lazy import prefect
lazy from prefect.events import Event
lazy from prefect.events.clients import PrefectEventsClient

from foldwise.backends.runtime.process_settings import ReferenceCounted
lazy from foldwise.flows.orchestration.client.prefect_logging import configure_prefect_loggers

_LOGGER_NAMES = ("client", "engine", "flow_runs", "task_runs", "task_runner")

# Has the attributes of an `EventsWorker` that `emit_event` uses. It is set only during our runs.
_events_worker: ContextVar[SimpleNamespace | None] = ContextVar("events_worker", default=None)


@contextmanager
def capture_engine_output(send_event: Callable[[Event], None]) -> Iterator[None]:
    """Pass this context's events to `send_event`, and drop Prefect's own log records.

    Other contexts, such as the user's flows in other threads, are unaffected, and records that
    the user's code logs are kept.

    Prefect's events worker cannot be rate-limited, and a default server recorded only 888 of
    10,000 short tasks (a temporary one, 7 of 200). The worker is also process-wide, stays bound
    to its first server, and at exit retries each event on a lost server for seconds. Its only
    hook, `set_client_override`, would capture the user's flows too.
    """
    _install_context_hooks()
    with _events_worker.set(SimpleNamespace(send=send_event, client_type=PrefectEventsClient)):
        yield


@ReferenceCounted
def restrict_logging_setup() -> AbstractContextManager[object]:
    """Make an import of Prefect's engine configure only Prefect's loggers.

    Its `setup_logging` calls `logging.config.dictConfig`, which closes every existing handler, and
    replaces the handlers and levels of the root logger and of uvicorn's and FastAPI's loggers.
    """
    return _patch("prefect.logging.configuration", "setup_logging", configure_prefect_loggers)


def replace_multiprocessing(replacement: object) -> AbstractContextManager[object]:
    """Make the runner of `foldwise serve` create its processes through `replacement`.

    The runner has no hook for a pre-started process. Imports are most of a short run: importing
    scikit-learn and Prefect and exiting take about 6 s (docs/benchmarks.md).
    """
    return _patch("prefect.flow_engine", "multiprocessing", replacement)


@cache
def _install_context_hooks() -> None:
    """Install the hooks permanently, since an interrupted job's threads can outlive its run."""
    # `flow.py` and `tasks.py` override these in subclasses, which Prefect would ignore after a rename.
    _resolve_owner("prefect.flows:Flow", "serialize_parameters")
    _resolve_owner("prefect.task_engine:SyncTaskRunEngine", "log_finished_message")
    worker_class = _resolve_owner("prefect.events.worker:EventsWorker", "instance")
    get_default_worker = worker_class.instance

    def get_worker(*args: Any, **kwargs: Any) -> Any:
        return _events_worker.get() or get_default_worker(*args, **kwargs)

    worker_class.instance = staticmethod(get_worker)
    for name in _LOGGER_NAMES:
        logging.getLogger(f"prefect.{name}").addFilter(_should_log)


def _should_log(record: logging.LogRecord) -> bool:
    return not (_events_worker.get() and record.pathname.startswith(str(prefect.__module_path__)))


def _patch(owner_name: str, attribute: str, replacement: object) -> AbstractContextManager[object]:
    return patch.object(_resolve_owner(owner_name, attribute), attribute, replacement)


def _resolve_owner(owner_name: str, attribute: str) -> Any:
    """Import and return the module or class `owner_name`, which must have `attribute`."""
    if not hasattr(owner := pkgutil.resolve_name(owner_name), attribute):
        raise ImportError(
            f"Prefect {prefect.__version__} has no {owner_name}.{attribute}, which foldwise "
            "patches. Install the version of Prefect that foldwise requires."
        )
    return owner
