"""Each training row's index among all training rows, as in an in-memory fit."""

from typing import Self

import numpy as np

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.requests import AggregateRequest


class Ranks(Monoid):
    """Runs of consecutive row IDs: the first ID of each run and the number of rows before it."""

    starts: Array
    offsets: Array
    rows: int

    def combine(self, other: Self) -> Self:
        offsets = np.append(self.offsets, other.offsets + self.rows)
        return type(self)(np.append(self.starts, other.starts), offsets, self.rows + other.rows)

    def get_ranks(self, rows: Array) -> Array:
        """Return the ranks of the row IDs `rows`, which may be any subset in any order."""
        runs = np.searchsorted(self.starts, rows, "right") - 1
        return np.asarray(rows - (self.starts - self.offsets)[runs])


def rank_rows(batch: Batch) -> Ranks:
    offsets = np.append(0, np.flatnonzero(np.diff(batch.row_ids) != 1) + 1)
    return Ranks(batch.row_ids[offsets], offsets, len(batch))


RANKS = AggregateRequest(rank_rows, view="source", ordered=True)
