"""The operator for TruncatedSVD."""

import copy
from typing import Any

import numpy as np
from scipy import linalg
from sklearn.base import clone
from sklearn.decomposition import TruncatedSVD
from sklearn.utils import check_random_state

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.dummy_data import infer_float_dtype, make_dummy_batch
from foldwise.monoids.common.gram_fallback import estimate_gram_memory, fit_in_memory_or_raise
from foldwise.monoids.common.projection import ProjectionOperator
from foldwise.monoids.fallback import InMemoryOperator
from foldwise.monoids.operator import Fidelity, FitContext, FitResult
from foldwise.monoids.operators.decomposition.pca import (
    estimate_krylov_memory,
    find_leading_axes,
    prefers_krylov,
)
from foldwise.monoids.operators.linear_model.conjugate_gradient import CenteredInput
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import ROW_COUNT
from foldwise.monoids.summaries.gram import GRAM, MAX_WIDTH
from foldwise.monoids.summaries.moments import MOMENTS, Moments
from foldwise.monoids.summaries.spectrum import compute_square_root, normalize_signs

# The directions, their products in each worker, and the copies that merging them makes.
_DIRECTION_COPIES = 8
_EIGENVALUE_RTOL = 1e-14


@register(TruncatedSVD)
class TruncatedSVDOperator(ProjectionOperator):
    """It gives scikit-learn's components for a `random_state`. Very wide input takes a pass per power
    iteration. With fewer rows than columns, it is fitted in memory, or else is equivalent.
    """

    uses_random_state = True
    prefetch_requests = (ROW_COUNT,)

    def estimate_summary_memory(self, width: int, classes: int = 1) -> int:
        estimator = self.estimator
        if not self._is_iterative(width):
            return estimate_gram_memory(width)
        if estimator.algorithm == "arpack":
            return estimate_krylov_memory(width, estimator.n_components)
        return _DIRECTION_COPIES * 8 * width * int(estimator.n_components + estimator.n_oversamples)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        estimator, width, dtype = self.estimator, context.width, infer_float_dtype(context)
        row_count, fallback = (yield ROW_COUNT).value, InMemoryOperator(estimator)
        is_transposed = row_count < width and estimator.algorithm == "randomized"
        is_invalid = estimator.n_components >= min(row_count, width) + (
            estimator.algorithm != "arpack"
        )
        if (is_transposed or is_invalid) and fallback.can_collect(context, row_count):
            return (yield from fallback.fit_collected(context, row_count))
        if is_invalid:
            raise ValueError(
                f"n_components={estimator.n_components} is too many for {row_count:,} rows of "
                f"{width:,} columns with algorithm={estimator.algorithm!r}."
            )
        if (size := self.estimate_summary_memory(width)) > context.memory_limit:
            return (yield from fit_in_memory_or_raise(estimator, context, size))
        dummy_batch = make_dummy_batch(context, np.eye(2, width, dtype=dtype))
        fitted = self.fit_witness(dummy_batch, n_components=1)
        decompose = self._decompose_by_passes if self._is_iterative(width) else self._decompose_gram
        values, axes, variances, total = yield from decompose(width)
        fitted.singular_values_, fitted.components_ = values.astype(dtype), axes.astype(dtype)
        fitted.explained_variance_ = variances.astype(dtype)
        fitted.explained_variance_ratio_ = (variances / total).astype(dtype)
        fidelity: Fidelity = "converged" if estimator.algorithm == "arpack" else "exact"
        return FitResult(fitted, "equivalent" if is_transposed else fidelity)

    def _is_iterative(self, width: int) -> bool:
        is_arpack = self.estimator.algorithm == "arpack"
        return (
            prefers_krylov(width, self.estimator.n_components) if is_arpack else width > MAX_WIDTH
        )

    def _decompose_gram(self, width: int) -> FitGenerator[tuple[Array, Array, Array, float]]:
        """Return the singular values, the axes, the variances along them and the total variance."""
        gram = yield GRAM
        root = np.vstack([compute_square_root(gram.scatter), np.sqrt(gram.weight) * gram.mean])
        model = clone(self.estimator).fit(np.pad(root, ((0, width + 1 - len(root)), (0, 0))))
        axes, covariance = model.components_, gram.scatter / gram.weight
        return (
            model.singular_values_,
            axes,
            np.vecdot(axes @ covariance, axes),
            np.trace(covariance),
        )

    def _decompose_by_passes(self, width: int) -> FitGenerator[tuple[Array, Array, Array, float]]:
        estimator, origin = self.estimator, np.zeros(width)
        if estimator.algorithm == "arpack":
            tol = max(estimator.tol, 1e-11)
            values, axes = yield from find_leading_axes(origin, estimator.n_components, tol)
        else:
            values, axes = yield from _run_power_iterations(estimator, CenteredInput(origin))
        inputs, outputs = yield MOMENTS, AggregateRequest(_compute_output_moments, {"axes": axes})
        return values, axes, outputs.variance, inputs.variance.sum()

    def get_projection(self, fitted: Any) -> tuple[Array, Array | float] | None:
        return (fitted.components_.T, 0.0) if fitted.components_.dtype == np.float64 else None


def _run_power_iterations(
    estimator: Any, matrix: CenteredInput
) -> FitGenerator[tuple[Array, Array]]:
    """Return the singular values and axes of the input, projected on the range that is found."""
    count, generator = (
        estimator.n_components,
        check_random_state(copy.deepcopy(estimator.random_state)),
    )
    image = generator.normal(size=(len(matrix.mean), count + estimator.n_oversamples))
    for _ in range(estimator.n_iter + 1):
        directions = linalg.qr(image, mode="economic")[0]
        image = (yield AggregateRequest(matrix.multiply_scatter, {"direction": directions})).value
    squares, rotation = linalg.eigh(directions.T @ image)
    scales = np.where(squares > _EIGENVALUE_RTOL * squares[-1], squares, np.inf) ** -0.5
    _, values, axes = linalg.svd((image @ (rotation * scales)).T, full_matrices=False)
    return values[:count], normalize_signs(axes[:count])


def _compute_output_moments(batch: Batch, axes: Array) -> Moments:
    return Moments.from_features(features.multiply(batch.X, axes.T))
