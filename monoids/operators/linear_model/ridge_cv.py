"""Operators for RidgeCV and RidgeClassifierCV."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.linear_model import Ridge, RidgeClassifier, RidgeClassifierCV, RidgeCV
from sklearn.model_selection import GridSearchCV

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, split_range
from foldwise.monoids.common.dummy_data import require_classes
from foldwise.monoids.common.gram_fallback import estimate_gram_memory, fit_in_memory_or_raise
from foldwise.monoids.common.targets import compute_class_weights
from foldwise.monoids.compat.sklearn import Scorer
from foldwise.monoids.fallback import InMemoryOperator
from foldwise.monoids.meta import MetaOperator, learn_classes, weigh_classes
from foldwise.monoids.metrics.scorers import ScoringContext, evaluate_scorer, resolve_scorers
from foldwise.monoids.nested import StepInput
from foldwise.monoids.operator import AlgebraRole, FitContext, Operator
from foldwise.monoids.operators.linear_model.least_squares import (
    LeastSquaresProblem,
    NormalEquations,
)
from foldwise.monoids.operators.linear_model.linear import LinearModelOperator
from foldwise.monoids.operators.model_selection.search import fit_search
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import LABEL_COUNTS, Sum

# The projected rows of a chunk of this size fit in the CPU cache.
_CHUNK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class _LeaveOneOut:
    """Ridge fits for all `alphas`, in the eigenvectors `axes` of the scatter matrix."""

    problem: LeastSquaresProblem
    equations: NormalEquations
    axes: Array
    #: The inverse of each eigenvalue (row) plus each alpha (column).
    inverses: Array
    #: The leverage per unit of weight that the intercept adds to each row.
    intercept_leverage: float

    @classmethod
    def from_equations(
        cls, estimator: Any, problem: LeastSquaresProblem, equations: NormalEquations
    ) -> Self:
        values, axes = np.linalg.eigh(equations.left)
        inverses = 1 / (values[:, None] + np.ravel(estimator.alphas))
        return cls(problem, equations, axes, inverses, estimator.fit_intercept / equations.weight)

    def get_coefficients(self) -> Array:
        """Return the coefficients along `axes`, with the shape (axes, targets, alphas)."""
        return np.asarray((self.axes.T @ self.equations.right)[:, :, None] * self.inverses[:, None])

    def compute_residuals(self, batch: Batch) -> Array:
        """Return each row's residuals in a fit without it, with the shape (rows, targets, alphas)."""
        equations, coefficients = self.equations, self.get_coefficients()
        projected = features.multiply(batch.X, self.axes) - equations.input_mean @ self.axes
        targets = self.problem.get_targets(batch, equations.classes) - equations.target_mean
        residuals = targets[:, :, None] - np.tensordot(projected, coefficients, 1)
        leverage = np.square(projected, out=projected) @ self.inverses + self.intercept_leverage
        if (weights := self.problem.get_weights(batch)) is not None:
            leverage *= weights[:, None]
        return np.asarray(residuals / (1 - leverage[:, None]))

    def sum_errors(self, batch: Batch) -> tuple[Sum, Sum]:
        """Return the weighted squared residuals by target and alpha, and the row count."""
        total: Any = 0.0
        width = len(self.axes) + self.equations.right.shape[1] * self.inverses.shape[1]
        for rows in split_range(len(batch), max(_CHUNK_ELEMENTS // width, len(self.axes))):
            weights = self.problem.get_weights(chunk := batch.take(rows))
            squares = self.compute_residuals(chunk) ** 2
            total += squares.sum(axis=0) if weights is None else np.tensordot(weights, squares, 1)
        return Sum(total), Sum(len(batch))

    def predict(self, index: int, batch: Batch) -> Array:
        """Return each row's prediction by a fit without it, for the alpha at `index`."""
        single = replace(self, inverses=self.inverses[:, [index]])
        return np.asarray(
            self.problem.get_targets(batch, None) - single.compute_residuals(batch)[:, :, 0]
        )

    def write_best(self, fitted: Any, scores: Array) -> None:
        """Set the attributes of `fitted`. `scores` is by alpha, or by target and alpha."""
        best, coefficients = scores.argmax(axis=-1), self.get_coefficients()
        selected = coefficients[:, np.arange(coefficients.shape[1]), best]
        self.equations.make_solution(self.axes @ selected).write_to(fitted)
        fitted.alpha_ = np.ravel(fitted.alphas).astype(np.float64)[best]
        fitted.best_score_ = scores.max(axis=-1)


@register(RidgeCV, RidgeClassifierCV)
class RidgeSearchOperator(LinearModelOperator, MetaOperator):
    """With `cv` or `scoring`. A Gram matrix per fold serves all alphas. Without `cv`, `scoring` on a
    classifier, with `alpha_per_target`, or as a plain function is fitted in memory.
    """

    is_rowwise = True
    convergent = False
    min_passes = 2

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        if estimator.store_cv_results or estimator.alpha_per_target:
            return False
        is_scorer = isinstance(estimator.scoring, str | Scorer)
        return estimator.cv is not None or (is_scorer and not is_classifier(estimator))

    def list_parts(self) -> Sequence[Any]:
        return ()

    def find_obstacle(self, context: FitContext) -> str:
        if is_classifier(self.estimator) and context.example.target.shape[1] > 1:
            return "it has several target columns"
        if self.estimator.cv is None and estimate_gram_memory(context.width) > context.memory_limit:
            return f"the Gram matrix of {context.width:,} columns exceeds the budget"
        return super().find_obstacle(context)

    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        estimator, model, classes = self.estimator, Ridge(), None
        if estimator.cv is None:
            return self._score_leave_one_out(rows, context)
        if is_classifier(estimator):
            model, (classes, counts) = RidgeClassifier(), learn_classes(rows, context)
            rows = weigh_classes(
                rows, compute_class_weights(estimator.class_weight, classes, counts)
            )
        fitted = _fit_dummy_data(self, context, classes, cv=None, alphas=[1.0])
        model.set_params(fit_intercept=fitted.fit_intercept)
        grid = {"alpha": np.ravel(fitted.alphas)}
        search = fit_search(GridSearchCV(model, grid, cv=fitted.cv, scoring=fitted.scoring), rows)
        fitted.alpha_, fitted.best_score_ = search.best_estimator_.alpha, search.best_score_
        fitted.coef_, fitted.intercept_ = (
            search.best_estimator_.coef_,
            search.best_estimator_.intercept_,
        )
        return fitted

    def _score_leave_one_out(self, rows: StepInput, context: FitContext) -> Any:
        fitted = _fit_dummy_data(self, context, None)
        problem = LeastSquaresProblem(is_weighted=context.is_weighted)
        equations = rows.run(problem.request_equations(context.width, fitted.fit_intercept))
        fits = _LeaveOneOut.from_equations(fitted, problem, equations)
        [scorer] = resolve_scorers(fitted.scoring).values()
        target_count = context.example.target.shape[1]
        scoring = ScoringContext(
            fitted, (), target_count, context.memory_limit, context.is_weighted
        )
        scores = rows.run_together(
            (rows.transform(partial(fits.predict, index)), evaluate_scorer(scorer, scoring))
            for index in range(np.size(fitted.alphas))
        )
        fits.write_best(fitted, np.array(scores))
        return fitted


@register(RidgeCV, RidgeClassifierCV)
class LeaveOneOutRidgeOperator(LinearModelOperator):
    """With the default leave-one-out errors. One pass computes the Gram matrix, and another the
    errors of all alphas. With `store_cv_results`, it is fitted in memory.
    """

    convergent = False
    min_passes = max_passes = 2

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.class_weight = getattr(estimator, "class_weight", None)
        self.algebra: AlgebraRole = None if self.class_weight else "gram"
        self.prefetch_requests = (LABEL_COUNTS,) if self.class_weight else ()

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return estimator.cv is None and not (estimator.scoring or estimator.store_cv_results)

    def estimate_summary_memory(self, width: int, classes: int = 1) -> int:
        return estimate_gram_memory(width)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        estimator, weights, is_signed = self.estimator, None, is_classifier(self.estimator)
        if has_labels := is_signed and context.example.target.shape[1] == 1:
            require_classes(context)
        elif self.class_weight:
            return (yield from InMemoryOperator(estimator).learn(context))
        if (size := self.estimate_summary_memory(context.width)) > context.memory_limit:
            return (yield from fit_in_memory_or_raise(estimator, context, size))
        if self.class_weight:
            weights = compute_class_weights(self.class_weight, *(yield LABEL_COUNTS).to_sorted())
        problem = LeastSquaresProblem(has_labels, is_signed, context.is_weighted, weights)
        equations = yield from problem.request_equations(context.width, estimator.fit_intercept)
        fitted = _fit_dummy_data(self, context, equations.classes)
        fits = _LeaveOneOut.from_equations(fitted, problem, equations)
        errors, row_count = yield AggregateRequest(fits.sum_errors)
        scores = -errors.value / row_count.value
        is_per_target = estimator.alpha_per_target and len(scores) > 1
        fits.write_best(fitted, scores if is_per_target else scores.mean(axis=0))
        return fitted


def _fit_dummy_data(
    operator: Operator, context: FitContext, classes: Array | None, **parameters: Any
) -> Any:
    batch = context.example if classes is None else context.repeat_example(len(classes))
    return operator.fit_witness(batch, classes, scoring=None, **parameters)
