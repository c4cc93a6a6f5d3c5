"""Runs third-party code in a forked child, which can be killed at a memory limit or on Ctrl-C.

The child shares the parent's pages until it writes to them, so it needs no imports and no copy of
its input, and its cost is the memory that it does not share.
"""

import contextvars
import gc
import math
import os
import random
import signal
import sys
import tempfile
import threading
import time
import tracemalloc
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, NoReturn

import joblib
import psutil
import sklearn

from foldwise.backends.errors import MemoryLimitError
from foldwise.backends.runtime import pickling
from foldwise.backends.runtime.cancellation import check_cancelled
from foldwise.backends.runtime.warning_filters import ignore_warnings

# An upper bound on the bytes per second at which a process can touch new pages.
_MAX_GROWTH_RATE = 10e9
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.001, 0.1
# A child that uses less than this share of a core for this many seconds counts as deadlocked.
_MIN_CPU_SHARE, _DEADLOCK_TIMEOUT = 0.005, 10.0
_SHARED_SAMPLE_INTERVAL = 0.25
_SUCCEEDED, _FAILED, _OUT_OF_MEMORY = 0, 1, 2
# filelock makes a fork raise while another thread is forking.
_FORK_LOCK = threading.Lock()


def run_in_child[T](
    function: Callable[..., T],
    *arguments: Any,
    get_headroom: Callable[[], int] = lambda: sys.maxsize,
) -> T:
    """Return `function(*arguments)`, computed in a child process, and reissue its warnings here.

    The child is killed, and `MemoryLimitError` raised, once `get_headroom()` is negative. If it
    raises, deadlocks on a lock that was held at the fork, or has a result that cannot be pickled,
    then `function` is called in this process, where its exceptions have their own tracebacks.
    """
    definitions = pickling.find_definitions(function)
    call = partial(function, *arguments)
    random_state = random.getstate()
    with tempfile.TemporaryFile() as file:
        _flush_output()
        parent_id = os.getpid()
        with _FORK_LOCK, ignore_warnings():  # about other threads
            process_id = os.fork()
        if not process_id:
            random.setstate(random_state)  # Python reseeds it at a fork
            _run_child(call, file, definitions, parent_id)
        status = _wait_for_child(process_id, get_headroom)
        if status in (_OUT_OF_MEMORY, -signal.SIGKILL):
            raise MemoryLimitError("The child process ran out of memory.")
        if status != _SUCCEEDED:
            return call()
        file.seek(0)
        result: T
        result, messages = pickling.load(file, definitions)
    for message in messages:
        warnings.warn_explicit(*message)
    return result


def measure_children_memory() -> int:
    """Return the resident bytes that the running children do not share with this process."""
    total = 0
    for child in tuple(_children):
        with suppress(psutil.Error):
            total += child.measure_private_memory()
    return total


def measure_allocations[T](function: Callable[..., T], *arguments: Any) -> tuple[T, int]:
    """Return `function(*arguments)` and the peak bytes that Python and NumPy allocated for it.

    Tracing covers all threads, so call this only in a child.
    """
    tracemalloc.stop()
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class _ChildProcess(psutil.Process):
    """A child process. Counting its shared pages is slow, so that count is reused between samples."""

    _shared_size, _sampled_at = 0, -math.inf

    def measure_private_memory(self) -> int:
        if time.monotonic() - self._sampled_at > _SHARED_SAMPLE_INTERVAL:
            # In this order, growth between the two readings can only lower the shared size.
            self._shared_size = self.memory_info().rss - self.memory_full_info().uss
            self._sampled_at = time.monotonic()
        return max(int(self.memory_info().rss) - self._shared_size, 0)


_children: set[_ChildProcess] = set()
os.register_at_fork(after_in_child=_children.clear)


def _wait_for_child(process_id: int, get_headroom: Callable[[], int]) -> int:
    """Return the child's exit status. The child has exited when this returns or raises."""
    _children.add(child := _ChildProcess(process_id))
    elapsed = idle_since = cpu_seconds = 0.0
    try:
        while not (wait_result := os.waitpid(process_id, os.WNOHANG))[0]:
            check_cancelled()
            if (headroom := get_headroom()) < 0:
                return _OUT_OF_MEMORY
            if elapsed - idle_since > _DEADLOCK_TIMEOUT:
                previous, cpu_seconds = cpu_seconds, sum(child.cpu_times()[:2])
                if cpu_seconds - previous < _MIN_CPU_SHARE * _DEADLOCK_TIMEOUT:
                    return _FAILED
                idle_since = elapsed
            interval = min(headroom / _MAX_GROWTH_RATE, elapsed / 4, _MAX_POLL_INTERVAL)
            time.sleep(interval := max(interval, _MIN_POLL_INTERVAL))
            elapsed += interval
        return os.waitstatus_to_exitcode(wait_result[1])
    finally:
        with suppress(psutil.NoSuchProcess):
            child.kill()
            child.wait()
        _children.discard(child)


def _run_child(
    function: Callable[[], Any], file: IO[bytes], definitions: Sequence[Any], parent_id: int
) -> NoReturn:
    config, messages = sklearn.get_config(), []
    warnings.simplefilter("default")
    warnings.showwarning = lambda *fields, **_: messages.append(fields[:4])

    def run() -> NoReturn:
        status = _FAILED
        try:
            # Threads rather than joblib's worker processes, whose memory would not be counted.
            with sklearn.config_context(**config), joblib.parallel_config("threading"):
                result = function()
            pickling.dump((result, messages), file, definitions)
            file.flush()
            _flush_output()
            status = _SUCCEEDED
        except MemoryError:
            status = _OUT_OF_MEMORY
        finally:
            os._exit(status)

    try:
        gc.freeze()  # a collection would write to, and so copy, every inherited object
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
        # In a new thread, because OpenMP would wait for the workers of the one that forked.
        threading.Thread(target=run, context=contextvars.copy_context()).start()
        while os.getppid() == parent_id:
            time.sleep(_MAX_POLL_INTERVAL)
    finally:
        os._exit(_FAILED)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # absent or closed
            stream.flush()
