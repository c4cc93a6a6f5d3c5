"""The operator for PCA."""

import warnings
from numbers import Integral
from typing import Any

import numpy as np
from scipy import linalg
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.dummy_data import infer_float_dtype, make_dummy_batch
from foldwise.monoids.common.gram_fallback import estimate_gram_memory, fit_in_memory_or_raise
from foldwise.monoids.common.projection import ProjectionOperator
from foldwise.monoids.compat.sklearn import infer_dimension
from foldwise.monoids.operator import FitContext, FitResult
from foldwise.monoids.operators.linear_model.conjugate_gradient import CenteredInput
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.gram import GRAM, MAX_WIDTH
from foldwise.monoids.summaries.moments import MOMENTS
from foldwise.monoids.summaries.spectrum import compute_principal_axes, normalize_signs

# The Krylov search adds one block of directions per pass, and keeps at most `_MAX_BLOCKS` blocks.
_OVERSAMPLING = 10
_MAX_BLOCKS = 6
_MAX_PASSES = 300


@register(PCA)
class PCAOperator(ProjectionOperator):
    """Every `svd_solver` gives the exact components, which `"randomized"` only approximates in
    memory. A few components of a very wide input are computed iteratively instead, in several
    passes, and their fidelity is converged.
    """

    def estimate_summary_memory(self, width: int, classes: int = 1) -> int:
        if self._is_iterative(width):
            return estimate_krylov_memory(width, self.estimator.n_components)
        return estimate_gram_memory(width) if width > MAX_WIDTH else 0

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        estimator, width, dtype = self.estimator, context.width, infer_float_dtype(context)
        estimator._validate_params()
        if context.is_sparse and estimator.svd_solver in ("full", "randomized"):
            self.fit_witness(context.example)  # raises scikit-learn's error
        dummy_batch = make_dummy_batch(context, np.eye(2, width, dtype=dtype))
        fitted = self.fit_witness(dummy_batch, n_components=1, svd_solver="full")
        is_iterative = self._is_iterative(width)
        if (size := self.estimate_summary_memory(width)) > context.memory_limit:
            return (yield from fit_in_memory_or_raise(estimator, context, size))
        if is_iterative:
            moments = yield MOMENTS
            row_count = round(moments.weight.max())
            mean, total = moments.mean, moments.squares.sum()
            count = self._check_n_components(context, row_count)
            values, axes = yield from find_leading_axes(mean, count, max(estimator.tol, 1e-11))
        else:
            gram = yield GRAM
            row_count, mean, total = round(gram.weight), gram.mean, np.trace(gram.scatter)
            count = self._check_n_components(context, row_count)
            values, axes = (part[:row_count] for part in compute_principal_axes(gram.scatter))
        variances, ratios = values**2 / (row_count - 1), values**2 / total
        if count == "mle":
            count = int(infer_dimension(variances, row_count))
        elif 0 < count < 1:
            count = int(np.searchsorted(np.cumsum(ratios), count, side="right")) + 1
        total_variance = total / (row_count - 1)
        noise = total_variance - variances.sum() if is_iterative else variances[count:].sum()
        residual_count = min(row_count, width) - count
        fitted.n_samples_, fitted.n_components_, fitted.mean_ = row_count, count, mean.astype(dtype)
        fitted.components_ = axes[:count].astype(dtype)
        fitted.singular_values_ = values[:count].astype(dtype)
        fitted.explained_variance_ = variances[:count].astype(dtype)
        fitted.explained_variance_ratio_ = ratios[:count].astype(dtype)
        fitted.noise_variance_ = dtype.type(noise / residual_count) if residual_count > 0 else 0.0
        return FitResult(fitted, "converged" if is_iterative else "exact")

    def _is_iterative(self, width: int) -> bool:
        count = self.estimator.n_components
        return isinstance(count, Integral) and prefers_krylov(width, int(count))

    def _check_n_components(self, context: FitContext, row_count: int) -> Any:
        """Return `n_components`, or raise `ValueError` if the solver rejects it for `row_count`."""
        count, solver = self.estimator.n_components, self.estimator.svd_solver
        solver = "arpack" if solver == "auto" and context.is_sparse else solver
        low = int(solver in ("arpack", "randomized"))
        high = min(row_count, context.width) - (solver == "arpack")
        count = high if count is None else count
        if count == "mle" and (low or row_count < context.width):
            raise ValueError(
                'n_components="mle" needs svd_solver="full" or "covariance_eigh", and at least as '
                "many rows as columns."
            )
        if count != "mle" and not low <= count <= high:
            raise ValueError(
                f"n_components={count} must be between {low} and {high} for {row_count:,} rows of "
                f"{context.width:,} columns with svd_solver={solver!r}."
            )
        return count

    def get_projection(self, fitted: Any) -> tuple[Array, Array | float] | None:
        matrix = fitted.components_.T
        if matrix.dtype != np.float64:  # scikit-learn's rounding depends on the input dtype
            return None
        if fitted.whiten:
            matrix = matrix / np.maximum(np.sqrt(fitted.explained_variance_), np.finfo(float).eps)
        return matrix, fitted.mean_ @ matrix


def prefers_krylov(width: int, count: int) -> bool:
    """Return whether the search for `count` axes of `width` columns is smaller than a Gram matrix."""
    return width > max(MAX_WIDTH, 2 * _MAX_BLOCKS * (count + _OVERSAMPLING))


def estimate_krylov_memory(width: int, count: int) -> int:
    """Return the bytes that `find_leading_axes` takes for `count` axes of `width` columns."""
    return 4 * 8 * _MAX_BLOCKS * (count + _OVERSAMPLING) * width


def find_leading_axes(mean: Array, count: int, tol: float) -> FitGenerator[tuple[Array, Array]]:
    """Return the top `count` singular values and axes, by a restarted block Krylov method."""
    block, centered = count + _OVERSAMPLING, CenteredInput(mean)
    basis = images = np.empty((len(mean), 0))
    directions = np.random.default_rng(0).normal(size=(len(mean), block))
    for _ in range(_MAX_PASSES):
        for _ in range(2):  # a nearly zero residual must be orthogonalized twice
            directions = linalg.qr(directions - basis @ (basis.T @ directions), mode="economic")[0]
        image = (yield AggregateRequest(centered.multiply_scatter, {"direction": directions})).value
        basis, images = np.hstack([basis, directions]), np.hstack([images, image])
        values, rotation = linalg.eigh(basis.T @ images)
        rank = len(values) if len(values) < _MAX_BLOCKS * block else _MAX_BLOCKS * block // 2
        values, rotation = values[::-1][:rank], rotation[:, ::-1][:, :rank]
        basis, images = basis @ rotation, images @ rotation
        directions = images[:, :block] - basis[:, :block] * values[:block]
        tolerance = np.maximum(tol * values[:count], 1e-13 * values[0])
        if (linalg.norm(directions[:, :count], axis=0) <= tolerance).all():
            break
    else:
        message = f"The components did not converge in {_MAX_PASSES} passes; raise tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=1)
    eigenvalues = np.maximum(values[:count], 0)
    return np.sqrt(eigenvalues), normalize_signs(basis[:, :count].T)
