"""Code shared by sequential learners: row order, validation split and early stopping."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import assert_all_finite, check_random_state, gen_batches

from foldwise.backends.columnar import batch as batches
from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import BlockMatrix, Features
from foldwise.backends.columnar.table import Table
from foldwise.backends.runtime.thread_limits import run_in_threads
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.moments import Moments

# With smaller chunks, contention for the GIL outweighs the parallel copying.
_CHUNK_ROWS = 16_384


class EarlyStopping:
    """Counts, per score, the consecutive epochs that did not improve on the best by `tol`."""

    def __init__(self, tol: float, size: int = 1) -> None:
        self._tol = tol
        self.best = np.full(size, -np.inf)
        self.no_improvement_count = np.zeros(size, int)

    def record_scores(self, scores: Array | float) -> None:
        is_worse = scores < self.best + self._tol
        self.no_improvement_count = np.where(is_worse, self.no_improvement_count + 1, 0)
        self.best = np.fmax(self.best, scores)


@dataclass(frozen=True)
class ValidationSplit:
    """The validation rows for early stopping, selected by a hash of the row ID."""

    fraction: float
    seed: int

    @classmethod
    def from_estimator(cls, estimator: Any, seed: int) -> ValidationSplit:
        return cls(estimator.validation_fraction if estimator.early_stopping else 0, seed)

    def select_training_rows(self, batch: Batch) -> Batch:
        return batch.take(np.flatnonzero(~self._get_mask(batch))) if self.fraction else batch

    def compute_accuracy(self, is_correct: Callable[[Batch], Array]) -> FitGenerator[Array]:
        """Return the mean of each column of `is_correct(batch)` over the validation rows."""
        return (yield from self._compute_moments(is_correct)).mean

    def compute_r2(self, predict: Callable[[Batch], tuple[Array, Array]]) -> FitGenerator[float]:
        """Return the validation R². `predict` returns the true and predicted target columns."""
        moments = yield from self._compute_moments(partial(_compute_squared_errors, predict))
        variance, error = np.split(moments.variance, 2)[0], np.split(moments.mean, 2)[1]
        unexplained = np.divide(error, variance, out=np.sign(error), where=variance > 0)
        return float(1 - unexplained.mean())

    def _compute_moments(self, measure: Callable[[Batch], Array]) -> FitGenerator[Moments]:
        # The request is ordered because a row ID includes the index of its batch.
        moments: Moments = yield AggregateRequest(self._lift, {"measure": measure}, ordered=True)
        if not moments.weight.any():
            raise ValueError(
                "The validation set is empty or has no weight. Increase "
                f"validation_fraction={self.fraction}, or set early_stopping=False."
            )
        return moments

    def _lift(self, batch: Batch, measure: Callable[[Batch], Array]) -> Moments:
        mask = self._get_mask(batch)
        rows = np.flatnonzero(mask) if mask.any() else np.arange(1)  # with zero weight
        batch = batch.take(rows)
        weights = mask[rows] * (1.0 if batch.weights is None else batch.weights)
        return Moments.from_features(measure(batch), weights)

    def _get_mask(self, batch: Batch) -> Array:
        hashes = pd.util.hash_array(pd.util.hash_array(batch.row_ids) + np.uint64(self.seed))
        return np.asarray(hashes < self.fraction * 2.0**64)


def _compute_squared_errors(predict: Callable[[Batch], tuple[Array, Array]], batch: Batch) -> Array:
    true, predicted = predict(batch)
    return np.column_stack([true, (true - predicted) ** 2])


def draw_seed(estimator: Any) -> int:
    """Draw an integer from a copy of `estimator.random_state`."""
    return int(check_random_state(copy.deepcopy(estimator.random_state)).randint(2**31))


def draw_permutation(row_count: int, seed: int, rows_seen: int) -> Array:
    """Return a permutation of a batch's rows. `rows_seen` makes it differ between epochs."""
    return np.random.default_rng([seed, rows_seen]).permutation(row_count)


def reorder_rows(X: Any, order: Array) -> Any:
    """Return `X[order]` for a dense or sparse matrix."""
    if sparse.issparse(X):
        return X[order]
    rows = np.empty_like(X)
    _map_chunks(lambda chunk: X.take(order[chunk], 0, rows[chunk], mode="clip"), len(X))
    return rows


def split_minibatches(
    remainder: Batch | None, batch: Batch, size: int
) -> tuple[Batch, Batch | None]:
    """Return the rows that fill complete minibatches of `size`, and the new remainder."""
    batch = replace(batch, fold=None, extras=None)
    batch = batch if remainder is None else batches.stack([remainder, batch])
    end = len(batch) - len(batch) % size
    return batch.take(slice(end)), copy_rows(batch, end, len(batch)) if end < len(batch) else None


def copy_rows(batch: Batch, start: int, stop: int) -> Batch:
    """Copy rows `start` to `stop`, so that they hold no reference to the rest of `batch`."""
    rows = batch.take(np.arange(start, stop))
    return replace(rows, X=rows.X.compact()) if isinstance(rows.X, Table) else rows


def to_finite_matrix(X: Features, dtype: Any = None) -> Any:
    """Return `X` as a finite C-ordered or CSR matrix; by default float32 only if `X` is."""
    if dtype is None:
        has_mixed_dtypes = isinstance(X, Table) and X.form != "array"
        dtypes = {part.dtype for part in X.columns} if has_mixed_dtypes else {X.dtype}  # type: ignore[union-attr]
        is_numpy = all(isinstance(kind, np.dtype) or not has_mixed_dtypes for kind in dtypes)
        dtype = np.float32 if is_numpy and np.result_type(*dtypes) == np.float32 else np.float64
    is_columnar = isinstance(X, Table | BlockMatrix) and not features.is_sparse(X)
    matrix: Any = _to_row_major(X, dtype) if is_columnar else features.to_numeric_matrix(X, dtype)
    assert_all_finite(matrix, input_name="X")
    if not sparse.issparse(matrix):
        return np.ascontiguousarray(matrix)
    # Rebuilding the matrix gives it the 32-bit indices that scikit-learn's Cython loops require.
    return sparse.csr_matrix((matrix.data, matrix.indices, matrix.indptr), matrix.shape)


def _to_row_major(X: Features, dtype: Any) -> Array:
    """Copy columnar `X` into a C-ordered matrix, in parallel chunks of rows."""
    blocks: list[tuple[slice, Any]] = list(features.iter_blocks(X))
    matrix: Array = np.empty(X.shape, dtype)
    if any(sparse.issparse(block) for _, block in blocks):
        sparse_blocks = (
            block if sparse.issparse(block) else sparse.csr_matrix(block.shape)
            for _, block in blocks
        )
        sparse.hstack(list(sparse_blocks), format="csr", dtype=dtype).toarray(out=matrix)
    dense = [
        (span, list(features.iter_numeric_columns(block, dtype)))
        for span, block in blocks
        if block.shape[1] and not sparse.issparse(block)
    ]

    def fill_chunk(chunk: slice) -> None:
        for span, columns in dense:
            column_chunks: list[Array] = [column[chunk, None] for column in columns]
            output: Array = matrix[chunk, span]
            np.concatenate(column_chunks, axis=1, out=output)

    _map_chunks(fill_chunk, len(matrix))
    return matrix


def _map_chunks(function: Callable[[slice], object], row_count: int) -> None:
    run_in_threads(function, list(gen_batches(row_count, _CHUNK_ROWS)), row_count)


def warn_unconverged(estimator: Any) -> None:
    cause = f"{type(estimator).__name__} has not converged in max_iter={estimator.max_iter} epochs"
    warnings.warn(f"{cause}; more of them may improve the fit.", ConvergenceWarning, stacklevel=2)
