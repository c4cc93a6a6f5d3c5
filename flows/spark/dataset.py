"""A dataset whose batches are on the executors, with one range of batches per Spark partition."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.table import Table
from foldwise.backends.spark.rdd import Cluster, DistributedCollection, ProgressCallback
from foldwise.flows.data.dataset import ColumnNames, ColumnRoles, Dataset
from foldwise.flows.data.shuffle import ShuffledDataset
from foldwise.flows.spark.partitioning import distribute_reads, split_evenly
from foldwise.flows.training.job import JobContext
from foldwise.storage.sources.formats.cursor import MAX_WINDOW_SIZE
from foldwise.storage.sources.source import SchemaChangedError
from foldwise.storage.sources.spark import SparkSource

#: The index and table of each batch in one Spark partition.
type IndexedTables = Iterator[tuple[int, Table]]
_MAX_SHARD_BYTES = 128_000_000


@dataclass(frozen=True)
class Shards:
    """Partition `i` of `rdd` contains the `IndexedTables` of `batch_ranges[i]`."""

    rdd: DistributedCollection
    batch_ranges: Sequence[range]


class _BatchSchemaError(SchemaChangedError):
    """A batch does not match the inferred types. `args` are its index and the columns read."""


class SparkDataset(Dataset):
    """Executors read files themselves, and get any other source from the driver."""

    def __init__(self, job: JobContext, roles: ColumnRoles, cluster: Cluster) -> None:
        super().__init__(job.source, job.manifest, roles, job.cache, job.store.results)
        self.cluster, self._is_single_batch = cluster, job.is_single_batch
        self._shards: dict[ShuffledDataset | None, tuple[set[Hashable], Shards]] = {}
        self._samples: dict[tuple[str, int, int], dict[int | None, Batch]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("cluster", "_shards", "_samples"))

    def get_shards(
        self, names: ColumnNames, shuffled: ShuffledDataset | None = None, keep: bool = True
    ) -> Shards:
        """Return the batches, or those of `shuffled`, with the columns for the features `names`.

        With `keep`, the executors persist batches that are expensive to read.
        """
        columns = self.get_scan_columns(names)
        if isinstance(self.source, SparkSource) and not (shuffled or self._is_single_batch):
            return Shards(self.source.to_distributed(columns), self.source.batch_ranges)
        cached_columns, shards = self._shards.get(shuffled, (set(), None))
        if shards and cached_columns.issuperset(columns):
            return shards
        is_expensive = any(partition.is_expensive for partition in self.manifest.partitions)
        is_persisted = bool(shuffled) or (keep and is_expensive)
        if is_cached := is_persisted or not self.source.reads_files:
            columns = self.get_scan_columns([*names, *self.required_features])
        shards = self._shuffle_shards(shuffled) if shuffled else self._read_shards(columns)
        if is_cached:
            self._shards[shuffled] = set(columns), shards
        if is_persisted:
            self.cluster.persist(shards.rdd)
        return shards

    def collect(
        self,
        rdd: DistributedCollection,
        partition_indices: Sequence[int] | None = None,
        on_progress: ProgressCallback = lambda *_: None,
    ) -> list[Any]:
        """Collect `rdd`, which derives from the shards, and pass a type mismatch on to the source."""
        try:
            return rdd.collect(partition_indices, on_progress)
        except _BatchSchemaError as error:
            # The source widens its schema only from rows that it has failed to parse itself.
            index, names = error.args
            self.manifest.partitions[index].read(names)
            raise

    def sample_rows(self, index: int, fold: int | None) -> Batch:
        """Fetch the samples of all holdouts together, since each read of a batch is a Spark job."""
        key = self.view.key + self.folds.identity, len(self.required_features), index
        if key not in self._samples:
            shards = self.get_shards(self.required_features)
            shard_index = [index in batches for batches in shards.batch_ranges].index(True)
            rdd = shards.rdd.map(partial(self._sample_folds, index))
            [self._samples[key]] = self.collect(rdd, [shard_index])
        return self._samples[key][fold]

    def _get_batch_ranges(self) -> list[range]:
        """Return equally many ranges per core, each small enough to shuffle on one executor."""
        partitions, core_count = self.manifest.partitions, self.cluster.core_count
        total_size = sum(partition.size for partition in partitions)
        ranges_per_core = max(math.ceil(total_size / _MAX_SHARD_BYTES / core_count), 1)
        return split_evenly(len(partitions), ranges_per_core * core_count)

    def _read_shards(self, names: Sequence[Hashable]) -> Shards:
        ranges, partitions = self._get_batch_ranges(), self.manifest.partitions
        if self.source.reads_files:
            for index in range(len(partitions))[-MAX_WINDOW_SIZE:]:
                self.release_partition(index)  # or its buffered text would be pickled
        readers = [
            partial(_read_table, item.read, index, names) for index, item in enumerate(partitions)
        ]
        return Shards(distribute_reads(self.cluster, self.source, readers, ranges), ranges)

    def _shuffle_shards(self, shuffled: ShuffledDataset) -> Shards:
        ranges = self._get_batch_ranges()
        shard_indices = [index for index, batches in enumerate(ranges) for _ in batches]
        scatter = partial(self._scatter_rows, shuffled, shard_indices)
        chunks = self.get_shards(self.required_features).rdd.map(scatter).shuffle(len(ranges))
        return Shards(chunks.map(partial(_gather_rows, shuffled)), ranges)

    def _sample_folds(self, batch_index: int, _: int, tables: IndexedTables) -> Iterator[Any]:
        folds = [None, *map(self.folds.get_merged_training_fold, self.folds.holdouts)]
        for index, table in tables:
            if index == batch_index:
                view = self.with_table(table)
                yield {fold: Dataset.sample_rows(view, index, fold) for fold in folds}

    def _scatter_rows(
        self, shuffled: ShuffledDataset, shard_indices: list[int], _: int, tables: IndexedTables
    ) -> Iterator[tuple[int, Any]]:
        for index, table in tables:
            for destination, chunk in shuffled.scatter_rows(self.with_table(table), index).items():
                yield shard_indices[destination], (destination, index, chunk)


def _read_table(
    read: Callable[[Sequence[Hashable]], Table], index: int, names: Sequence[Hashable]
) -> tuple[int, Table]:
    try:
        return index, read(names)
    except SchemaChangedError:
        raise _BatchSchemaError(index, names) from None


def _gather_rows(
    shuffled: ShuffledDataset, _: int, items: Iterator[tuple[int, int, Table]]
) -> IndexedTables:
    chunks: defaultdict[int, dict[int, Table]] = defaultdict(dict)
    for destination, index, chunk in items:
        chunks[destination][index] = chunk
    for destination in sorted(chunks):
        yield destination, shuffled.gather_rows(destination, chunks.pop(destination).__getitem__)
