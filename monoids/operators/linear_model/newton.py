"""Descent with a line search: Newton's method in memory, and L-BFGS out of core."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import BudgetError, DataError
from foldwise.backends.runtime.sizes import format_size
from foldwise.monoids.operator import FitContext
from foldwise.monoids.operators.linear_model import hessian
from foldwise.monoids.operators.linear_model.likelihood import Likelihood
from foldwise.monoids.requests import AggregateRequest, FitGenerator, run_generator
from foldwise.monoids.summaries.design_matrix import BLOCK_MOMENTS, FINITE_ROW_COUNT, DesignMatrix
from foldwise.monoids.summaries.moments import Moments

ROUNDING_ERROR = 64 * float(np.finfo(np.float64).eps)
_HISTORY_SIZE = 10
# The history, its products with the Hessian, and the temporary vectors of a step.
_VECTOR_COUNT = 3 * _HISTORY_SIZE + 16
# The gradient of a column with a larger root mean square is measured relative to it.
_MAX_UNSCALED_RMS = 10.0
_DAMPING = 0.01
_DAMPING_DECAY = 1.5
_MAX_BACKTRACKS = 20
# The curvature that keeps the intercept at zero without `fit_intercept`.
_FIXED_CURVATURE = 1e30

type History = Sequence[tuple[Array, Array]]
type HessianFactory = Callable[[Iterate, History, float], hessian.Hessian]


@dataclass(frozen=True)
class Iterate:
    """`point` has one row per output, with the intercept last. `gradient` excludes the L1 term."""

    point: Array
    value: float
    gradient: Array

    def check_finite(self) -> Self:
        if not np.isfinite(self.value):
            raise DataError("its loss is not finite at the start; check the range of the target.")
        return self


@dataclass(frozen=True)
class SolverResult:
    point: Array
    step_count: int
    converged: bool


@dataclass(frozen=True)
class Objective:
    """The loss divided by `weight`, plus L2 (`ridge / 2`), L1 (`lasso`) and linear (`tilt`) terms.

    The penalties have one entry per column and one for the intercept. `free_mask` is 0 for an entry
    that is fixed.
    """

    likelihood: Likelihood
    weight: float
    ridge: Array
    lasso: Array
    free_mask: Array
    tilt: Array | float = 0.0

    def make_iterate(self, point: Array, loss: float, gradient: Array) -> Iterate:
        if not (np.isfinite(loss) and np.isfinite(gradient).all()):
            return Iterate(point, np.inf, gradient)
        penalty = (self.ridge / 2 * point + self.tilt) * point + self.lasso * np.abs(point)
        total_gradient = gradient / self.weight + self.ridge * point + self.tilt
        return Iterate(point, loss / self.weight + penalty.sum(), total_gradient * self.free_mask)


@dataclass(frozen=True)
class Penalty:
    """An elastic-net penalty on the total loss. `intercept_scale` is 0 for a free intercept."""

    strength: float
    l1_ratio: float
    fit_intercept: bool
    intercept_scale: float = 0.0

    def make_objective(self, likelihood: Likelihood, weight: float, width: int) -> Objective:
        """Return the objective for `width` columns and rows with the total `weight`."""
        strength, ones = self.strength / (weight or np.inf), np.ones(width)
        scale = self.intercept_scale * self.fit_intercept
        ridge = strength * (1 - self.l1_ratio) * np.append(ones, scale**2)
        lasso = strength * self.l1_ratio * np.append(ones, scale)
        return Objective(likelihood, weight, ridge, lasso, np.append(ones, self.fit_intercept))


@dataclass(frozen=True, kw_only=True)
class CenteredObjective(Objective):
    """An objective whose columns are shifted by `center`.

    `mean_squares` has each column's mean square around its center, and then 1 for the intercept.
    """

    center: Array
    mean_squares: Array

    @classmethod
    def from_moments(cls, objective: Objective, moments: Moments) -> Self:
        # Centering shifts the intercept, which must therefore be free and unpenalized.
        can_center = objective.free_mask[-1] and not objective.ridge[-1] + objective.lasso[-1]
        center = moments.mean * can_center
        squares = np.nan_to_num(moments.variance) + (moments.mean - center) ** 2
        mean_squares = np.append(np.where(squares > 0, squares, 1), 1)
        return cls(**vars(objective), center=center, mean_squares=mean_squares)

    def undo_centering(self, result: SolverResult) -> SolverResult:
        coefficients, intercepts = result.point[:, :-1], result.point[:, -1]
        point = np.column_stack([coefficients, intercepts - coefficients @ self.center])
        return replace(result, point=point)

    def compute_violation(self, current: Iterate) -> float:
        """Return scikit-learn's convergence measure: the largest entry of the uncentered gradient."""
        center = np.append(self.center, 0)
        subgradient = hessian.compute_min_subgradient(current.gradient, current.point, self.lasso)
        uncentered = subgradient + center * current.gradient[:, -1:]
        scales = np.maximum(np.sqrt(self.mean_squares + center**2) / _MAX_UNSCALED_RMS, 1)
        return float(np.abs(uncentered / scales).max())

    def compute_damping(self, current: Iterate) -> Array:
        """Return extra curvature that vanishes with the gradient, so it does not slow convergence."""
        subgradient = hessian.compute_min_subgradient(current.gradient, current.point, self.lasso)
        size: float = np.abs(subgradient / np.sqrt(self.mean_squares)).max()
        return max(size, ROUNDING_ERROR) * self.mean_squares

    def evaluate_point(self, point: Array) -> FitGenerator[Iterate]:
        options = {"center": self.center, "point": point}
        loss, gradient, _ = yield AggregateRequest(self.likelihood.evaluate_loss, options)
        return self.make_iterate(point, loss.value, gradient.value)

    def minimize_in_memory(
        self, batch: Batch, start: Array, tol: float, max_iter: int, min_iter: int = 0
    ) -> SolverResult:
        """Run Newton's method on `batch` for `min_iter` to `max_iter` steps."""
        likelihood, design = self.likelihood, DesignMatrix.from_features(batch.X, self.center)
        targets = likelihood.get_targets(batch)
        weights = likelihood.get_weights(batch) / self.weight

        def make_hessian(current: Iterate, history: History, inflation: float) -> hessian.Hessian:
            ridge = self.ridge + _DAMPING * inflation * self.compute_damping(current)
            ridge[self.free_mask == 0] = _FIXED_CURVATURE
            point = current.point
            return hessian.SampledHessian(design, likelihood, targets, weights, point, ridge)

        return run_in_memory(self.run_descent(make_hessian, start, tol, max_iter, min_iter), batch)

    def run_descent(
        self, make_hessian: HessianFactory, start: Array, tol: float, max_iter: int, min_iter: int
    ) -> FitGenerator[SolverResult]:
        lasso, free_mask = self.lasso, self.free_mask
        steps, inflation = 0, 1.0
        history: History = []
        current = (yield from self.evaluate_point(start)).check_finite()
        while True:
            point, value, gradient = current.point, current.value, current.gradient
            is_flat = self.compute_violation(current) <= tol
            if steps == max_iter and not is_flat:
                return SolverResult(point, steps, False)
            matrix = make_hessian(current, history, inflation)
            if lasso.any():
                step = hessian.compute_proximal_step(matrix, gradient, free_mask, point, lasso)
            else:
                step = hessian.compute_newton_step(matrix, gradient, free_mask)
            l1_change = lasso * (abs(point + step) - abs(point))
            gain = -float(np.sum(gradient * step + l1_change))
            # Small columns have small gradients anywhere, so the predicted gain must be small too.
            converged = is_flat and gain <= 2 * tol
            if (converged and steps >= min_iter) or steps == max_iter or gain <= 0:
                return SolverResult(point, steps, converged)
            length = 1.0
            for _ in range(_MAX_BACKTRACKS):
                trial = yield from self.evaluate_point(point + length * step)
                threshold = value - 1e-4 * length * gain + ROUNDING_ERROR * abs(value)
                if trial.value <= threshold:
                    break
                # Backtrack to the minimum of the interpolating parabola.
                excess = trial.value - value + gain * length
                length *= np.clip(gain * length / excess / 2, 0.1, 0.5)
            else:
                return SolverResult(point, steps, converged)
            if np.vdot(step, trial.gradient - gradient) > 0:
                pair = length * step, trial.gradient - gradient
                history = [*history[1 - _HISTORY_SIZE :], pair]
            # Far from the decision boundary, the local Hessian underestimates the curvature.
            inflation = inflation / length if length < 1 else max(inflation / _DAMPING_DECAY, 1.0)
            current, steps = trial, steps + 1


def check_solver_memory(context: FitContext, output_count: int) -> None:
    """Raise `BudgetError` if the L-BFGS vectors of all folds exceed `context.memory_limit`."""
    coefficient_count = output_count * (context.width + 1)
    if (size := _VECTOR_COUNT * 8 * coefficient_count * context.model_count) > context.memory_limit:
        folds = f" in {context.model_count} folds" if context.model_count > 1 else ""
        raise BudgetError(
            f"its {coefficient_count:,} coefficients take {format_size(size)} to fit{folds}, and "
            f"{format_size(context.memory_limit)} is left. Raise memory=, or give it fewer columns."
        )


def minimize_with_lbfgs(
    objectives: Sequence[Objective], start: Array, tol: float, max_iter: int
) -> FitGenerator[list[SolverResult]]:
    """Minimize each objective from the optimum of the previous one, in about one pass per step.

    Only the intercepts of `start` may be nonzero.
    """
    _, (_, moments) = yield FINITE_ROW_COUNT, BLOCK_MOMENTS
    centered, results = CenteredObjective.from_moments(objectives[0], moments), []

    def make_hessian(current: Iterate, history: History, inflation: float) -> hessian.Hessian:
        mean_squares = centered.mean_squares * np.ones_like(start)
        return hessian.LBFGSHessian(history, mean_squares, centered.ridge)

    for objective in objectives:
        centered = replace(centered, **vars(objective))
        result = yield from centered.run_descent(make_hessian, start, tol, max_iter, min_iter=0)
        results.append(centered.undo_centering(result))
        start = result.point
    return results


def run_in_memory[T](generator: FitGenerator[T], batch: Batch) -> T:
    """Run `generator` with `batch` as the input of every request."""
    return run_generator(generator, lambda request: request.lift(batch, **request.options))
