"""Folds of any other splitter, which is run in memory on the target and group columns only."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from foldwise.backends.columnar import columns, table
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, DictionaryColumn
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import BudgetError, FoldwiseError, StoreError
from foldwise.backends.runtime.sizes import format_size
from foldwise.flows.folds.base import Folds, make_batch_record
from foldwise.monoids.requests import AggregateRequest
from foldwise.monoids.summaries.counts import ListMonoid
from foldwise.storage.hashing.keys import combine_keys, compute_fingerprint
from foldwise.storage.store.store import StoreNamespace

_MAX_SPLITS = 1000
# Labels, groups, group IDs, one split's indices, and the splitter's sorted and shuffled copies.
BYTES_PER_ROW = 96


def _extract_labels_and_groups(batch: Batch, groups: Any) -> ListMonoid:
    group_table = batch.extras and groups is not None and batch.extras.select([groups]).compact()
    return make_batch_record(batch, len(batch), batch.y, group_table or None)


def request_labels_and_groups(groups: Any) -> AggregateRequest:
    """Return a request for each batch's index, row count, targets and `groups` column."""
    return AggregateRequest(_extract_labels_and_groups, {"groups": groups}, "source", ordered=True)


def check_split_count(split_count: int) -> None:
    if split_count > _MAX_SPLITS:
        raise FoldwiseError(f"cv= makes more than {_MAX_SPLITS:,} splits; decrease their number.")


def check_splitter_memory(splitter: Any, row_count: int, limit: int, extra_bytes: int = 0) -> None:
    """Raise BudgetError if splitting `row_count` rows, plus `extra_bytes`, exceeds `limit` bytes."""
    if (size := row_count * BYTES_PER_ROW + extra_bytes) > limit:
        raise BudgetError(
            f"{type(splitter).__name__} needs about {format_size(size)} to split {row_count:,} rows, "
            f"and {format_size(limit)} is left. Raise memory=, or use cv=foldwise.HashedKFold(), "
            "which shuffles rows or groups at any size."
        )


def to_indices(selection: Any, row_count: int) -> Array:
    """Convert a Boolean mask or indices, negative ones too, to indices in `range(row_count)`."""
    try:
        return np.asarray(np.arange(row_count)[selection])
    except IndexError as error:
        raise FoldwiseError(
            f"A split of cv= does not fit the {row_count:,} rows of the data: {error}. Give "
            "integer row indices, or a Boolean mask with one entry per row."
        ) from error


class SplitterFolds(Folds):
    """The splits that `splitter` returns, stored as one group ID per row.

    `records` is the result of `request_labels_and_groups`. Shuffled row orders go to `scratch`.
    """

    is_batch_local = False

    def __init__(
        self, splitter: Any, records: ListMonoid, memory_limit: int, scratch: StoreNamespace
    ) -> None:
        indices, sizes, targets, groups = zip(*records.items, strict=True)
        row_count, ends = sum(sizes), np.cumsum(sizes)
        slices = map(slice, ends - sizes, ends, strict=True)
        self._slices = dict(zip(indices, slices, strict=True))
        self._scratch = scratch
        self._order_keys: dict[int | None, str] = {}
        self._group_ids = np.zeros(row_count, np.int32)
        # scikit-learn's splitters give the same splits for ranks as for strings, and faster.
        as_ranks = type(splitter).__module__.startswith("sklearn.")
        X = np.empty((row_count, 0))
        pairs = splitter.split(X, _get_targets(targets, as_ranks), _get_groups(groups, as_ranks))
        sides: list[Array] = []  # multiplicities by group: train and test of each split, in turn
        for holdout, (train, test) in enumerate(pairs):
            check_split_count(holdout + 1)
            train, test = to_indices(train, row_count), to_indices(test, row_count)
            if not (len(train) and len(test)):
                raise FoldwiseError(
                    f"Split {holdout} has no training rows or no test rows with a target."
                )
            self._store_row_order(holdout, train)
            # Subdivide the groups by each row's multiplicities, packed into 16 bits each.
            repeats = [np.bincount(rows, minlength=row_count) for rows in (train, test)]
            codes, packed = pd.factorize(
                (self._group_ids.astype(np.int64) << 32) + (repeats[0] << 16) + repeats[1]
            )
            self._group_ids = codes.astype(np.int32)
            sides = [side[packed >> 32] for side in sides]
            sides += [((packed >> shift) & 0xFFFF).astype(np.uint16) for shift in (16, 0)]
            extra_bytes = 2 * sum(side.nbytes for side in sides)
            check_splitter_memory(splitter, row_count, memory_limit, extra_bytes)
        if not sides:
            raise FoldwiseError("The splitter made no splits.")
        identity = compute_fingerprint(self._group_ids, sides, sizes, self._order_keys)
        super().__init__(list(zip(sides[::2], sides[1::2], strict=True)), identity)

    def assign_group_ids(self, batch: Batch, index: int) -> Array:
        return self._group_ids[self._slices.get(index, slice(0))]

    def is_shuffled(self, holdout: int | None) -> bool:
        return holdout in self._order_keys

    def get_row_order(self, holdout: int | None) -> Array | None:
        if not self.is_shuffled(holdout):
            return None
        if (order := self._scratch.get(self._order_keys[holdout])) is None:
            raise StoreError("The store lost this job's folds; run the job again.")
        return np.asarray(order)

    def _store_row_order(self, holdout: int, train: Array) -> None:
        if (np.diff(train) < 0).any():
            order = np.empty(len(train), np.int64)
            order[np.argsort(train)] = np.arange(len(train))
            key = combine_keys("order", compute_fingerprint(order))
            self._order_keys[holdout] = self._scratch.put(key, order).key


def _get_groups(parts: Sequence[Table | None], as_ranks: bool) -> Array | None:
    """Return the groups as a 1-D array, or as their ranks, where missing values are group 0."""
    if parts[0] is None:
        return None
    column = columns.concatenate([part.columns[0] for part in parts if part is not None])
    return _rank_values(columns.dictionary_encode(column)) if as_ranks else columns.to_numpy(column)


def _get_targets(parts: Sequence[Table | None], as_ranks: bool) -> Any:
    """Return the targets as an array. With `as_ranks`, a single string column becomes ranks."""
    if parts[0] is None:
        return None
    targets = table.concatenate([part for part in parts if part is not None])
    if as_ranks and len(targets.columns) == 1 and isinstance(targets.columns[0], DictionaryColumn):
        return _rank_values(targets.columns[0])
    return targets.to_native().to_numpy()


def _rank_values(column: DictionaryColumn) -> Array:
    ranks: Array = np.append(pc.rank(column.values).to_numpy().astype(np.int64), (0, 0))
    return ranks[column.codes]
