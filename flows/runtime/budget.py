"""The memory budget, as the operating system measures it."""

import resource
from contextlib import suppress
from pathlib import Path

import joblib
import psutil

from foldwise.backends.errors import BudgetError
from foldwise.backends.runtime import allocator
from foldwise.backends.runtime.child_process import measure_children_memory
from foldwise.backends.runtime.sizes import format_size, parse_size

# Bytes that no estimate covers: late imports, stacks, allocator slack and queued Prefect events.
_RESERVE = 40_000_000
# A worker holds the raw text, the parsed batch, and a step's input and output.
_BATCH_COPIES = 4
# The fixed overhead of the parser and Python for each column.
_BYTES_PER_COLUMN = 16_000
_PREFETCHED_BATCHES = 4  # approximately this many are discovered ahead of the workers
_MIN_WORKER_BYTES = 8_000_000
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


class MemoryBudget:
    """The division of `memory` among the workers, the cache and the steps. All sizes are bytes.

    A batch has `batch_size` bytes in `column_count` columns. A batch from a stream also takes
    `buffered_bytes` while it waits for a worker.
    """

    def __init__(
        self,
        memory: int | str | None,
        batch_size: int,
        column_count: int = 0,
        buffered_bytes: int = 0,
    ) -> None:
        allocator.raise_mmap_threshold()
        allocator.release_free_memory()  # so that the baseline excludes the parser's freed pages
        self._process = psutil.Process()
        self._peak = baseline = self.measure_resident()
        #: The number of child processes that the job has started.
        self.child_count = 0
        self._initial_peak = read_peak_resident()
        self.total = baseline + _measure_available() // 2 if memory is None else parse_size(memory)
        self.usable = self.total - baseline - _RESERVE
        worker_bytes = _BATCH_COPIES * batch_size + _BYTES_PER_COLUMN * column_count
        self.per_worker = max(worker_bytes, _MIN_WORKER_BYTES)
        if self.usable < self.per_worker:
            minimum = format_size(1.05 * (baseline + _RESERVE + self.per_worker))
            raise BudgetError(
                f"A budget of {format_size(self.total)} is too small: the process already takes "
                f"{format_size(baseline)}. Set memory to at least {minimum}."
            )
        max_workers = (self.usable - _PREFETCHED_BATCHES * buffered_bytes) // self.per_worker
        self.worker_count = min(joblib.cpu_count(), max(max_workers, 1))

    @property
    def step_limit(self) -> int:
        """The bytes that one step may use while one worker reads batches for it."""
        return max(self.usable - self.per_worker, self.usable // 2)

    @property
    def cache_capacity(self) -> int:
        """The bytes for cached batches. The remainder is for summaries and models."""
        return (self.usable - self.worker_count * self.per_worker) // 2

    def disable_concurrency(self) -> None:
        """Use one worker in the following attempts at the job."""
        self.worker_count = 1

    def measure_resident(self) -> int:
        return int(self._process.memory_info().rss)

    def measure_headroom(self) -> int:
        """Return the bytes by which this process and its children may still grow."""
        used = self.measure_resident() + measure_children_memory()
        self._peak = max(self._peak, used)
        return self.total - used - _RESERVE

    def can_allocate(self, size: int) -> bool:
        """Return whether `size` more bytes leave at least half of the reserve."""
        return self.measure_headroom() + _RESERVE // 2 >= size

    def measure_peak(self) -> int:
        """Return the highest measurement, or the system's high-water mark if this job raised it."""
        peak = read_peak_resident()
        return max(peak if peak > self._initial_peak else self.measure_resident(), self._peak)

    def measure_excess(self, evictable_bytes: int = 0) -> int:
        """Return the bytes to free, besides `evictable_bytes`, before another worker can start."""
        limit = self.total - self.per_worker - _RESERVE + evictable_bytes
        resident = self.measure_resident()
        self._peak = max(self._peak, resident)
        if resident > limit:  # returning freed pages is cheaper than evicting batches
            allocator.release_free_memory()
            resident = self.measure_resident()
        return resident - limit


def read_peak_resident() -> int:
    """Return the high-water mark of the resident bytes. A fork resets it in the child."""
    with suppress(OSError):  # on Linux, ru_maxrss also counts the parent that started this process
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _measure_available() -> int:
    free = int(psutil.virtual_memory().available)
    for names in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # no such control group, or "max"
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            # Usage counts the page cache, which is reclaimable, so assume a quarter of the limit.
            free = min(free, max(limit - used, limit // 4))
    return free
