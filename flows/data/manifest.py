"""The list of a source's partitions, each of which becomes one batch."""

import threading
from collections.abc import Collection, Hashable, Iterable, Iterator
from itertools import count, takewhile

from foldwise.backends.columnar.table import Table, concatenate
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.sources.source import Partition, Source


class Manifest:
    """Discovers partitions on demand and caches them. Iterating yields their indices."""

    def __init__(self, partitions: Iterable[Partition]) -> None:
        self.partitions: list[Partition] = []
        self.is_complete = False
        self._pending = iter(partitions)
        self._failure: Exception | None = None
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[int]:
        return takewhile(self.has_partition, count())

    def has_partition(self, index: int) -> bool:
        """Discover the partitions up to `index`, and return whether that one exists."""
        with self._lock:
            while len(self.partitions) <= index and not self.is_complete:
                # A generator that has raised appears exhausted, which would silently drop rows.
                if self._failure:
                    raise self._failure
                try:
                    self.partitions.append(next(self._pending))
                except StopIteration:
                    self.is_complete = True
                except Exception as failure:
                    self._failure = failure
                    raise
        return index < len(self.partitions)

    def get_typical_size(self) -> int:
        """Return the bytes of a full batch, or of all the data if that is smaller."""
        indices = filter(self.has_partition, range(2))
        return max((self.partitions[index].size for index in indices), default=0)

    def estimate_count(self, source: Source) -> int | None:
        """Return the approximate number of partitions, or None if the row count is unknown."""
        if self.is_complete:
            return len(self.partitions)
        row_count, head = source.estimate_rows(), source.head()
        if not (row_count and head.row_count):
            return None
        total_size = row_count * head.nbytes / head.row_count
        return max(round(total_size / max(self.get_typical_size(), 1)), len(self.partitions))

    def merge_partitions(self) -> Manifest:
        """Return a manifest that has all rows in one partition."""
        partitions = [self.partitions[index] for index in self]

        def read_all(names: Collection[Hashable]) -> Table:
            return concatenate([partition.read(list(names)) for partition in partitions])

        key = combine_keys(*(partition.key for partition in partitions))
        size = sum(partition.size for partition in partitions)
        merged = Manifest([Partition(key, read_all, size)] if partitions else [])
        merged.has_partition(1)
        return merged

    def close(self) -> None:
        """Stop the discovery, so that the source cleans up while the store is still open."""
        getattr(self._pending, "close", bool)()
