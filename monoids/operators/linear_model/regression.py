"""Operators for LinearRegression, Ridge and RidgeClassifier, which solve normal equations."""

from typing import Any

import numpy as np
from scipy import linalg, optimize
from sklearn.base import is_classifier
from sklearn.linear_model import LinearRegression, Ridge, RidgeClassifier

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.dummy_data import require_classes
from foldwise.monoids.common.gram_fallback import estimate_gram_memory, fit_in_memory_or_raise
from foldwise.monoids.common.targets import compute_class_weights
from foldwise.monoids.fallback import InMemoryOperator
from foldwise.monoids.operator import AlgebraRole, FitContext, FitResult
from foldwise.monoids.operators.linear_model.conjugate_gradient import solve_conjugate_gradient
from foldwise.monoids.operators.linear_model.least_squares import LeastSquaresProblem
from foldwise.monoids.operators.linear_model.linear import LinearModelOperator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitGenerator
from foldwise.monoids.summaries.counts import LABEL_COUNTS
from foldwise.monoids.summaries.gram import MAX_WIDTH
from foldwise.monoids.summaries.spectrum import compute_square_root


@register(LinearRegression)
class LinearRegressionOperator(LinearModelOperator):
    """The fidelity is converged on sparse input, where scikit-learn also iterates. It is converged
    too on dense input whose Gram matrix exceeds the budget, and the model then has no `rank_` or
    `singular_`. With sample weights, `singular_` has one entry per column even if there are fewer
    rows.
    """

    algebra: AlgebraRole = "gram"

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        fitted, width = self.fit_witness(context.example), context.width
        problem = LeastSquaresProblem(is_weighted=context.is_weighted)
        size = estimate_gram_memory(width)
        if width > MAX_WIDTH and (context.is_sparse or size > context.memory_limit):
            if fitted.positive:
                return (yield from fit_in_memory_or_raise(self.estimator, context, size))
            solution = yield from solve_conjugate_gradient(fitted, problem, None, 2 * width)
            solution.write_to(fitted)
            for name in ("rank_", "singular_"):
                vars(fitted).pop(name, None)
            return FitResult(fitted, "converged")
        equations = yield from problem.request_equations(width, fitted.fit_intercept)
        # With weights, a one-hot column that is always 1 has a variance of pure rounding error.
        is_varying = ~np.isclose(equations.input_mean, 1, 0, 1e-12)
        is_varying |= np.diag(equations.left) > 1e-12 * equations.weight
        left = equations.left * np.outer(is_varying, is_varying)
        right = equations.right * is_varying[:, None]
        if fitted.positive:
            coefficients = _solve_positive(left, right, np.zeros(right.shape[1]))
        elif context.is_sparse:
            coefficients = linalg.lstsq(*_factorize_equations(left, right))[0]
        else:
            X, y = _factorize_equations(left, right)
            coefficients, _, fitted.rank_, values = linalg.lstsq(X, y, fitted.tol)
            row_count = width if context.is_weighted else round(equations.weight)
            padded = np.pad(values, (0, width - len(values)))[:row_count]
            fitted.singular_ = padded.astype(fitted.singular_.dtype)
        equations.make_solution(coefficients).write_to(fitted)
        return FitResult(fitted, "converged" if context.is_sparse else "exact")


@register(Ridge, RidgeClassifier)
class RidgeOperator(LinearModelOperator):
    """The fidelity is converged if scikit-learn's solver is iterative or the input is very wide.
    With both several target columns and `class_weight`, it is fitted in memory.
    """

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.class_weight = getattr(estimator, "class_weight", None)
        self.algebra = None if self.class_weight else "gram"
        self.prefetch_requests = (LABEL_COUNTS,) if self.class_weight else ()

    def estimate_summary_memory(self, width: int, classes: int = 1) -> int:
        """Return 0 unless `positive` is set, since wide input otherwise uses conjugate gradients."""
        return estimate_gram_memory(width) if width > MAX_WIDTH and self.estimator.positive else 0

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        estimator, classes, weights = self.estimator, None, None
        is_signed = is_classifier(estimator)
        has_labels = is_signed and context.example.target.shape[1] == 1
        if has_labels:
            require_classes(context)
        elif self.class_weight:
            return (yield from InMemoryOperator(estimator).learn(context))
        is_wide = context.width > MAX_WIDTH and not estimator.positive
        if (size := self.estimate_summary_memory(context.width)) > context.memory_limit:
            return (yield from fit_in_memory_or_raise(estimator, context, size))
        if has_labels and (self.class_weight or is_wide):
            classes, counts = (yield LABEL_COUNTS).to_sorted()
            weights = compute_class_weights(self.class_weight, classes, counts)
        problem = LeastSquaresProblem(has_labels, is_signed, context.is_weighted, weights)
        if is_wide:
            max_iter = estimator.max_iter or 10 * context.width
            solution = yield from solve_conjugate_gradient(estimator, problem, classes, max_iter)
        else:
            equations = yield from problem.request_equations(context.width, estimator.fit_intercept)
            classes = equations.classes
            solve = _solve_positive if estimator.positive else _solve_cholesky
            alpha = np.asarray(estimator.alpha, np.float64)
            penalties = np.broadcast_to(alpha, equations.right.shape[1])
            solution = equations.make_solution(solve(equations.left, equations.right, penalties))
        dummy_batch = context.example if classes is None else context.repeat_example(len(classes))
        fitted = self.fit_witness(dummy_batch, classes)
        solution.write_to(fitted)
        fitted.n_iter_ = None
        is_direct = fitted.solver_ in ("cholesky", "svd") and not is_wide
        return FitResult(fitted, "exact" if is_direct else "converged")


def _solve_cholesky(left: Array, right: Array, penalties: Array) -> Array:
    coefficients = np.empty_like(right)
    for penalty in np.unique(penalties):
        matrix, targets = left + penalty * np.eye(len(left)), penalties == penalty
        try:
            factor = linalg.cho_factor(matrix)
            coefficients[:, targets] = linalg.cho_solve(factor, right[:, targets])
        except linalg.LinAlgError:
            coefficients[:, targets] = linalg.lstsq(matrix, right[:, targets], cond=1e-14)[0]
    return coefficients


def _solve_positive(left: Array, right: Array, penalties: Array) -> Array:
    """Return the non-negative coefficients, with one column per target."""
    systems = (left + penalty * np.eye(len(left)) for penalty in penalties)
    problems = map(_factorize_equations, systems, right.T, strict=True)
    return np.column_stack([optimize.nnls(X, y)[0] for X, y in problems])


def _factorize_equations(left: Array, right: Array) -> tuple[Array, Array]:
    """Return a small matrix and its targets whose normal equations are `left` and `right`."""
    rows = compute_square_root(left)
    if not len(rows):
        return np.zeros((1, len(left))), np.zeros((1, *right.shape[1:]))
    norms = linalg.norm(rows, axis=0)
    norms[norms == 0] = 1
    return rows, linalg.lstsq((rows / norms).T, (right.T / norms).T, lapack_driver="gelsy")[0]
