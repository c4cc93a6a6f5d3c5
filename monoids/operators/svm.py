"""Operators for LinearSVC and LinearSVR, which minimize liblinear's objective."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special
from sklearn.svm import LinearSVC, LinearSVR

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common import targets
from foldwise.monoids.fallback import get_class_counts
from foldwise.monoids.operator import FitContext
from foldwise.monoids.operators.linear_model import newton
from foldwise.monoids.operators.linear_model.glm import TARGET_SUMMARY, GLMOperator
from foldwise.monoids.operators.linear_model.least_squares import Solution
from foldwise.monoids.operators.linear_model.likelihood import Likelihood
from foldwise.monoids.operators.linear_model.newton import Penalty, SolverResult
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitGenerator, gather_generators
from foldwise.monoids.summaries.counts import LABEL_COUNTS, ROW_COUNT, WEIGHTED_LABEL_COUNTS

# The widths over which the kink of a loss is rounded, in successive fits.
_SMOOTHING_WIDTHS = (1e-1, 1e-2, 1e-3)


@dataclass(frozen=True)
class _MarginLoss:
    """The excess over a margin: squared if `smoothing` is 0, and else with a rounded kink.

    The target is 0 or 1 if `epsilon` is None.
    """

    smoothing: float
    epsilon: float | None = None

    def loss(self, y: Array, scores: Array) -> Array:
        excesses = (excess for _, excess in self._iter_excesses(y, scores))
        if not self.smoothing:
            return np.asarray(sum(np.maximum(excess, 0) ** 2 for excess in excesses))
        return np.asarray(
            self.smoothing * sum(special.softplus(x / self.smoothing) for x in excesses)
        )

    def gradient_hessian(self, y: Array, scores: Array) -> tuple[Array, Array]:
        gradient, curvature = np.zeros((2, len(scores)))
        for sign, excess in self._iter_excesses(y, scores):
            if self.smoothing:
                slope = special.expit(excess / self.smoothing)
                curvature += slope * (1 - slope) / self.smoothing
            else:
                slope = 2 * np.maximum(excess, 0)
                curvature += 2 * (excess > 0)
            gradient += sign * slope
        return gradient, curvature

    def _iter_excesses(self, y: Array, scores: Array) -> Iterator[tuple[Any, Array]]:
        """Yield each term's excess, after its derivative with respect to `scores`."""
        if self.epsilon is None:
            yield (sign := 1 - 2 * y), 1 + sign * scores
        else:
            yield from ((sign, sign * (scores - y) - self.epsilon) for sign in (1, -1))


@dataclass(frozen=True)
class _MarginLikelihood(Likelihood):
    """The class at index `positive` against all others, or else the target divided by `scale`."""

    positive: int = 1
    scale: float = 1.0

    def get_targets(self, batch: Batch) -> Array:
        values = super().get_targets(batch)
        return (
            values / self.scale
            if self.classes is None
            else (values == self.positive).astype(np.intp)
        )


class SupportVectorOperator(GLMOperator):
    """Base class. A loss with a kink is approached through smooth ones."""

    def solve_margin(
        self,
        likelihood: _MarginLikelihood,
        weight: float,
        start: float,
        context: FitContext,
        row_count: int,
    ) -> FitGenerator[SolverResult]:
        """Minimize for a total row `weight`, from the intercept `start`."""
        estimator, is_squared = self.estimator, self.estimator.loss.startswith("squared")
        strength = (1.0 if is_squared else likelihood.scale) / estimator.C
        l1_ratio = getattr(estimator, "penalty", "l2") == "l1"
        penalty = Penalty(
            strength, l1_ratio, estimator.fit_intercept, 1 / estimator.intercept_scaling
        )
        losses = (
            replace(likelihood.loss, smoothing=x)
            for x in ([0] if is_squared else _SMOOTHING_WIDTHS)
        )
        objectives = [
            penalty.make_objective(replace(likelihood, loss=loss), weight, context.width)
            for loss in losses
        ]
        results = yield from self.solve(objectives, np.array([start]), context, row_count)
        return results[-1]


@register(LinearSVC)
class LinearSVCOperator(SupportVectorOperator):
    """It uses the solver of LogisticRegression, and the classes share passes. The kink of the hinge
    loss is rounded over a width of 0.001. `multi_class="crammer_singer"` is fitted in memory.
    """

    prefetch_requests = (ROW_COUNT, LABEL_COUNTS, WEIGHTED_LABEL_COUNTS)

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return bool(estimator.multi_class == "ovr")

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        targets.require_one_target(context.example)
        count, labels, weighted = yield self.prefetch_requests
        classes, _ = get_class_counts(labels)
        positives = range(len(classes) == 2, len(classes))
        if self.can_collect(context, count.value, len(positives)):
            return (yield from self.fit_collected(context, count.value))
        newton.check_solver_memory(context, len(positives))
        fitted = self.fit_witness(
            context.repeat_example(len(classes)), classes, max_iter=1, verbose=0
        )
        totals = weighted.to_sorted()[1].astype(np.float64)
        by_class = targets.compute_class_weights(fitted.class_weight, classes, totals) or {}
        # With several classes, liblinear weights only the one that it separates from the rest.
        entries = list(by_class.items())
        weights = (
            [by_class] if len(positives) == 1 else [dict(entries[i : i + 1]) for i in positives]
        )
        likelihoods = (
            _MarginLikelihood(_MarginLoss(0), classes, class_weight, positive=positive)
            for positive, class_weight in zip(positives, weights, strict=True)
        )
        results = yield from gather_generators(
            [
                self.solve_margin(item, totals.sum(), 0.0, context, count.value)
                for item in likelihoods
            ]
        )
        point = np.vstack([result.point for result in results])
        Solution(point[:, :-1].T, point[:, -1]).write_to(fitted)
        fitted.n_iter_ = max(result.step_count for result in results)
        return fitted


@register(LinearSVR)
class LinearSVROperator(SupportVectorOperator):
    """It uses the solver of LogisticRegression. The kinks of the default loss are rounded over a
    width of 0.001 standard deviations of the target.
    """

    prefetch_requests = (ROW_COUNT, TARGET_SUMMARY)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        targets.require_one_target(context.example)
        count, (moments, _) = yield self.prefetch_requests
        if self.can_collect(context, count.value):
            return (yield from self.fit_collected(context, count.value))
        newton.check_solver_memory(context, 1)
        fitted = self.fit_witness(context.example, max_iter=1, verbose=0)
        targets.require_weight(moments.weight)
        scale = float(np.sqrt(moments.variance[0]) or abs(moments.mean[0]) or 1)
        likelihood = _MarginLikelihood(_MarginLoss(0, fitted.epsilon / scale), scale=scale)
        weight, start = moments.weight[0], moments.mean[0] / scale
        result = yield from self.solve_margin(likelihood, weight, start, context, count.value)
        Solution(scale * result.point[:, :-1].T, scale * result.point[:, -1]).write_to(fitted)
        fitted.n_iter_ = result.step_count
        return fitted
