"""Folds as sets of row groups. Rows that every split treats identically share a group ID.

These groups are internal, and unrelated to the `groups` argument of cross-validation.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from foldwise.backends.columnar.batch import PARTITION_SHIFT, Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.summaries.counts import ListMonoid
from foldwise.storage.hashing.keys import combine_keys

# Sharing summaries costs a task per pair of folds, which beyond this many splits saves no time.
_MAX_SHARED_SPLITS = 25


class Folds:
    """The splits of a cross-validation or, without `splits`, the undivided data set.

    A split is two arrays with the number of times that each group occurs in its training and its
    test rows. Fold `h` is the test rows of split `h`. A split's training rows are covered by other
    splits' test folds where possible, so that one summary per fold serves every holdout.
    """

    #: Whether a batch's group IDs depend only on its rows, and so not on other batches.
    is_batch_local = True
    reads_features = False

    def __init__(self, splits: Sequence[tuple[Array, Array]] = (), identity: str = "") -> None:
        self.identity = identity
        self.holdouts = range(len(splits))
        self._multiplicities = [test for _, test in splits]
        self._added_folds: dict[bytes, int] = {}
        self._merged_folds = [self._register_fold(train) for train, _ in splits]
        #: For each holdout, the folds whose union is its training rows.
        self.training_folds = [self._find_covering_folds(train) for train, _ in splits]

    def __getstate__(self) -> dict[str, Any]:
        """Omit the store, which executors do not need to split batches."""
        return {name: value for name, value in vars(self).items() if name != "_scratch"}

    def get_merged_training_fold(self, holdout: int) -> int:
        """Return the single fold that has all training rows of `holdout`."""
        return self._merged_folds[holdout]

    def get_multiplicities(self, fold: int) -> Array:
        """Return how often `fold` contains each group."""
        return self._multiplicities[fold]

    @property
    def is_partition(self) -> bool:
        """Whether each split trains on exactly the other splits' test rows."""
        others = (tuple(fold for fold in self.holdouts if fold != h) for h in self.holdouts)
        return self.training_folds == list(others)

    def assign_group_ids(self, batch: Batch, index: int) -> Array | None:
        """Return the group ID of each row of `batch`, which is the complete batch `index`."""
        return None

    def get_nonempty_groups(self, index: int) -> Array | None:
        """Return the groups that have rows in batch `index`, or None if that requires a read."""
        return None

    def is_shuffled(self, holdout: int | None) -> bool:
        """Return whether the splitter reorders the training rows of `holdout`."""
        return False

    def get_row_order(self, holdout: int | None) -> Array | None:
        """Return the permutation from data order to the splitter's training order, if shuffled."""
        return None

    def is_empty(self, index: int, fold: int | None) -> bool:
        """Return True if `fold` is known to have no rows in batch `index`."""
        if fold is None or (group_ids := self.get_nonempty_groups(index)) is None:
            return False
        return not self._multiplicities[fold][group_ids].any()

    def get_key(self, index: int, fold: int | None) -> str:
        """Return a cache key for the selection of `fold` from batch `index`."""
        batch_index = None if self.is_batch_local else index
        return "" if fold is None else combine_keys(self.identity, fold, batch_index)

    def split(self, batch: Batch, fold: int) -> Batch:
        """Return the rows of `batch` in `fold`, each repeated as often as the fold contains it."""
        repeats = self._multiplicities[fold][batch.fold]
        rows = np.flatnonzero(repeats)
        batch = replace(batch, fold=None)
        if repeats.max(initial=0) > 1:
            return batch.take(rows.repeat(repeats[rows]))
        if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
            return batch.take(slice(rows[0], rows[-1] + 1))  # a view, not a copy
        return batch.take(rows)

    def _register_fold(self, multiplicities: Array) -> int:
        fold = self._added_folds.setdefault(multiplicities.tobytes(), len(self._multiplicities))
        if fold == len(self._multiplicities):
            self._multiplicities.append(multiplicities)
        return fold

    def _find_covering_folds(self, train: Array) -> tuple[int, ...]:
        """Return the test folds that `train` contains, after one fold for any remainder."""
        folds, remainder = [], train.copy()
        for fold in self.holdouts if len(self.holdouts) <= _MAX_SHARED_SPLITS else ():
            test = self._multiplicities[fold]
            if test.any() and (test <= remainder).all():
                remainder -= test
                folds.append(fold)
        return (self._register_fold(remainder), *folds) if remainder.any() else tuple(folds)


def make_k_fold_splits(fold_count: int) -> list[tuple[Array, Array]]:
    """Return the splits of k-fold cross-validation, in which a row's group ID is its fold."""
    return [(1 - test, test) for test in np.eye(fold_count, dtype=np.uint8)]


def make_batch_record(batch: Batch, *values: Any) -> ListMonoid:
    """Return a list summary with the single item `(batch index, *values)`."""
    return ListMonoid(((int(batch.row_ids[0] >> PARTITION_SHIFT), *values),))
