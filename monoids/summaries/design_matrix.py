"""A block design matrix for the products that iterative solvers compute in every pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, split_range
from foldwise.backends.columnar.features import Features, iter_blocks
from foldwise.monoids.requests import AggregateRequest
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.summaries.moments import Moments, require_finite

# A chunk of this size and its intermediate results fit in the CPU cache.
_CHUNK_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class DesignMatrix:
    """Column blocks with their slices. Dense blocks are centered; sparse blocks are not.

    A last column of ones is implied for the intercept. Per-row values are passed and returned with
    shape (outputs, rows), because NumPy reduces across outputs several times faster in that layout.
    """

    parts: tuple[tuple[slice, Any], ...]

    @classmethod
    def from_features(cls, X: Features, center: Array | None = None) -> Self:
        """Subtract `center` from the dense blocks of `X`.

        Sparse blocks are unchanged; the center from `compute_block_moments` is zero for them.
        """
        parts = []
        for span, block in iter_blocks(X):
            if center is None or sparse.issparse(block):
                matrix = features.to_numeric_matrix(block)
            elif isinstance(block, np.ndarray):
                matrix = features.to_numeric_matrix(block) - center[span]
            else:
                matrix = np.empty(block.shape, order="F")
                columns = features.iter_numeric_columns(block)
                for column, offset, output in zip(columns, center[span], matrix.T, strict=True):
                    np.subtract(column, offset, out=output)
            parts.append((span, matrix))
        return cls(tuple(parts))

    @classmethod
    def iter_chunks(
        cls, X: Features, center: Array | None, output_count: int
    ) -> Iterator[tuple[slice, Self]]:
        step = max(_CHUNK_ELEMENTS // (features.count_row_elements(X) + 2 * output_count), 256)
        # The cost of a product with a wide sparse block is at least its width, for any row count.
        step = max(step, min(X.shape[1], 16 * step))
        for rows in split_range(X.shape[0], step):
            yield rows, cls.from_features(features.take(X, rows), center)

    def compute_scores(self, coefficients: Array) -> Array:
        """Return `coefficients @ X.T`."""
        first, *others = (_multiply(coefficients[:, span], matrix) for span, matrix in self.parts)
        total = np.ascontiguousarray(first)
        for other in (*others, coefficients[:, -1:]):
            total += other
        return total

    def sum_rows(self, values: Any) -> Array:
        """Return `values @ X`."""
        ones = np.asarray(values.sum(axis=1)).reshape(-1, 1)
        return np.hstack([*(_to_dense(values @ matrix) for _, matrix in self.parts), ones])

    def compute_gram(self, weights: Array) -> Array:
        """Return `X.T @ diag(weights) @ X`."""
        width = self.parts[-1][0].stop
        gram = np.empty((width + 1, width + 1))
        gram[-1] = gram[:, -1] = self.sum_rows(weights[None])[0]
        for index, (rows, left) in enumerate(self.parts):
            is_sparse = sparse.issparse(left)
            weighted = sparse.diags(weights) @ left if is_sparse else left * weights[:, None]
            for columns, right in self.parts[index:]:
                gram[rows, columns] = _to_dense(weighted.T @ right)
                gram[columns, rows] = gram[rows, columns].T
        return gram

    def to_squared(self) -> Self:
        parts = (
            (span, matrix.power(2) if sparse.issparse(matrix) else np.square(matrix))
            for span, matrix in self.parts
        )
        return type(self)(tuple(parts))

    def take(self, rows: Array) -> Self:
        return type(self)(tuple((span, matrix[rows]) for span, matrix in self.parts))

    def get_sparse_offset(self, center: Array) -> Array:
        """Return the part of `center` that was not subtracted; it is zero for dense blocks."""
        return np.concatenate([center[span] * sparse.issparse(block) for span, block in self.parts])

    def to_dense(self) -> Array:
        return np.hstack([_to_dense(matrix) for _, matrix in self.parts])


def compute_block_moments(batch: Batch, weighted: bool = False) -> tuple[Moments, Moments]:
    """Return the column moments about the mean, and about the center that `DesignMatrix` uses."""
    raw, centered = [], []
    for block in features.get_blocks(batch.X):
        moments = Moments.from_features(block, batch.weights if weighted else None)
        raw.append((moments.weight, moments.mean, moments.squares))
        about_zero = moments.squares + moments.weight * moments.mean**2
        uncentered = moments.weight, 0 * moments.mean, about_zero
        centered.append(uncentered if sparse.issparse(block) else raw[-1])
    return Moments(*np.hstack(raw)), Moments(*np.hstack(centered))


def count_finite_rows(batch: Batch) -> Sum:
    """Return the row count. Raise DataError on a missing or infinite value."""
    with np.errstate(invalid="ignore"):
        totals = [
            np.ravel(features.to_numeric_matrix(block).sum(axis=0))
            if sparse.issparse(block)
            else [column.sum() for column in features.iter_numeric_columns(block)]
            for block in features.get_blocks(batch.X)
        ]
    require_finite(np.concatenate(totals), batch.X)
    return Sum(len(batch))


def _multiply(coefficients: Array, matrix: Any) -> Any:
    return (matrix @ coefficients.T).T if sparse.issparse(matrix) else coefficients @ matrix.T


def _to_dense(matrix: Any) -> Array:
    return np.asarray(matrix.toarray() if sparse.issparse(matrix) else matrix)


FINITE_ROW_COUNT = AggregateRequest(count_finite_rows)
BLOCK_MOMENTS = AggregateRequest(compute_block_moments)
