"""Least squares for input that is too wide for a Gram matrix, with one matrix product per pass."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.targets import require_weight
from foldwise.monoids.operators.linear_model.least_squares import LeastSquaresProblem, Solution
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.summaries.moments import require_finite


@dataclass(frozen=True)
class CenteredInput:
    """The input minus `mean`. Each method returns a batch's share of a product with its transpose."""

    mean: Array
    problem: LeastSquaresProblem = field(default_factory=LeastSquaresProblem)

    def multiply_targets(self, batch: Batch, classes: Array | None, shift: Array) -> Sum:
        return self._multiply(batch, self.problem.get_targets(batch, classes) - shift)

    def multiply_scatter(self, batch: Batch, direction: Array) -> Sum:
        """Return the scatter matrix around `mean`, times `direction`."""
        return self._multiply(batch, features.multiply(batch.X, direction) - self.mean @ direction)

    def multiply_residuals(self, batch: Batch, coefficients: Array, intercepts: Array) -> Sum:
        predicted = features.multiply(batch.X, coefficients) + intercepts
        return self._multiply(batch, self.problem.get_targets(batch, None) - predicted)

    def _multiply(self, batch: Batch, values: Array) -> Sum:
        """Return the weighted product of the transposed, centered input with `values`."""
        if (weights := self.problem.get_weights(batch)) is not None:
            values = values * weights[:, None]
        products = features.multiply_transposed(batch.X, values)
        require_finite(products[:, 0], batch.X)
        return Sum(products - np.outer(self.mean, values.sum(axis=0)))


def solve_conjugate_gradient(
    estimator: Any, problem: LeastSquaresProblem, classes: Array | None, max_iter: int
) -> FitGenerator[Solution]:
    """Solve for all targets in one pass per step, with a Jacobi preconditioner.

    Without a penalty, the solution may not be unique. The preconditioner is then disabled, so that
    the iteration converges to the solution of minimum norm.
    """
    alpha = np.asarray(getattr(estimator, "alpha", 0), np.float64)
    inputs, targets = yield AggregateRequest(problem.compute_moments, {"classes": classes})
    require_weight(targets.weight)
    input_mean, target_mean = (part.mean * estimator.fit_intercept for part in (inputs, targets))
    diagonal = (inputs.squares + inputs.weight * (inputs.mean - input_mean) ** 2)[:, None] + alpha
    diagonal = np.where(alpha > 0, diagonal, 1.0)
    centered = CenteredInput(input_mean, problem)
    options = {"classes": classes, "shift": target_mean}
    residual = (yield AggregateRequest(centered.multiply_targets, options)).value
    coefficients, direction = np.zeros_like(residual), residual / diagonal
    size = start = (residual * direction).sum(axis=0)
    for _ in range(max_iter):
        if (size <= estimator.tol**2 * start).all():
            break
        product = yield AggregateRequest(centered.multiply_scatter, {"direction": direction})
        image = product.value + alpha * direction
        step = _divide_or_zero(size, (direction * image).sum(axis=0))
        coefficients, residual = coefficients + step * direction, residual - step * image
        size, previous = (residual**2 / diagonal).sum(axis=0), size
        direction = residual / diagonal + _divide_or_zero(size, previous) * direction
    else:
        message = f"No convergence in max_iter={max_iter} passes. Scale the input, or raise tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=1)
    return Solution(coefficients, target_mean - input_mean @ coefficients)


def _divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Divide, returning 0 for a target that has already converged exactly."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
