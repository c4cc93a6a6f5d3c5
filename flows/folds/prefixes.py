"""The splits of a learning curve: each split of other folds, with only its first training rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldwise.backends.columnar.batch import PARTITION_SHIFT, Batch
from foldwise.backends.columnar.columns import Array
from foldwise.flows.folds.base import Folds, make_batch_record
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import ListMonoid
from foldwise.storage.hashing.keys import combine_keys


class PrefixFolds(Folds):
    """Split `h` of `folds` once for each of `last_rows[h]`, the ID of its last training row.

    Those IDs divide the data into segments, and a group is one of `folds` within one segment.
    """

    is_batch_local = False

    def __init__(self, folds: Folds, last_rows: Sequence[Array]) -> None:
        self._folds, self._bounds = folds, np.unique(last_rows)
        segments, splits = np.arange(len(self._bounds) + 1), []
        for holdout, row_ids in enumerate(last_rows):
            train = folds.get_multiplicities(folds.get_merged_training_fold(holdout))
            test = folds.get_multiplicities(holdout).repeat(len(segments))
            masks = (segments <= np.searchsorted(self._bounds, row_id) for row_id in row_ids)
            splits += [(np.outer(train, mask).ravel(), test) for mask in masks]
        super().__init__(splits, combine_keys(folds.identity, np.ravel(last_rows).tolist()))
        self.reads_features = folds.reads_features

    def assign_group_ids(self, batch: Batch, index: int) -> Array:
        group_ids = np.asarray(self._folds.assign_group_ids(batch, index), np.int32)
        return group_ids * (len(self._bounds) + 1) + np.searchsorted(self._bounds, batch.row_ids)

    def get_nonempty_groups(self, index: int) -> Array:
        if (groups := self._folds.get_nonempty_groups(index)) is None:
            groups = np.arange(len(self._folds.get_multiplicities(0)))
        first, last = np.searchsorted(self._bounds, np.array([index, index + 1]) << PARTITION_SHIFT)
        return np.ravel(groups[:, None] * (len(self._bounds) + 1) + np.arange(first, last + 1))


@dataclass(frozen=True)
class PrefixSplitter:
    """The same splits as index arrays, for training rows that a splitter or `generator` shuffles.

    `group_ids` has the group in `folds` of every row.
    """

    folds: Folds
    group_ids: Array
    sizes: Array
    generator: np.random.RandomState | None

    def split(self, X: Any, y: Any, groups: Any) -> Iterator[tuple[Array, Array]]:
        for holdout in self.folds.holdouts:
            train = self._list_rows(self.folds.get_merged_training_fold(holdout))
            if (order := self.folds.get_row_order(holdout)) is not None:
                train = train[order]
            if self.generator:
                train = self.generator.permutation(train)
            yield from ((train[:size], self._list_rows(holdout)) for size in self.sizes)

    def _list_rows(self, fold: int) -> Array:
        return np.arange(len(self.group_ids)).repeat(
            self.folds.get_multiplicities(fold)[self.group_ids]
        )


def request_group_ids(folds: Folds) -> AggregateRequest:
    """Return a request for the index and the group IDs of each batch, which `folds` assigns."""
    return AggregateRequest(_list_group_ids, {"identity": folds.identity}, "source", ordered=True)


def _list_group_ids(batch: Batch, identity: str) -> ListMonoid:
    return make_batch_record(batch, batch.fold)


def find_row_ids(batch_sizes: ListMonoid, ranks: Array) -> FitGenerator[Array]:
    """Return the IDs of the rows at the ascending `ranks`, which count through `batch_sizes`."""
    indices, sizes = zip(*batch_sizes.items, strict=True)
    starts = dict(zip(indices, np.cumsum(sizes) - sizes, strict=True))
    options = {"starts": {index: int(start) for index, start in starts.items()}, "ranks": ranks}
    row_ids = yield AggregateRequest(_select_row_ids, options, "source", ordered=True)
    return np.array(row_ids.items)


def _select_row_ids(batch: Batch, starts: dict[int, int], ranks: Array) -> ListMonoid:
    offsets = ranks - starts[int(batch.row_ids[0] >> PARTITION_SHIFT)]
    return ListMonoid(
        tuple(batch.row_ids[offsets[(offsets >= 0) & (offsets < len(batch))]].tolist())
    )
