"""The minimum and maximum of each column."""

from typing import Self

import numpy as np
from sklearn.utils.sparsefuncs import min_max_axis

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.requests import AggregateRequest
from foldwise.monoids.summaries.moments import require_finite


class MinMax(Monoid):
    """The row count and each column's minimum and maximum, which are NaN if it has no values."""

    rows: int
    low: Array
    high: Array

    @classmethod
    def from_features(cls, X: Features) -> Self:
        if features.is_sparse(X):
            low, high = min_max_axis(features.to_numeric_matrix(X), axis=0, ignore_nan=True)
        else:
            low, high = np.empty((2, X.shape[1]))
            for span, chunk in features.iter_column_chunks(X):
                low[span], high[span] = np.fmin.reduce(chunk, axis=1), np.fmax.reduce(chunk, axis=1)
        require_finite(np.where(np.isnan(low), 0, np.maximum(-low, high)), X, "an infinite value")
        return cls(X.shape[0], low, high)

    def combine(self, other: Self) -> Self:
        low, high = np.fmin(self.low, other.low), np.fmax(self.high, other.high)
        return type(self)(self.rows + other.rows, low, high)


def compute_min_max(batch: Batch) -> MinMax:
    return MinMax.from_features(batch.X)


MIN_MAX = AggregateRequest(compute_min_max)
