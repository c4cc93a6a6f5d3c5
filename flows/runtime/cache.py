"""The cache of batches, which keeps them in memory up to a capacity and spills the rest."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from foldwise.storage.store.store import StoreNamespace

type Parts = Mapping[str, Any]


@dataclass
class CacheStats:
    """The entries (`spills`, `loads`) and bytes (`spilled`, `loaded`) written to and read from disk."""

    spills: int = 0
    spilled: int = 0
    loads: int = 0
    loaded: int = 0


@dataclass(frozen=True)
class _Entry:
    parts: Parts
    size: int
    is_dirty: bool


class BatchCache:
    """Entries of named parts, such as a batch's columns, which can be loaded selectively.

    The newest entry is evicted first: every pass reads the batches in the same order, so evicting
    the oldest would miss every time. `capacity` is in bytes. `measure_excess` returns the bytes
    that the process must free regardless of `capacity`.
    """

    def __init__(
        self, spills: StoreNamespace, capacity: int, measure_excess: Callable[[], int] = lambda: 0
    ) -> None:
        self.stats = CacheStats()
        self.resident_bytes = 0
        self._spills, self._capacity, self._measure_excess = spills, capacity, measure_excess
        self._entries: dict[str, _Entry] = {}
        self._spilled_sizes: dict[str, int] = {}
        self._lock = threading.Lock()

    def __contains__(self, key: str) -> bool:
        return key in self._entries or key in self._spilled_sizes

    def put(self, key: str, parts: Parts, spill: bool, write_through: bool = False) -> None:
        """Add an entry. With `spill` it is written on eviction, or at once with `write_through`."""
        if spill and write_through:
            self._write_entry(key, parts)
        entry = _Entry(parts, _count_bytes(parts), spill and not write_through)
        with self._lock:
            self._pop_entry(key)
            self._entries[key] = entry
            self.resident_bytes += entry.size
        self.trim(protected_key=key if entry.is_dirty else None)

    def get(self, key: str, names: Sequence[str], search_store: bool = False) -> Parts | None:
        """Return the parts `names`, or None. `search_store` also finds earlier jobs' spills."""
        entry = self._entries.get(key)
        if entry and all(name in entry.parts for name in names):
            return entry.parts
        may_be_stored = search_store or key in self._spilled_sizes
        if not may_be_stored or (parts := self._spills.get_parts(key, names)) is None:
            return None
        with self._lock:
            self.stats.loads += 1
            self.stats.loaded += _count_bytes(parts)
        return parts

    def has_capacity(self, size: int) -> bool:
        return self.resident_bytes + size <= self._capacity

    def get_load_size(self, key: str) -> int:
        """Return the bytes that `get(key)` would read from the store."""
        return 0 if key in self._entries else self._spilled_sizes.get(key, 0)

    def discard(self, key: str) -> None:
        """Remove an entry from memory and from the store."""
        with self._lock:
            self._pop_entry(key)
            spilled_size = self._spilled_sizes.pop(key, None)
        if spilled_size:
            self._spills.remove(key)

    def unload(self, key: str) -> None:
        """Remove an entry from memory only, so that a resumed job still finds its spill."""
        with self._lock:
            self._pop_entry(key)

    @contextmanager
    def limit_capacity(self, capacity: int) -> Iterator[None]:
        """Evict down to `capacity` bytes, and apply that limit until the block exits."""
        previous, self._capacity = self._capacity, min(self._capacity, capacity)
        try:
            self.trim()
            yield
        finally:
            self._capacity = previous

    def trim(self, capacity: int | None = None, protected_key: str | None = None) -> None:
        """Evict down to `capacity` bytes. `protected_key` is about to be read, so it goes last."""
        capacity = self._capacity if capacity is None else capacity
        limit = min(capacity, self.resident_bytes - self._measure_excess())
        while True:
            with self._lock:
                if self.resident_bytes <= limit or not self._entries:
                    return
                candidates = (key for key in reversed(self._entries) if key != protected_key)
                entry = self._pop_entry(key := next(candidates, str(protected_key)))
            if entry and entry.is_dirty:
                self._write_entry(key, entry.parts)

    def _pop_entry(self, key: str) -> _Entry | None:
        if entry := self._entries.pop(key, None):
            self.resident_bytes -= entry.size
        return entry

    def _write_entry(self, key: str, parts: Parts) -> None:
        size = self._spills.put_parts(key, parts).size
        with self._lock:
            self._spilled_sizes[key] = size
            self.stats.spills += 1
            self.stats.spilled += size


def _count_bytes(parts: Parts) -> int:
    return sum(getattr(part, "nbytes", 0) for part in parts.values())
