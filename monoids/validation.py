"""The rows on which boosting decides when to stop, as the option `validation` gives them."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.hashing import hash_rows

# With the seed 0, the first row would always be held out.
_SEED = 0x5EED


@dataclass(frozen=True)
class Validation:
    """Either a `fraction` of the training rows, or separate data with the cache key `data_key`.

    The batches of separate data are `FitRuntime.validation_batches`.
    """

    fraction: float = 0.0
    data_key: str | None = None
    #: The number of rows of separate data.
    row_count: int = 0
    #: The column whose groups a `fraction` keeps whole.
    groups: Hashable | None = None

    def get_mask(self, batch: Batch) -> Array:
        """Return which rows of a training batch are held out. `batch.row_ids` must be valid."""
        ids = batch.row_ids
        if self.groups is not None and batch.extras is not None:
            ids = hash_rows([batch.extras[self.groups]], _SEED)
        return hash_row_ids(ids, _SEED) < self.fraction


def hash_row_ids(row_ids: Array, seed: int) -> Array:
    """Return a number in [0, 1) per row, which is uniform and independent for each `seed`."""
    [offset] = pd.util.hash_array(np.array([seed], np.uint64))
    fractions: Array = (pd.util.hash_array(row_ids.astype(np.uint64) + offset) >> 11) / 2**53
    return fractions
