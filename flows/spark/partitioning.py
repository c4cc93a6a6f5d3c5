"""Assignment of a source's batches to Spark partitions, as contiguous ranges."""

import copyreg
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from foldwise.backends.errors import DataError
from foldwise.backends.spark.rdd import Cluster, DistributedCollection
from foldwise.storage.sources.formats.cursor import CursorCache
from foldwise.storage.sources.source import Source

#: One function per batch, which reads that batch.
type Readers = Sequence[Callable[[], Any]]

# The driver's file positions are not valid on an executor.
copyreg.pickle(CursorCache, lambda cursors: (CursorCache, ()))


def split_evenly(batch_count: int, max_ranges: int) -> list[range]:
    """Split `range(batch_count)` into 1 to `max_ranges` ranges of nearly equal length."""
    range_count = max(min(max_ranges, batch_count), 1)
    bounds = (batch_count * index // range_count for index in range(range_count + 1))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def distribute_reads(
    cluster: Cluster, source: Source, readers: Readers, ranges: Sequence[range]
) -> DistributedCollection:
    """Return the results of `readers`, which run on the executors only if `source` is files."""
    if source.reads_files:
        return cluster.create_collection(len(ranges), partial(_read_range, readers, ranges))
    return cluster.parallelize([readers[index]() for index in batches] for batches in ranges)


def _read_range(
    readers: Readers, ranges: Sequence[range], partition_index: int, _: Iterator[Any]
) -> Iterator[Any]:
    try:
        yield from (readers[index]() for index in ranges[partition_index])
    except DataError as error:
        error.add_note("Raised on a Spark executor, which must see the driver's files.")
        raise
