"""Operators for LogisticRegression and for Poisson, Gamma and Tweedie regression."""

import copy
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common import targets
from foldwise.monoids.compat.sklearn import HalfBinomialLoss, LogLink
from foldwise.monoids.fallback import IterativeOperator, get_class_counts
from foldwise.monoids.operator import FitContext, Kernel
from foldwise.monoids.operators.linear_model import newton, surrogate
from foldwise.monoids.operators.linear_model.least_squares import Solution
from foldwise.monoids.operators.linear_model.likelihood import Likelihood
from foldwise.monoids.operators.linear_model.linear import LinearModelOperator
from foldwise.monoids.operators.linear_model.newton import Objective, Penalty, SolverResult
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import LABEL_COUNTS, ROW_COUNT, WEIGHTED_LABEL_COUNTS
from foldwise.monoids.summaries.min_max import MinMax
from foldwise.monoids.summaries.moments import Moments, require_finite

# Above this many rows, a few passes reach the optimum faster than scikit-learn's `fit`.
_MAX_IN_MEMORY_ROWS = 200_000
# The default value of a parameter that scikit-learn has deprecated.
_UNSET = "deprecated"


class GLMOperator(LinearModelOperator, IterativeOperator):
    """Base class for linear models that maximize a penalized likelihood."""

    is_rowwise = can_refuse_rows = True

    def can_collect(self, context: FitContext, row_count: int, output_count: int = 0) -> bool:
        """Return whether to fit in memory. `output_count` defaults to that of the example rows."""
        output_count = output_count or self._count_example_outputs(context)
        is_wide = not surrogate.can_sample_hessian(output_count, context.width)
        is_faster = row_count <= _MAX_IN_MEMORY_ROWS or is_wide
        return is_faster and super().can_collect(context, row_count)

    def check_memory(self, context: FitContext, row_count: int) -> None:
        if not self.can_collect(context, row_count):
            newton.check_solver_memory(context, self._count_example_outputs(context))

    def _count_example_outputs(self, context: FitContext) -> int:
        classes = context.example.labels.compact().values if is_classifier(self.estimator) else ()
        return _count_outputs(len(classes))

    def _fit_dummy_target(self, context: FitContext, y: Array, row_count: int) -> Any:
        """Fit dummy rows, and set the `solver_` that scikit-learn selects for `row_count` rows."""
        fitted = self.fit_witness(context.repeat_example(len(y)), y, max_iter=1, verbose=0)
        if fitted.solver == "auto" and fitted.solver_ != "lbfgs":
            fitted.solver_ = "newton-cd-gram" if row_count >= context.width else "newton-cd"
        return fitted

    def solve(
        self,
        objectives: Sequence[Objective],
        intercepts: Array,
        context: FitContext,
        row_count: int,
    ) -> FitGenerator[list[SolverResult]]:
        """Minimize `objectives` in turn, each from the optimum of the previous one."""
        estimator = self.estimator
        targets.require_weight(objectives[0].weight)
        start = np.zeros((len(intercepts), context.width + 1))
        start[:, -1] = intercepts if estimator.fit_intercept else 0
        tol, max_iter = estimator.tol, estimator.max_iter
        if surrogate.can_sample_hessian(len(start), context.width):
            solver = surrogate.minimize_with_surrogate(objectives, start, row_count, tol, max_iter)
        else:
            solver = newton.minimize_with_lbfgs(objectives, start, tol, max_iter)
        results = yield from solver
        if not results[-1].converged:
            name = type(estimator).__name__
            message = f"{name} did not converge in {results[-1].step_count} iterations."
            warnings.warn(f"{message} Raise max_iter or tol.", ConvergenceWarning, stacklevel=1)
        return results


@register(linear_model.LogisticRegression)
class LogisticRegressionOperator(GLMOperator):
    """It finds the optimum of the problem that `solver` defines, usually in about four passes, or
    in one pass per iteration on very wide input. Like lbfgs, it stops once no gradient entry
    exceeds `tol`. `max_iter` and `n_iter_` refer to foldwise's iterations. If the rows fit in
    memory, scikit-learn's `fit` is used for up to 200,000 rows and for very wide input.
    """

    prefetch_requests = (ROW_COUNT, LABEL_COUNTS, WEIGHTED_LABEL_COUNTS)
    has_logistic_link = True

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        targets.require_one_target(context.example)
        count, labels, _ = yield self.prefetch_requests
        if self.can_collect(context, count.value, _count_outputs(len(get_class_counts(labels)[0]))):
            return (yield from self.fit_collected(context, count.value))
        alpha = self.estimator.alpha if self.estimator.C == _UNSET else 1 / self.estimator.C
        [fitted] = yield from self.learn_path(context, [alpha])
        return fitted

    def learn_path(self, context: FitContext, alphas: Sequence[float]) -> FitGenerator[list[Any]]:
        """Return a model that is trained by passes for each of `alphas`."""
        estimator = self.estimator
        count, labels, weighted = yield self.prefetch_requests
        classes, _ = get_class_counts(labels)
        output_count = _count_outputs(len(classes))
        newton.check_solver_memory(context, output_count)
        template = self._fit_dummy_target(context, classes, count.value)
        totals = weighted.to_sorted()[1].astype(np.float64)
        class_weight = targets.compute_class_weights(estimator.class_weight, classes, totals)
        if class_weight:
            totals *= list(class_weight.values())
        loss = HalfBinomialLoss() if output_count == 1 else None
        likelihood = Likelihood(loss, classes, class_weight)
        penalties = map(self._get_penalty, alphas)
        objectives = [
            item.make_objective(likelihood, totals.sum(), context.width) for item in penalties
        ]
        log_totals = np.log(np.maximum(totals, 1e-12 * totals.sum()))
        intercepts = np.diff(log_totals) if output_count == 1 else log_totals - log_totals.mean()
        results = yield from self.solve(objectives, intercepts, context, count.value)
        return list(map(partial(_build_classifier, template), objectives, results, strict=True))

    def _get_penalty(self, alpha: float) -> Penalty:
        estimator = self.estimator
        scaling = 1.0 if estimator.intercept_scaling == _UNSET else estimator.intercept_scaling
        # liblinear treats the intercept as one more coefficient, and penalizes it.
        intercept_scale = (estimator.solver == "liblinear") / scaling
        return Penalty(alpha, estimator.l1_ratio, estimator.fit_intercept, intercept_scale)


def _build_classifier(template: Any, objective: Objective, result: SolverResult) -> Any:
    fitted, point = copy.copy(template), result.point
    if len(point) > 1:  # scikit-learn's solution has no shift common to all classes
        point = point - point.mean(axis=0) * (objective.lasso == 0)
    Solution(point[:, :-1].T, point[:, -1]).write_to(fitted)
    fitted.n_iter_ = np.full_like(fitted.n_iter_, result.step_count)
    return fitted


def _count_outputs(class_count: int) -> int:
    return class_count if class_count > 2 else 1


def _summarize_target(batch: Batch) -> tuple[Moments, MinMax]:
    require_finite(features.to_numeric_matrix(batch.target).sum(axis=0), batch.target)
    return Moments.from_features(batch.target, batch.weights), MinMax.from_features(batch.target)


TARGET_SUMMARY = AggregateRequest(_summarize_target, view="source")


@register(linear_model.PoissonRegressor, linear_model.GammaRegressor, linear_model.TweedieRegressor)
class TweedieRegressorOperator(GLMOperator):
    """It uses the same solver as LogisticRegression, usually in about four passes. `max_iter` and
    `n_iter_` refer to foldwise's iterations.
    """

    uses_random_state = False
    prefetch_requests = (ROW_COUNT, TARGET_SUMMARY)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        targets.require_one_target(context.example)
        estimator = self.estimator
        count, (moments, min_max) = yield self.prefetch_requests
        if self.can_collect(context, count.value):
            return (yield from self.fit_collected(context, count.value))
        newton.check_solver_memory(context, 1)
        # scikit-learn validates the range of the target, so the dummy target has both bounds.
        bounds = np.squeeze([min_max.low, min_max.high])
        fitted = self._fit_dummy_target(context, bounds, count.value)
        loss = fitted._base_loss
        is_convex = isinstance(loss.link, LogLink) and 1 <= getattr(estimator, "power", 1) <= 2
        likelihood = Likelihood(loss, use_fisher=not is_convex)
        weight = moments.weight[0]  # these estimators penalize the mean loss
        penalty = Penalty(estimator.alpha * weight, estimator.l1_ratio, estimator.fit_intercept)
        objective = penalty.make_objective(likelihood, weight, context.width)
        with np.errstate(all="ignore"):
            intercepts = loss.link.link(moments.mean)
        [result] = yield from self.solve([objective], intercepts, context, count.value)
        Solution(result.point[:, :-1].T, result.point[:, -1]).write_to(fitted)
        fitted.n_iter_ = result.step_count
        return fitted

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        scores = super().make_kernel(fitted, method, example)
        return scores and (lambda batch: fitted._base_loss.link.inverse(scores(batch)))
