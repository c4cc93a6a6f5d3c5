"""Enforcement of the memory budget by measurement, for allocations that no estimate covers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from foldwise.backends.errors import MemoryContentionError, MemoryLimitError
from foldwise.backends.runtime import allocator
from foldwise.backends.runtime.child_process import run_in_child
from foldwise.backends.runtime.isolation import use_budget
from foldwise.backends.runtime.sizes import format_size
from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.flows.runtime.cache import BatchCache

# Pages that are evicted after a fork stay allocated in the child, so the cache shrinks first.
_CACHE_FRACTION_AT_FORK = 0.05


def check_memory(budget: MemoryBudget, cache: BatchCache, size: int) -> None:
    """Raise a `BudgetError` unless `size` more bytes fit, if necessary with `cache` evicted."""
    if budget.can_allocate(size):
        return
    _evict_cache(cache)
    if not budget.can_allocate(size):
        error_type = MemoryContentionError if budget.worker_count > 1 else MemoryLimitError
        raise error_type(
            f"The models and summaries of this job have filled memory={format_size(budget.total)}. "
            "Raise memory=, or use fewer columns, folds or candidates."
        )


def count_threads(budget: MemoryBudget, cache: BatchCache, thread_memory: int) -> int:
    """Return how many workers fit at `thread_memory` bytes each, if necessary with `cache` evicted."""
    if cache.resident_bytes and budget.measure_headroom() < budget.worker_count * thread_memory:
        _evict_cache(cache)  # a thread is worth more than batches that are already encoded
    return min(budget.worker_count, budget.measure_headroom() // max(thread_memory, 1))


def _evict_cache(cache: BatchCache) -> None:
    cache.trim(0)
    allocator.release_free_memory()


@contextmanager
def reserve_memory(budget: MemoryBudget, cache: BatchCache, size: int) -> Iterator[None]:
    """Lower the capacity of `cache` within the block, so that `size` bytes stay available."""
    with cache.limit_capacity(max(budget.step_limit - size, 0) // 2):
        allocator.release_free_memory()  # other libraries cannot use what the allocators retain
        yield


def enforce_budget(budget: MemoryBudget, cache: BatchCache) -> AbstractContextManager[None]:
    """Return a context in which `run_isolated` and `require_memory` apply `budget`."""
    runner = partial(run_within_budget, budget, cache)
    return use_budget(runner, lambda size: check_memory(budget, cache, size * budget.worker_count))


def get_cache_size_at_fork(budget: MemoryBudget) -> int:
    """Return the most bytes of cached batches that this process keeps beside a child."""
    return int(_CACHE_FRACTION_AT_FORK * budget.step_limit)


def run_within_budget[T](
    budget: MemoryBudget, cache: BatchCache, function: Callable[..., T], *arguments: Any
) -> T:
    """Return `function(*arguments)` from a child that is killed before it exceeds `budget`."""
    cache.trim(get_cache_size_at_fork(budget))
    allocator.release_free_memory()
    budget.child_count += 1
    try:
        return run_in_child(function, *arguments, get_headroom=budget.measure_headroom)
    except MemoryLimitError:
        may_contend = budget.worker_count > 1 and budget.child_count > 1
        raise (MemoryContentionError if may_contend else MemoryLimitError)(
            f"its own code was stopped at memory={format_size(budget.total)}. Raise memory=, or "
            "make the model smaller."
        ) from None
