"""Detection and counts of missing values, for any `missing_values` marker."""

from typing import Any, Self

import numpy as np
import pandas as pd

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import NAN, Array, Column
from foldwise.backends.columnar.features import Features
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.requests import AggregateRequest


def is_nan(marker: Any) -> bool:
    return isinstance(marker, float | np.floating) and bool(np.isnan(marker))


def match_marker(values: Array, marker: Any) -> Array:
    """Return the mask of `values` that scikit-learn treats as missing. None does not match NaN."""
    if marker is pd.NA:
        return np.asarray(pd.isna(values))
    return np.asarray(values != values if is_nan(marker) else values == marker)


def get_missing_mask(column: Column, marker: Any) -> Array:
    if isinstance(column, np.ndarray):
        return match_marker(column, marker)
    encoded = columns.dictionary_encode(column, allow_mixed=True)
    if is_nan(marker):
        return np.asarray(encoded.codes == NAN)
    return np.asarray(match_marker(encoded.get_dictionary(), marker)[encoded.codes])


def replace_marker(X: Features, marker: Any) -> Features:
    """Return the numeric features `X` with `marker` replaced by NaN."""
    if features.is_sparse(X):
        matrix = features.to_numeric_matrix(X).copy()
        matrix.data[match_marker(matrix.data, marker)] = np.nan
        return matrix
    table = features.to_table(X)
    parts = (
        np.where(get_missing_mask(column, marker), np.nan, columns.to_numpy(column)).astype(float)
        for column in table.columns
    )
    return type(table)(tuple(parts), table.names, table.row_count)


class MissingCounts(Monoid):
    """The number of rows, and of missing values in each column."""

    rows: int
    missing_counts: Array

    def combine(self, other: Self) -> Self:
        return type(self)(self.rows + other.rows, self.missing_counts + other.missing_counts)


def count_missing(batch: Batch, marker: Any = np.nan) -> MissingCounts:
    if features.is_sparse(batch.X):
        matrix = features.to_numeric_matrix(batch.X)
        indices = matrix.indices[match_marker(matrix.data, marker)]
        return MissingCounts(len(batch), np.bincount(indices, minlength=matrix.shape[1]))
    masks = (get_missing_mask(column, marker) for column in features.to_table(batch.X).columns)
    return MissingCounts(len(batch), np.array(list(map(np.count_nonzero, masks))))


MISSING_COUNTS = AggregateRequest(count_missing)


def request_missing_counts(marker: Any) -> AggregateRequest:
    """Return a request for the number of values equal to `marker` in each column."""
    return MISSING_COUNTS if is_nan(marker) else AggregateRequest(count_missing, {"marker": marker})
