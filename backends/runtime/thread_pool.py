"""Pools of worker threads that inherit a job's thread-local settings."""

import threading
from concurrent.futures import ThreadPoolExecutor

lazy import sklearn

from foldwise.backends.runtime.cancellation import JOB_THREAD
from foldwise.backends.runtime.thread_limits import limit_worker_blas
from foldwise.backends.runtime.warning_filters import capture_filters


def create_thread_pool(
    thread_count: int, cancellation: threading.Event | None = None
) -> ThreadPoolExecutor:
    """Return a pool with the calling thread's settings. `cancellation` replaces its event."""
    job_state, config, apply_filters = (
        vars(JOB_THREAD).copy(),
        sklearn.get_config(),
        capture_filters(),
    )

    def init_worker() -> None:
        vars(JOB_THREAD).update(job_state)
        JOB_THREAD.cancellation = cancellation or JOB_THREAD.cancellation
        sklearn.set_config(**config)
        apply_filters()
        limit_worker_blas()

    return ThreadPoolExecutor(thread_count, "foldwise", init_worker)
