"""Sets of distinct values with a size limit."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import pyarrow as pa

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Column
from foldwise.backends.columnar.features import Features
from foldwise.monoids.monoid import Monoid

# Most high-cardinality columns exceed the limit within this many rows.
_PROBE_ROWS = 1024


class BoundedSet(Monoid):
    """The distinct non-missing values of a column. `values` is None if they exceed `limit`."""

    values: pa.Array | None
    limit: int

    @classmethod
    def from_column(cls, column: Column, limit: int) -> Self:
        for rows in (slice(_PROBE_ROWS + limit), slice(None)):
            encoded = columns.dictionary_encode(columns.take(column, rows), allow_mixed=True)
            values = encoded.compact().values
            if len(values) > limit:
                return cls(None, limit)
        return cls(values, limit)

    def combine(self, other: Self) -> Self:
        if self.values is None or other.values is None:
            return type(self)(None, self.limit)
        values, _ = columns.unify_dictionaries([self.values, other.values], allow_mixed=True)
        return type(self)(values if len(values) <= self.limit else None, self.limit)

    @property
    def count(self) -> int:
        """The number of values, or `limit + 1` if it was exceeded."""
        return self.limit + 1 if self.values is None else len(self.values)


def collect_distinct_values(X: Features, limit: int) -> tuple[BoundedSet, ...]:
    return tuple(BoundedSet.from_column(column, limit) for column in _iter_columns(X))


def lift_distinct_values(batch: Batch, limit: int) -> tuple[BoundedSet, ...]:
    return collect_distinct_values(batch.X, limit)


def _iter_columns(X: Features) -> Iterator[Column]:
    """Yield the columns of `X`. The implicit zeros of a sparse column become a single zero."""
    if not features.is_sparse(X):
        yield from features.to_table(X).columns
        return
    matrix = features.to_numeric_matrix(X).tocsc()
    for stored in np.split(matrix.data, matrix.indptr[1:-1]):
        yield stored if len(stored) == X.shape[0] else np.pad(stored, (0, 1))
