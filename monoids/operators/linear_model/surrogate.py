"""Minimization of a penalized likelihood in a few passes, with most of the work on a sample.

Each pass computes the loss and gradient over all rows, and an importance sample at that point. The
sample's loss, plus a linear term that corrects its gradient to the true one, is minimized in memory
to find the next point. Sampling thus only proposes points: the optimum and the convergence test are
exact.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.operators.linear_model import newton
from foldwise.monoids.operators.linear_model.likelihood import ImportanceScorer
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.design_matrix import FINITE_ROW_COUNT, compute_block_moments
from foldwise.monoids.summaries.priority_sample import PrioritySample

# Above this many coefficients times columns, a sample that estimates the Hessian is too large.
_MAX_HESSIAN_SIZE = 400_000
_SAMPLE_DECAY = 0.7
_DAMPING = 0.01
_START_TOLERANCE = 3e-4
_START_RIDGE = 0.01
_INNER_STEPS = 30
_INNER_TOLERANCE_RATIO = 0.02
_MAX_FAILURES = 12


def can_sample_hessian(output_count: int, width: int) -> bool:
    return output_count * width**2 <= _MAX_HESSIAN_SIZE


def minimize_with_surrogate(
    objectives: Sequence[newton.Objective], start: Array, row_count: int, tol: float, max_iter: int
) -> FitGenerator[list[newton.SolverResult]]:
    """Minimize each objective from the optimum of the previous one, whose sample it keeps.

    All entries of `start` except the intercepts must be zero.
    """
    options = {"row_count": row_count, "coefficient_count": start.size}
    request = AggregateRequest(objectives[0].likelihood.draw_initial_sample, options, ordered=True)
    _, reservoir = yield replace(FINITE_ROW_COUNT, ordered=True), request
    solver = _Solver(reservoir, row_count, start, tol, max_iter)
    del reservoir
    _, moments = compute_block_moments(solver.sample, weighted=True)
    centered = newton.CenteredObjective.from_moments(objectives[0], moments)
    # Extra regularization prevents overfitting the sample.
    ridge = centered.ridge + centered.mean_squares * _START_RIDGE / len(solver.sample)
    regularized, inner_tol = replace(centered, ridge=ridge), max(tol, _START_TOLERANCE)
    point = regularized.minimize_in_memory(solver.sample, start, inner_tol, _INNER_STEPS).point
    results = []
    for objective in objectives:
        result = yield from solver.minimize(replace(centered, **vars(objective)), point)
        results.append(centered.undo_centering(result))
        point = result.point
    return results


class _Solver:
    """The sample, and the latest loss over all rows, which outlast one objective."""

    def __init__(
        self, reservoir: PrioritySample, row_count: int, start: Array, tol: float, max_iter: int
    ) -> None:
        self._reservoir, self._row_count, self._start = reservoir, row_count, start
        self._size, self._tol, self._max_iter = reservoir.max_rows, tol, max_iter
        self.sample = reservoir.to_weighted_batch()
        #: The likelihood and point of the latest pass, then its loss and gradient.
        self._latest: tuple[Any, ...] = None, None

    def minimize(
        self, objective: newton.CenteredObjective, point: Array
    ) -> FitGenerator[newton.SolverResult]:
        best, damping, failures, steps, tol = None, _DAMPING, 0, 0, self._tol
        while True:
            iterate = yield from self._evaluate_point(objective, point)
            if best is None and not np.isfinite(iterate.value) and point is not self._start:
                point = self._start  # the initial sample missed an outlier
                continue
            if best is None or iterate.value <= best.value + newton.ROUNDING_ERROR * abs(
                best.value
            ):
                best, damping, failures = iterate.check_finite(), max(damping / 3, _DAMPING), 0
                steps += 1
            else:
                damping, failures = damping * 5, failures + 1
            surrogate = _build_surrogate(self.sample, objective, best, damping)
            minimize = partial(surrogate.minimize_in_memory, self.sample, best.point)
            converged = minimize(tol, 0).converged
            if converged or steps >= self._max_iter or failures == _MAX_FAILURES:
                return newton.SolverResult(best.point, steps, converged)
            inner_tol = max(tol / 4, _INNER_TOLERANCE_RATIO * objective.compute_violation(best))
            point = minimize(inner_tol, _INNER_STEPS, min_iter=1).point

    def _evaluate_point(
        self, objective: newton.CenteredObjective, point: Array
    ) -> FitGenerator[newton.Iterate]:
        """Evaluate `point` on all rows and update the sample, unless the latest pass did."""
        likelihood, center, scorer = objective.likelihood, objective.center, None
        if self._latest[0] is not likelihood or self._latest[1] is not point:
            if self._size < self._row_count:
                scorer = ImportanceScorer.from_sample(
                    self.sample, likelihood, center, point, self._size
                )
            options = {"center": center, "point": point, "scorer": scorer}
            request = AggregateRequest(likelihood.evaluate_loss, options, ordered=True)
            loss, gradient, new_sample = yield request
            if new_sample is not None:
                self._reservoir = self._reservoir.merge_newer(new_sample, _SAMPLE_DECAY)
                self.sample = self._reservoir.to_weighted_batch()
            self._latest = likelihood, point, loss.value, gradient.value
        return objective.make_iterate(point, *self._latest[2:])


def _build_surrogate(
    sample: Batch, objective: newton.CenteredObjective, iterate: newton.Iterate, damping: float
) -> newton.CenteredObjective:
    """Return a damped objective for `sample` that has the true gradient at `iterate`."""
    ridge = objective.ridge + objective.compute_damping(iterate) * damping
    surrogate = replace(objective, ridge=ridge)
    sample_gradient = newton.run_in_memory(surrogate.evaluate_point(iterate.point), sample).gradient
    return replace(surrogate, tilt=iterate.gradient - sample_gradient)
