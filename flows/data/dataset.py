"""A job's view of a source: numbered batches of features, targets, weights and extra columns."""

import copy
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import filterfalse
from typing import Any, Self

import numpy as np
import sklearn

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch, make_row_ids
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.flows.data.manifest import Manifest
from foldwise.flows.data.targets import drop_unlabeled_rows
from foldwise.flows.data.views import DatasetView
from foldwise.flows.folds.base import Folds
from foldwise.flows.runtime.cache import BatchCache
from foldwise.storage.hashing.keys import combine_keys, get_environment_key
from foldwise.storage.sources.source import Source
from foldwise.storage.store.store import StoreNamespace

type ColumnNames = Collection[Hashable]
#: The number of rows of a batch that are used, that have no target, and that the reader skipped.
type RowCounts = tuple[int, int, int]
SAMPLE_ROWS = 64
_ROW_COUNT, _SKIPPED_ROWS = "", "skipped rows"  # the parts of a cache entry that are not columns


@dataclass(frozen=True)
class ColumnRoles:
    """The names of the columns that are not features, and `features` if a fitted model fixes them.

    `target` is one name or a list of names. `extras` accompany each row and may also be features.
    """

    target: Hashable | list[Hashable] | None = None
    weights: Hashable | None = None
    groups: Hashable | None = None
    extras: tuple[Hashable, ...] = ()
    features: tuple[Hashable, ...] | None = None

    @property
    def targets(self) -> tuple[Hashable, ...]:
        if self.target is None:
            return ()
        return tuple(self.target) if isinstance(self.target, list) else (self.target,)

    @property
    def auxiliary_columns(self) -> tuple[Hashable, ...]:
        """The columns that every scan reads in addition to the features."""
        metadata = (name for name in (self.weights, self.groups) if name is not None)
        return (*self.targets, *metadata, *self.extras)


class Dataset:
    """Scans batches through `cache`. Rows without a target are dropped and counted."""

    #: The letter for its batches in task names.
    symbol = "d"

    def __init__(
        self,
        source: Source,
        manifest: Manifest,
        roles: ColumnRoles,
        cache: BatchCache,
        results: StoreNamespace,
    ) -> None:
        self.source, self.manifest, self.roles = source, manifest, roles
        self.required_features: dict[Hashable, None] = {}
        self.row_counts: dict[int, RowCounts] = {}
        self._cache, self._results, self.folds = cache, results, Folds()
        self._dtypes, self._form = dict(source.schema.dtypes), source.form
        self._part_names = {name: f"{name!r} {dtype}" for name, dtype in self._dtypes.items()}
        self.view = DatasetView()
        self._read_indices: set[int] = set()
        self._table: Table | None = None
        excluded = {*roles.targets, roles.weights, roles.groups}
        remaining = tuple(name for name in source.schema.names if name not in excluded)
        self.features = remaining if roles.features is None else roles.features
        if not self.features:
            raise DataError(
                f"{source.name} has no columns besides the target; check how it is read."
            )

    def __getstate__(self) -> dict[str, Any]:
        """Omit the source and the store: a pickled copy can scan only through `with_table`."""
        return vars(self) | dict.fromkeys(("source", "manifest", "_cache", "_results"))

    def with_table(self, table: Table) -> Self:
        """Return a copy that scans `table`, for a Spark executor that has read the batch itself."""
        dataset = copy.copy(self)
        dataset._table, dataset.row_counts = table, {}
        return dataset

    def with_folds(self, folds: Folds) -> Self:
        """Return a dataset that is split by `folds`. It shares all other state with this one."""
        return self.with_view(self.view, folds)

    def with_view(self, view: DatasetView, folds: Folds) -> Self:
        """Return a dataset of the batches that `view` derives, which is split by `folds`."""
        dataset = object.__new__(type(self))  # `copy.copy` would apply `__getstate__`
        vars(dataset).update(vars(self), view=view, folds=folds)
        return dataset

    @property
    def base_key(self) -> str:
        """The key of the versions, settings, column roles and view on which every result depends."""
        return self._source_key + self.view.key

    @cached_property
    def _source_key(self) -> str:
        config, roles = sklearn.get_config(), replace(self.roles, features=None)
        settings = config["transform_output"], config["enable_metadata_routing"]
        schema_key = self.get_schema_key(roles.auxiliary_columns)
        return combine_keys(get_environment_key(), settings, self.source.form, roles, schema_key)

    @property
    def key(self) -> str:
        """The key of all rows. Computing it discovers all partitions."""
        return combine_keys(*map(self.get_batch_key, self.manifest))

    def get_batch_key(self, index: int) -> str:
        return self.manifest.partitions[index].key

    def get_cache_key(self, index: int) -> str:
        return combine_keys("scan", self.get_batch_key(index), get_environment_key())

    def get_schema_key(self, names: Iterable[Hashable]) -> str:
        return combine_keys(*((name, self._dtypes[name]) for name in names))

    def is_empty(self, index: int, fold: int | None) -> bool:
        return self.folds.is_empty(index, fold) or self.view.is_empty(index)

    def select_fold(self, batch: Batch, fold: int | None) -> Batch:
        return batch if fold is None else self.folds.split(batch, fold)

    def require_features(self, names: Iterable[Hashable]) -> None:
        """Declare that the job will need `names`, so that the first scan parses them too."""
        self.required_features.update(dict.fromkeys(names))

    def get_head(self) -> Batch:
        """Return the first rows of the source, with all features, whichever rows `view` selects."""
        batch = self.view.map_batch(self._to_batch(self.source.head(), 0, self.features))
        folds = self.folds
        group_ids = folds.assign_group_ids(batch, 0) if folds.is_batch_local else None
        return replace(batch, fold=group_ids)

    def scan_batch(self, index: int, names: ColumnNames, keep: bool = True) -> Batch:
        """Return batch `index` with the features `names`. `keep` caches it for a later scan."""
        table = self.read_table(index, self.get_scan_columns(names), keep)
        batch = self._to_batch(table, index, self._select_features(names))
        unlabeled_count = table.row_count - len(batch)
        self.record_row_counts(index, (len(batch), unlabeled_count, table.skipped_rows))
        batch = self.view.apply(batch, index)
        return replace(batch, fold=self.folds.assign_group_ids(batch, index))

    def get_scan_columns(self, names: ColumnNames) -> list[Hashable]:
        """Return all columns that a scan of the features `names` reads."""
        return list(dict.fromkeys([*self._select_features(names), *self.roles.auxiliary_columns]))

    def sample_rows(self, index: int, fold: int | None) -> Batch:
        """Return up to `SAMPLE_ROWS` leading rows of `fold` in batch `index`."""
        batch = self.select_fold(self.scan_batch(index, self.required_features), fold)
        batch = batch.take(np.arange(min(len(batch), SAMPLE_ROWS)))
        extras = batch.extras and batch.extras.compact()
        return replace(batch, X=features.to_table(batch.X).compact(), extras=extras)

    def get_example(self, index: int, fold: int | None) -> Batch:
        """Return sample rows with all features. Unused ones repeat the first row of the source."""
        batch = self.sample_rows(index, fold)
        sample, head = features.to_table(batch.X), features.to_table(self.get_head().X)
        if sample.names == self.features:
            return batch
        if not head.row_count:
            return self.select_fold(self.scan_batch(index, self.features), fold)
        head = head.take(np.zeros(len(batch), np.intp))
        tables = dict.fromkeys(self.required_features, sample)
        values = (tables.get(name, head)[name] for name in self.features)
        return replace(batch, X=replace(head, columns=tuple(values)))

    def release_partition(self, index: int) -> None:
        """Free the bytes that partition `index` buffers for its first read, if it is still unread."""
        if self.manifest.partitions[index].buffered_bytes and index not in self._read_indices:
            self._read_indices.add(index)
            self.manifest.partitions[index].read([])

    def read_table(self, index: int, names: ColumnNames, keep: bool = True) -> Table:
        """Return the raw columns `names` of partition `index`, from the cache if possible."""
        if self._table:
            return self._table.select(names)
        partition, key = self.manifest.partitions[index], self.get_cache_key(index)
        part_names, is_expensive = self._get_part_names(names), partition.is_expensive
        parts = self._cache.get(key, [_ROW_COUNT, _SKIPPED_ROWS, *part_names], is_expensive)
        if parts is None:
            self._read_indices.add(index)
            is_retained = keep and (is_expensive or self._cache.has_capacity(partition.size))
            extra_names = self.required_features if is_retained else ()
            table = partition.read(list(dict.fromkeys([*names, *extra_names])))
            parts = dict(zip(self._get_part_names(table.names), table.columns, strict=True))
            parts |= {_ROW_COUNT: table.row_count, _SKIPPED_ROWS: table.skipped_rows}
            if keep:
                is_only_batch = self.manifest.is_complete and len(self.manifest.partitions) == 1
                self._cache.put(key, parts, spill=is_expensive, write_through=not is_only_batch)
        selected = tuple(map(parts.__getitem__, part_names))
        return Table(selected, tuple(names), parts[_ROW_COUNT], skipped_rows=parts[_SKIPPED_ROWS])

    def record_row_counts(self, index: int, row_counts: RowCounts) -> None:
        if index not in self.row_counts:
            self.row_counts[index] = row_counts
            if not self._table:
                self._results.put(self._get_row_counts_key(index), row_counts)

    def load_row_counts(self) -> None:
        """Add to `row_counts` those that earlier jobs stored for the discovered partitions."""
        missing = filterfalse(self.row_counts.__contains__, range(len(self.manifest.partitions)))
        keys = {index: self._get_row_counts_key(index) for index in missing}
        stored = self._results.get_many(keys.values())
        self.row_counts |= {index: stored[key] for index, key in keys.items() if key in stored}

    def count_rows(self) -> RowCounts:
        """Return the sum of the row counts of the discovered partitions."""
        self.load_row_counts()
        used, unlabeled, skipped = map(sum, zip((0, 0, 0), *self.row_counts.values(), strict=True))
        return used, unlabeled, skipped

    def create_empty_error(self) -> DataError:
        qualifier = " with a target" if self.roles.targets else ""
        return DataError(f"{self.source.name} has no rows{qualifier} to use; check the data.")

    def _select_features(self, names: ColumnNames) -> list[Hashable]:
        reads_features = self.folds.reads_features or self.view.reads_features
        selected = set(self.features if reads_features else names)
        return [name for name in self.features if name in selected]

    def _get_row_counts_key(self, index: int) -> str:
        return combine_keys("size", self._source_key, self.get_batch_key(index))

    def _get_part_names(self, names: ColumnNames) -> list[str]:
        return [self._part_names.get(name) or repr(name) for name in names]

    def _to_batch(self, table: Table, index: int, names: ColumnNames) -> Batch:
        roles, X = self.roles, table.select(names)
        if self._form == "array":
            dtype = np.result_type(*(_to_array_dtype(self._dtypes[name]) for name in self.features))
            X = replace(X, form="array", dtype=dtype.str)
        y = table.select(roles.targets) if roles.targets else None
        if y and not isinstance(roles.target, list):
            y = replace(y, form="series")
        candidates = dict.fromkeys((roles.groups, *roles.extras))
        extra_names = [name for name in candidates if name is not None]
        extras = table.select(extra_names) if extra_names else None
        batch = Batch(X, make_row_ids(index, table.row_count), y, extras=extras)
        if roles.weights is not None:
            [weights] = features.iter_numeric_columns(table.select([roles.weights]))
            batch = replace(batch, weights=weights)
        batch = drop_unlabeled_rows(batch)
        if batch.weights is None or (np.isfinite(batch.weights) & (batch.weights >= 0)).all():
            return batch
        raise DataError(f"The weights in {roles.weights!r} must be finite and not negative.")


def _to_array_dtype(dtype: str) -> str:
    return dtype if dtype.startswith(("bool", "float", "int", "uint")) else "object"
