"""The operator for FastICA."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import DataError
from foldwise.monoids.common.dummy_data import infer_float_dtype, make_dummy_batch
from foldwise.monoids.common.gram_fallback import estimate_gram_memory, fit_in_memory_or_raise
from foldwise.monoids.common.projection import ProjectionOperator
from foldwise.monoids.compat.sklearn import cube, exp, logcosh
from foldwise.monoids.fallback import IterativeOperator
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import ROW_COUNT, Sum
from foldwise.monoids.summaries.design_matrix import DesignMatrix
from foldwise.monoids.summaries.gram import GRAM
from foldwise.monoids.summaries.spectrum import compute_principal_axes

_CONTRASTS = {"cube": cube, "exp": exp, "logcosh": logcosh}


@register(FastICA)
class FastICAOperator(ProjectionOperator, IterativeOperator):
    """It runs scikit-learn's iterations from the same seed, with one pass for whitening and one per
    iteration. Rows that fit in memory are passed to scikit-learn's `fit`. Out of core,
    `n_components` must not exceed the rank of the input when whitening.
    """

    is_rowwise = True

    def estimate_summary_memory(self, width: int, classes: int = 1) -> int:
        return estimate_gram_memory(width)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        row_count = (yield ROW_COUNT).value
        if self.can_collect(context, row_count):
            return (yield from self.fit_collected(replace(context, has_consumers=False), row_count))
        if (size := self.estimate_summary_memory(context.width)) > context.memory_limit:
            return (yield from fit_in_memory_or_raise(self.estimator, context, size))
        # Real rows may be too few or too collinear to be whitened.
        shape = min(row_count, context.width + 2), context.width
        noise = np.random.default_rng(0).normal(size=shape)
        dtype = infer_float_dtype(context, accept_sparse=False)
        fitted = self.fit_witness(make_dummy_batch(context, noise.astype(dtype)), max_iter=1)
        gram, count = (yield GRAM), len(fitted.components_)
        if fitted.whiten:
            whitening = _compute_whitening(gram.scatter, count)
            scaled = whitening * np.sqrt(row_count)
            update = partial(self._update_unmixing, row_count, scaled, gram.mean)
        else:
            whitening = np.eye(context.width)
            update = partial(self._update_unmixing, row_count, whitening, np.zeros(context.width))
        start = fitted.w_init
        if start is None:
            start = check_random_state(fitted.random_state).normal(size=(count, count))
        iterate = self._run_parallel if fitted.algorithm == "parallel" else self._run_deflation
        unmixing, fitted.n_iter_ = yield from iterate(update, np.array(start, np.float64))
        if fitted.whiten == "unit-variance":  # whitened columns have unit norm
            unmixing = unmixing * np.sqrt(row_count)
        if fitted.whiten:
            fitted.mean_, fitted.whitening_ = gram.mean.astype(dtype), whitening.astype(dtype)
        fitted._unmixing = unmixing.astype(dtype)
        fitted.components_ = (unmixing @ whitening).astype(dtype)
        fitted.mixing_ = linalg.pinv(fitted.components_)
        return fitted

    def get_projection(self, fitted: Any) -> tuple[Array, Array | float] | None:
        matrix = fitted.components_.T
        if matrix.dtype != np.float64:
            return None
        return matrix, fitted.mean_ @ matrix if fitted.whiten else 0.0

    def _update_unmixing(
        self, row_count: int, whitening: Array, mean: Array, unmixing: Array
    ) -> FitGenerator[Array]:
        """Return the fixed-point update of `unmixing`, which is a vector or a matrix."""
        contrast = {"function": self.estimator.fun, "arguments": self.estimator.fun_args or {}}
        options = {**contrast, "mean": mean, "filters": unmixing @ whitening}
        products, derivatives = yield AggregateRequest(_sum_contrast, options)
        step = products.value @ whitening.T - derivatives.value[:, None] * unmixing
        return np.reshape(step / row_count, unmixing.shape)

    def _run_parallel(self, update: Any, start: Array) -> FitGenerator[tuple[Array, int]]:
        unmixing, max_iter = linalg.polar(start)[0], self.estimator.max_iter
        for step in range(1, max_iter + 1):
            unmixing, previous = linalg.polar((yield from update(unmixing)))[0], unmixing
            if _measure_rotation(unmixing, previous) < self.estimator.tol:
                return unmixing, step
        message = f"FastICA did not converge in max_iter={max_iter} steps. Raise max_iter or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=1)
        return unmixing, max_iter

    def _run_deflation(self, update: Any, start: Array) -> FitGenerator[tuple[Array, int]]:
        unmixing, max_step = np.zeros_like(start), 0
        for index, vector in enumerate(start / linalg.norm(start, axis=1, keepdims=True)):
            for step in range(1, self.estimator.max_iter + 1):
                previous, max_step = vector, max(max_step, step)
                vector = yield from update(previous)
                vector -= unmixing @ vector @ unmixing
                vector /= linalg.norm(vector)
                if _measure_rotation(vector, previous) < self.estimator.tol:
                    break
            unmixing[index] = vector
        return unmixing, max_step


def _compute_whitening(scatter: Array, count: int) -> Array:
    values, axes = (part[:count] for part in compute_principal_axes(scatter))
    if (rank := np.count_nonzero(values > values[0] * 1e-15)) < count:
        raise DataError(f"n_components={count} exceeds the rank of its input, {rank}. Lower it.")
    signs: Array = np.where(axes[:, 0] < 0, -1, 1)
    divisors: Array = (signs * values)[:, None]
    return np.asarray(axes / divisors)


def _measure_rotation(new: Array, old: Array) -> float:
    return float(np.max(np.abs(np.abs(np.sum(new * old, axis=-1)) - 1)))


def _sum_contrast(
    batch: Batch, function: Any, arguments: dict[str, Any], mean: Array, filters: Array
) -> tuple[Sum, Sum]:
    """Sum the contrast's first derivative times the centered rows, and its second derivative."""
    weights = np.pad(np.atleast_2d(filters), ((0, 0), (0, 1)))
    products, derivatives = np.zeros_like(weights), np.zeros(len(weights))
    for _, design in DesignMatrix.iter_chunks(batch.X, mean, len(weights)):
        # Sparse blocks are not centered, so the intercept compensates.
        weights[:, -1] = -weights[:, :-1] @ (offset := design.get_sparse_offset(mean))
        sources = design.compute_scores(weights)
        inputs = sources if filters.ndim == 2 else sources[0]
        if callable(function):
            values, derivative = function(inputs, **arguments)
        else:
            values, derivative = _CONTRASTS[function](inputs, arguments)
        totals = design.sum_rows(np.atleast_2d(values))
        products[:, :-1] += totals[:, :-1] - totals[:, -1:] * offset
        derivatives += sources.shape[1] * (derivative if filters.ndim == 2 else np.mean(derivative))
    return Sum(products[:, :-1]), Sum(derivatives)
