"""The operator for Lasso and ElasticNet."""

from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import ElasticNet, Lasso, enet_path

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.gram_fallback import estimate_gram_memory, fit_in_memory_or_raise
from foldwise.monoids.common.targets import require_weight
from foldwise.monoids.operator import AlgebraRole, FitContext, FitResult
from foldwise.monoids.operators.linear_model.conjugate_gradient import CenteredInput
from foldwise.monoids.operators.linear_model.least_squares import (
    LeastSquaresProblem,
    NormalEquations,
    Solution,
)
from foldwise.monoids.operators.linear_model.linear import LinearModelOperator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.gram import MAX_WIDTH, Gram

_INITIAL_ACTIVE_COUNT = 256


@register(Lasso, ElasticNet)
class ElasticNetOperator(LinearModelOperator):
    """It runs scikit-learn's coordinate descent on the Gram matrix. Very wide input uses an
    active-set method with two passes per round instead. The fidelity is then converged, and
    `n_iter_` counts the iterations of the last round.
    """

    algebra: AlgebraRole = "gram"

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.uses_random_state = estimator.selection == "random"

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        # A precomputed Gram matrix would not match the dummy data.
        is_precomputed = hasattr(self.estimator.precompute, "__array__")
        overrides = {"precompute": False} if is_precomputed else {}
        fitted = self.fit_witness(context.example, **overrides)
        problem = LeastSquaresProblem(is_weighted=context.is_weighted)
        if context.width > MAX_WIDTH:
            return (yield from self._solve_active_set(fitted, problem, context))
        equations = yield from problem.request_equations(context.width, fitted.fit_intercept)
        coefficients = self._run_descent(fitted, equations, np.zeros_like(equations.right))
        equations.make_solution(coefficients).write_to(fitted)
        return fitted

    def _run_descent(self, fitted: Any, equations: NormalEquations, start: Array) -> Array:
        """Return the coefficients, and set `n_iter_` and `dual_gap_` on `fitted`."""
        names = ("l1_ratio", "max_iter", "positive", "random_state", "selection", "tol")
        estimator = clone(self.estimator)
        options = {name: getattr(estimator, name) for name in names}
        left, right = equations.left / equations.weight, equations.right / equations.weight
        # With `precompute` and `Xy`, the solver reads only the row count and the target's norm.
        paths = [
            enet_path(
                np.zeros((1, len(left))),
                np.sqrt([squares / equations.weight]),
                alphas=[estimator.alpha],
                precompute=np.ascontiguousarray(left),
                Xy=right[:, target].copy(),
                coef_init=start[:, target].copy(),
                return_n_iter=True,
                check_input=False,
                **options,
            )
            for target, squares in enumerate(equations.target_squares)
        ]
        _, coefficients, dual_gap, iterations = map(np.hstack, zip(*paths, strict=True))
        _record_convergence(fitted, dual_gap, iterations)
        return np.asarray(coefficients)

    def _solve_active_set(
        self, fitted: Any, problem: LeastSquaresProblem, context: FitContext
    ) -> FitGenerator[FitResult]:
        """Solve on the active columns, add those whose gradient exceeds the penalty, and repeat."""
        inputs, targets = yield AggregateRequest(problem.compute_moments, {"classes": None})
        require_weight(targets.weight)
        mean, count = inputs.mean * fitted.fit_intercept, len(targets.mean)
        penalty = fitted.alpha * fitted.l1_ratio * targets.weight[0]
        norms = np.sqrt(inputs.squares + inputs.weight * (inputs.mean - mean) ** 2)
        solution = Solution(np.zeros((context.width, count)), targets.mean * fitted.fit_intercept)
        active, centered = np.empty(0, np.intp), CenteredInput(mean, problem)
        _record_convergence(fitted, np.zeros(count), np.zeros(count, int))
        while True:
            gradient = (yield AggregateRequest(centered.multiply_residuals, vars(solution))).value
            excess = (gradient if fitted.positive else np.abs(gradient)).max(axis=1) - penalty
            violators = np.setdiff1d(np.flatnonzero((excess > 0) & (norms > 0)), active)
            if not len(violators):
                solution.write_to(fitted)
                return FitResult(fitted, "converged")
            order = np.argsort(-excess[violators] / norms[violators], kind="stable")
            added = order[: max(len(active), _INITIAL_ACTIVE_COUNT)]
            active = np.union1d(active, violators[added])
            size = estimate_gram_memory(len(active))
            if len(active) > MAX_WIDTH and size > context.memory_limit:
                return (yield from fit_in_memory_or_raise(self.estimator, context, size))
            options = {"problem": problem, "active": active}
            gram = yield AggregateRequest(_compute_active_gram, options)
            equations = problem.build_equations(gram, len(active), fitted.fit_intercept)
            coefficients = solution.coefficients.copy()
            coefficients[active] = self._run_descent(fitted, equations, coefficients[active])
            intercepts = equations.make_solution(coefficients[active]).intercepts
            solution = Solution(coefficients, intercepts)


def _compute_active_gram(batch: Batch, problem: LeastSquaresProblem, active: Array) -> Gram:
    blocks = [features.take_columns(batch.X, active), batch.target]
    return Gram.from_blocks(blocks, weights=problem.get_weights(batch))


def _record_convergence(fitted: Any, dual_gap: Array, iterations: Array) -> None:
    dual_gap = dual_gap.astype(fitted.coef_.dtype)
    fitted.dual_gap_ = dual_gap[0] if len(dual_gap) == 1 else dual_gap
    fitted.n_iter_ = int(iterations[0]) if len(iterations) == 1 else iterations.tolist()
