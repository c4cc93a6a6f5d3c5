"""Folds on a fraction of the rows, for the early rounds of successive halving."""

from collections.abc import Mapping
from itertools import accumulate

import numpy as np
import pandas as pd

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.flows.folds.base import Folds
from foldwise.storage.hashing.keys import combine_keys


class SampledFolds(Folds):
    """Samples `folds` by a hash of the row index, so a larger `fraction` contains every smaller one.

    `sizes` maps each batch index to its row count.
    """

    def __init__(self, folds: Folds, fraction: float, sizes: Mapping[int, int]) -> None:
        vars(self).update(vars(folds))
        self.identity, self.is_batch_local = combine_keys(folds.identity, fraction, sizes), False
        self._folds, self._fraction = folds, fraction
        self._offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))

    def assign_group_ids(self, batch: Batch, index: int) -> Array | None:
        """Return the group IDs, with -1 for rows outside the sample."""
        group_ids = self._folds.assign_group_ids(batch, index)
        assert group_ids is not None
        indices = np.arange(len(batch)) + self._offsets.get(index, 0)
        return np.where(pd.util.hash_array(indices) < self._fraction * 2.0**64, group_ids, -1)

    def get_nonempty_groups(self, index: int) -> Array | None:
        return self._folds.get_nonempty_groups(index)

    def split(self, batch: Batch, fold: int) -> Batch:
        assert batch.fold is not None
        return super().split(batch.take(np.flatnonzero(batch.fold >= 0)), fold)
