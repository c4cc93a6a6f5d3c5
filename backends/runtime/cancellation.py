"""Cooperative cancellation of worker threads, which do not receive `KeyboardInterrupt`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

_POLL_SECONDS = 0.5
_CANCEL_SECONDS = 0.1


class _JobThread(threading.local):
    """The state of the job that the calling thread works for."""

    cancellation: threading.Event | None = None
    #: Called by `run_isolated` with a function and its arguments. Returns the function's result.
    runner: Callable[..., Any] | None = None
    #: Called by `require_memory` with a number of bytes.
    memory_check: Callable[[int], None] | None = None


JOB_THREAD = _JobThread()


class CancelledError(BaseException):
    """The job was interrupted. As with `KeyboardInterrupt`, `except Exception` does not catch it."""


def check_cancelled() -> None:
    """Raise `CancelledError` if the calling thread's job was interrupted."""
    if JOB_THREAD.cancellation and JOB_THREAD.cancellation.is_set():
        raise CancelledError


def wait_or_cancel(
    future: Future[Any], cancel: Callable[[], None], poll: Callable[[], None] = lambda: None
) -> None:
    """Wait for `future`, calling `poll` periodically. On any exception, `cancel` it and re-raise."""
    try:
        while wait([future], _POLL_SECONDS).not_done:
            check_cancelled()
            poll()
    except BaseException:
        while wait([future], _CANCEL_SECONDS).not_done:  # repeated, as it may not have started
            cancel()
        raise
