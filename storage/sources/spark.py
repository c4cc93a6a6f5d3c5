"""A source for a Spark DataFrame, computed once per job and cached on the executors in batches.

Spark cannot tell whether a DataFrame's content has changed, so the key of a batch is a hash of its
rows. The batches of a lost executor are recomputed, and after a shuffle they may have other rows or
another order. Every read therefore checks the keys, and if one differs the job restarts on a new
snapshot.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import accumulate, chain, pairwise, zip_longest
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from foldwise.backends.columnar import table as tables
from foldwise.backends.columnar.schema import Schema
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.backends.spark import frames
from foldwise.backends.spark.rdd import Cluster, DistributedCollection
from foldwise.storage.hashing import keys
from foldwise.storage.sources import limits
from foldwise.storage.sources.formats.columnar import rebatch_rows
from foldwise.storage.sources.frames import TypedSource
from foldwise.storage.sources.inference import arrow_tables, dtype_unification
from foldwise.storage.sources.inference.column_spec import ReadConfig
from foldwise.storage.sources.inference.dtype_unification import TableStats, cast_table
from foldwise.storage.sources.source import Partition, SchemaChangedError, Source
from foldwise.storage.store.store import StoreNamespace

type _Batches[Key] = Iterator[tuple[Key, Table]]  # with their fingerprint or their index
_LOCATION = "the DataFrame"
_MAX_SNAPSHOTS = 3
_ROWS_CHANGED = "The DataFrame gives other rows or another order than before; run the job again."


class RowsChangedError(SchemaChangedError):
    """A recomputed partition of the DataFrame has other rows or another row order."""


class _BatchInfo(NamedTuple):
    key: str
    row_count: int
    size: int


@dataclass(frozen=True)
class _Snapshot:
    """The cached batches. Spark partition `i` contains the batch indices `batch_ranges[i]`."""

    collection: DistributedCollection
    batch_ranges: list[range]
    infos: list[_BatchInfo]


class SparkSource(TypedSource):
    """A Spark DataFrame.

    Until the first snapshot, `schema` is Spark's, which omits which integers have missing values.
    """

    backend = "spark"

    def __init__(self, frame: Any, config: ReadConfig) -> None:
        super().__init__(config)
        self._frame, self.cluster = frame, Cluster(frame.sparkSession)
        limits.check_columns(len(frame.columns), "The DataFrame")
        self._empty = arrow_tables.from_arrow(frames.get_arrow_schema(frame).empty_table())
        self._snapshot_count = 0
        self._reset_snapshot()

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A Source that reads a Spark DataFrame cannot be pickled, because it belongs to its "
            "Spark session. Call read() in the task that runs the job, or write the data to files."
        )

    @property
    def name(self) -> str:
        return f"a Spark DataFrame of {len(self._empty.names):,} columns"

    @property
    def identity(self) -> str:
        return keys.combine_keys(self._frame.schema.json())

    @property
    def schema(self) -> Schema:
        return self._config.build_schema(self._specs)

    def attach(self, metadata: StoreNamespace, scratch: StoreNamespace) -> None:
        self._snapshot_count = 0
        self._reset_snapshot()

    def widen_schema(self, worker_count: int) -> None:
        if self._snapshot_count == _MAX_SNAPSHOTS:
            raise DataError(
                f"Executors were lost {_MAX_SNAPSHOTS} times, and each time the DataFrame gave other "
                "rows or another order; write it to Parquet, or checkpoint it."
            )
        self.cluster.unpersist_all()
        self._reset_snapshot()

    def with_recipe(self, recipe: Mapping[str, Any]) -> Source:
        return SparkSource(self._frame, ReadConfig.from_recipe(self._config.options, recipe))

    def split(self, fraction: float, seed: int, groups: Hashable | None) -> list[SparkSource]:
        """Return the training rows and the test rows. See `frames.split_frame`."""
        index = None if groups is None else self._empty.names.index(groups)
        sides = frames.split_frame(self._frame, fraction, seed, index)
        return [SparkSource(side, self._config) for side in sides]

    def head(self) -> Table:
        return self._head

    def estimate_rows(self) -> int:
        return sum(info.row_count for info in self._snapshot.infos)

    def iter_partitions(self) -> Iterator[Partition]:
        snapshot = self._snapshot  # first, because creating it updates the specs
        source_key = self._compute_config_key()
        for partition_index, batch_range in enumerate(snapshot.batch_ranges):
            for index in batch_range:
                key, _, size = snapshot.infos[index]
                read = partial(self._fetch, partition_index, index)
                yield Partition(keys.combine_keys(source_key, key), read, size, is_expensive=True)

    @property
    def batch_ranges(self) -> list[range]:
        """The batch indices in each Spark partition of `to_distributed`."""
        return self._snapshot.batch_ranges

    def to_distributed(self, names: Sequence[Hashable]) -> DistributedCollection:
        """Return the index of each batch and its columns `names`, on the executors."""
        collection = self._cast_batches(names)  # first, because a new snapshot updates the specs
        self._raise_deferred_errors(names)
        return collection

    def _cast_batches(self, names: Sequence[Hashable]) -> DistributedCollection:
        # The stage is pickled, so it must not reference `self` or the collection.
        batch_ranges, infos = self._snapshot.batch_ranges, self._snapshot.infos
        specs, types, config = self._specs, self._types, self._config

        def cast_partition(partition_index: int, items: _Batches[str]) -> _Batches[int]:
            for index, item in zip_longest(batch_ranges[partition_index], items):
                if index is None or item is None or item[0] != infos[index].key:
                    raise RowsChangedError(_ROWS_CHANGED)
                table = item[1].select(names)
                yield index, cast_table(table, specs, types, config, "The DataFrame", position="")

        return self._snapshot.collection.map(cast_partition)

    def _reset_snapshot(self) -> None:
        for name in ("_snapshot", "_head"):
            vars(self).pop(name, None)
        self._set_types(dtype_unification.collect_table_stats(self._empty, _LOCATION, self._config))

    @cached_property
    def _snapshot(self) -> _Snapshot:
        self._snapshot_count += 1
        split = partial(_split_batches, self._config.options.batch_rows)
        collection = frames.scan_frame(self.cluster, self._frame, split)
        summaries = collection.map(partial(_describe, self._config)).collect()
        partition_stats = (stats for _, stats in summaries)
        if types := reduce(dtype_unification.merge_stats, partition_stats, dict[Any, Any]()):
            self._set_types(types)
        bounds = accumulate((len(infos) for infos, _ in summaries), initial=0)
        batch_ranges = [range(*pair) for pair in pairwise(bounds)]
        infos = [info for partition_infos, _ in summaries for info in partition_infos]
        return _Snapshot(collection, batch_ranges, infos)

    @cached_property
    def _head(self) -> Table:
        snapshot = self._snapshot
        offsets = accumulate((info.row_count for info in snapshot.infos), initial=0)
        row_limits = [limits.HEAD_ROWS - offset for offset in offsets if offset < limits.HEAD_ROWS]
        ranges = enumerate(snapshot.batch_ranges)
        partitions = [i for i, batches in ranges if batches and batches.start < len(row_limits)]
        if not partitions:
            return self._cast_table(self._empty, "The DataFrame")
        collection = self._cast_batches(self._empty.names)
        first_rows = collection.map(partial(_take_first_rows, row_limits))
        return tables.concatenate(first_rows.collect(partitions))

    def _fetch(self, partition_index: int, index: int, names: Sequence[Hashable]) -> Table:
        """Collect batch `index` on the driver, for a step that has no monoid."""
        collection = self.to_distributed(names).map(partial(_select_batch, index))
        [table] = collection.collect([partition_index])
        assert isinstance(table, Table)
        return table


def _split_batches(batch_rows: int | None, batches: Iterator[pa.RecordBatch]) -> Iterator[Any]:
    if (first := next(filter(len, batches), None)) is None:
        return
    row_bytes = max(first.nbytes / len(first), 8 * first.num_columns)
    max_rows = limits.get_partition_rows(row_bytes, batch_rows)
    for part in rebatch_rows(chain([first], batches), max_rows):
        if len(part):
            table = arrow_tables.from_arrow(part)
            yield keys.compute_fingerprint(table), table


def _describe(config: ReadConfig, _: int, items: _Batches[str]) -> Iterator[Any]:
    infos: list[_BatchInfo] = []
    types: TableStats = {}
    for key, table in items:
        infos.append(_BatchInfo(key, table.row_count, table.nbytes))
        types = dtype_unification.add_table_stats(types, table, _LOCATION, config)
    yield infos, types


def _take_first_rows(row_limits: Sequence[int], _: int, batches: _Batches[int]) -> Iterator[Table]:
    for index, table in batches:
        if index < len(row_limits):
            yield table.take(np.arange(min(row_limits[index], table.row_count))).compact()


def _select_batch(batch_index: int, _: int, batches: _Batches[int]) -> Iterator[Table]:
    return (table for index, table in batches if index == batch_index)
