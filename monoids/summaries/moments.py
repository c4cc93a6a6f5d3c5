"""Means and variances of columns and of groups of rows, combined as central moments.

The paper's raw sum of squares loses all precision on a column of timestamps; central moments do
not.
"""

from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, DictionaryColumn
from foldwise.backends.columnar.features import Features
from foldwise.backends.errors import DataError
from foldwise.backends.runtime.isolation import require_memory
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.requests import AggregateRequest
from foldwise.monoids.summaries.counts import sort_values

# Three moments of a column in a group, with their temporary and serialized copies.
_GROUP_COLUMN_BYTES = 96
_MERGED_VALUES = 1 << 16


class Moments(Monoid):
    """The total weight, mean and sum of squared deviations of the non-missing values."""

    weight: Array
    mean: Array
    squares: Array

    @classmethod
    def from_features(cls, X: Features, weights: Array | None = None) -> Self:
        if features.is_sparse(X):
            matrix, groups = features.to_numeric_matrix(X), np.zeros(X.shape[0], np.intp)
            parts = [part[0] for part in _compute_sparse_moments(matrix, groups, 1, weights)]
        else:
            chunks = features.iter_column_chunks(X)
            moments = [_compute_dense_moments(chunk, weights) for _, chunk in chunks]
            parts = list(np.hstack([np.empty((3, 0)), *moments]))
        require_finite(parts[1], X, "an infinite value")
        return cls(*parts)

    def combine(self, other: Self) -> Self:
        weight = self.weight + other.weight
        fraction = np.divide(other.weight, weight, out=np.zeros_like(weight), where=weight != 0)
        delta = other.mean - self.mean
        squares = self.squares + other.squares + delta**2 * self.weight * fraction
        return type(self)(weight, self.mean + delta * fraction, squares)

    @property
    def variance(self) -> Array:
        """The population variance, or NaN where the weight is zero."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self.squares / self.weight)

    @property
    def mean_or_nan(self) -> Array:
        return np.where(self.weight != 0, self.mean, np.nan)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.weight[index], self.mean[index], self.squares[index])


class GroupedMoments(Monoid):
    """The moments of each column within each group of rows: one row of `moments` per group."""

    groups: pa.Array
    moments: Moments

    @classmethod
    def from_features(
        cls, X: Features, groups: DictionaryColumn, weights: Array | None = None
    ) -> Self:
        """Compute the moments of `X` per group. `X` and `groups` must have no missing values."""
        sizes = groups.count_values()[:-2]
        used = np.flatnonzero(sizes)
        require_memory(_GROUP_COLUMN_BYTES * len(used) * X.shape[1])
        codes = (np.cumsum(sizes > 0) - 1).astype(np.min_scalar_type(len(used)))[groups.codes]
        if features.is_sparse(X):
            matrix = features.to_numeric_matrix(X)
            require_finite(np.ravel(matrix.sum(axis=0)), X)
            parts = _compute_sparse_moments(matrix, codes.astype(np.intp), len(used), weights)
        else:
            order = np.argsort(codes, kind="stable")
            parts = _compute_sorted_moments(X, order, sizes[used], weights)
            require_finite(parts[1].sum(axis=0), X)
        return cls(groups.values.take(used), Moments(*parts))

    def combine(self, other: Self) -> Self:
        groups, (left, right) = columns.unify_dictionaries([self.groups, other.groups])
        parts = np.zeros((3, len(groups), self.moments.mean.shape[1]))
        for part, values in zip(parts, vars(self.moments).values(), strict=True):
            part[left] = values
        step = max(_MERGED_VALUES // parts.shape[2], 1)  # so that the temporary arrays are small
        for chunk in (slice(start, start + step) for start in range(0, len(right), step)):
            merged = Moments(*parts[:, right[chunk]]).combine(other.moments[chunk])
            parts[:, right[chunk]] = merged.weight, merged.mean, merged.squares
        return type(self)(groups, Moments(*parts))

    def to_sorted(self) -> tuple[Array, Moments]:
        """Return the groups in ascending order and their moments."""
        groups, order = sort_values(self.groups)
        return groups, self.moments[order]

    def merge_all_groups(self) -> Moments:
        """Return the moments of all rows."""
        groups = self.to_sorted()[1]
        weight = groups.weight.sum(axis=0)
        # Subtracting one group's mean makes the variance of a constant column exactly zero.
        deviations = groups.mean - groups.mean[0]
        shift = (groups.weight * deviations).sum(axis=0) / weight
        squares = (groups.squares + groups.weight * (deviations - shift) ** 2).sum(axis=0)
        return Moments(weight, groups.mean[0] + shift, squares)


def require_finite(totals: Array, X: Features, cause: str = "a missing or infinite value") -> None:
    """Raise DataError for the first column of `X` whose entry in `totals` is not finite."""
    if not (finite := np.isfinite(totals)).all():
        position = int(np.argmin(finite))
        name = getattr(X, "names", range(X.shape[1]))[position]
        raise DataError(f"Column {name!r} of its input holds {cause}; impute or replace it first.")


def _compute_dense_moments(values: Array, weights: Array | None) -> Array:
    """Return the weights, means and squared deviations of `values`, of shape (columns, rows)."""
    count, row_count = values.shape
    if not row_count:
        return np.zeros((3, count))
    missing_mask = np.isnan(values)
    missing_indices = np.flatnonzero(missing_mask)
    weight = row_count - np.bincount(missing_indices // row_count, minlength=count)
    weight = weight if weights is None else ~missing_mask @ weights
    first = values[np.arange(count), missing_mask.argmin(axis=1)]
    with np.errstate(invalid="ignore", divide="ignore"):
        deviations = values - first[:, None]
        deviations.put(missing_indices, 0)
        total = deviations.sum(axis=1) if weights is None else np.vecdot(deviations, weights)
        shift = total / weight
        deviations -= shift[:, None]
        deviations.put(missing_indices, 0)
        weighted = deviations if weights is None else deviations * weights
        squares = np.vecdot(deviations, weighted)
    return np.where(weight != 0, (weight, first + shift, squares), 0.0)


def _compute_sorted_moments(
    X: Features, order: Array, sizes: Array, weights: Array | None
) -> list[Array]:
    """Return the moments of groups of `sizes` rows, which are contiguous in `X[order]`."""
    starts = np.cumsum(sizes) - sizes
    weights = None if weights is None else weights[order]

    def sum_groups(values: Array) -> Array:
        return np.add.reduceat(values if weights is None else values * weights, starts, axis=1)

    weight = sizes.astype(np.float64) if weights is None else np.add.reduceat(weights, starts)
    results = [np.empty((2, 0, len(sizes)))]
    with np.errstate(invalid="ignore"):
        for _, chunk in features.iter_column_chunks(X):
            deviations = chunk.take(order, axis=1, mode="clip")
            first = deviations[:, starts]
            deviations -= first.repeat(sizes, axis=1)
            shift = sum_groups(deviations) / np.where(weight == 0, 1, weight)
            deviations -= shift.repeat(sizes, axis=1)
            squares = sum_groups(np.square(deviations, out=deviations))
            results.append(np.array([first + shift, squares]))
    means, squares = np.concatenate(results, axis=1).transpose(0, 2, 1).copy()
    return [np.repeat(weight[:, None], X.shape[1], axis=1), means, squares]


def _compute_sparse_moments(
    matrix: sparse.csr_matrix, groups: Array, count: int, weights: Array | None
) -> list[Array]:
    width, lengths = matrix.shape[1], np.diff(matrix.indptr)
    weights = np.ones(len(groups)) if weights is None else weights
    indices, stored = (groups * width).repeat(lengths) + matrix.indices, weights.repeat(lengths)

    def sum_groups(values: Array) -> Array:
        return np.bincount(indices, values, count * width).reshape(count, width).astype(np.float64)

    missing_mask = np.isnan(matrix.data)
    weight = np.bincount(groups, weights, count)[:, None] - sum_groups(stored * missing_mask)
    values, stored = np.where(missing_mask, 0, matrix.data), stored * ~missing_mask
    total = sum_groups(stored * values)
    mean = np.divide(total, weight, out=np.zeros_like(weight), where=weight != 0)
    with np.errstate(invalid="ignore"):
        squares = sum_groups(stored * (values - mean.ravel()[indices]) ** 2)
        return [weight, mean, squares + np.maximum(weight - sum_groups(stored), 0) * mean**2]


def compute_column_moments(batch: Batch, weighted: bool = False) -> Moments:
    return Moments.from_features(batch.X, batch.weights if weighted else None)


def compute_class_moments(batch: Batch, weighted: bool = False) -> GroupedMoments:
    return GroupedMoments.from_features(batch.X, batch.labels, batch.weights if weighted else None)


MOMENTS = AggregateRequest(compute_column_moments)
WEIGHTED_MOMENTS = AggregateRequest(compute_column_moments, {"weighted": True})
CLASS_MOMENTS = AggregateRequest(compute_class_moments)
WEIGHTED_CLASS_MOMENTS = AggregateRequest(compute_class_moments, {"weighted": True})
