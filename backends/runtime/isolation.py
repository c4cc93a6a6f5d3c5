"""Lets an operator run code or build a summary under the memory limit of the current job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from foldwise.backends.runtime.cancellation import JOB_THREAD

# Smaller allocations are part of a worker's allowance.
_MAX_UNCHECKED_BYTES = 32_000_000


@contextmanager
def use_budget(runner: Callable[..., Any], memory_check: Callable[[int], None]) -> Iterator[None]:
    """Set these fields of `JOB_THREAD` in the calling thread, and so in its schedulers' workers."""
    previous = JOB_THREAD.runner, JOB_THREAD.memory_check
    JOB_THREAD.runner, JOB_THREAD.memory_check = runner, memory_check
    try:
        yield
    finally:
        JOB_THREAD.runner, JOB_THREAD.memory_check = previous


def require_memory(size: int) -> None:
    """Raise a `BudgetError` unless each worker of the current job may allocate `size` bytes."""
    if size > _MAX_UNCHECKED_BYTES and JOB_THREAD.memory_check:
        JOB_THREAD.memory_check(size)


def run_isolated[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`. In a job's task it runs in a child, without side effects."""
    runner = JOB_THREAD.runner
    return runner(function, *arguments) if runner else function(*arguments)
