"""Operators for VarianceThreshold, SelectKBest and the other univariate selectors."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn import feature_selection as selection

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.dummy_data import make_dummy_batch
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.operator import AlgebraRole, FitContext, Kernel, Operator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.min_max import MIN_MAX
from foldwise.monoids.summaries.moments import CLASS_MOMENTS, MOMENTS, Moments, require_finite

type Scores = tuple[Array, Array | None]


class SelectorOperator(Operator):
    """Base class for steps that output a subset of their input columns."""

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        indices = fitted.get_support(indices=True)
        return (lambda batch: features.take_columns(batch.X, indices)) if len(indices) else None


@register(selection.VarianceThreshold)
class VarianceThresholdOperator(SelectorOperator):
    algebra: AlgebraRole = "affine"

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        self.estimator._validate_params()
        fitted = self.fit_witness(make_dummy_batch(context, np.eye(2, context.width)), threshold=0)
        if fitted.threshold:
            fitted.variances_ = (yield MOMENTS).variance
        else:
            # scikit-learn reports a column's range if that is smaller and no value is missing.
            moments, min_max = yield MOMENTS, MIN_MAX
            ranges = np.where(moments.weight < min_max.rows, np.nan, min_max.high - min_max.low)
            fitted.variances_ = np.fmin(moments.variance, ranges)
        if not (fitted.variances_ > fitted.threshold).any():
            raise ValueError(f"no column's variance is above threshold={fitted.threshold}.")
        return fitted


@register(
    selection.SelectKBest,
    selection.SelectPercentile,
    selection.SelectFpr,
    selection.SelectFdr,
    selection.SelectFwe,
    selection.GenericUnivariateSelect,
)
class UnivariateSelectorOperator(SelectorOperator):
    """`score_func` must be `f_classif`, `f_regression`, `r_regression` or `chi2`."""

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return estimator.score_func in _SCORE_FUNCTIONS

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        fitted = self.fit_witness(context.example, score_func=lambda X, y: np.zeros(X.shape[1]))
        fitted.scores_, fitted.pvalues_ = yield from _SCORE_FUNCTIONS[fitted.score_func]()
        return fitted


class _Correlation(Monoid):
    """The moments of each column and of the target, and their centered cross-products."""

    inputs: Moments
    target: Moments
    products: Array

    @classmethod
    def from_batch(cls, batch: Batch) -> Self:
        inputs, target = Moments.from_features(batch.X), Moments.from_features(batch.target)
        [values] = features.iter_numeric_columns(batch.target)
        residuals = values - target.mean
        if features.is_sparse(batch.X):
            matrix = features.to_numeric_matrix(batch.X)
            products = matrix.T @ residuals - inputs.mean * residuals.sum()
        else:
            products = np.empty_like(inputs.mean)
            for chunk, panel in features.iter_column_chunks(batch.X):
                means: Array = inputs.mean[chunk, None]
                products[chunk] = np.vecdot(panel - means, residuals)
        require_finite(products, batch.X)
        return cls(inputs, target, products)

    def combine(self, other: Self) -> Self:
        inputs, target = self.inputs.combine(other.inputs), self.target.combine(other.target)
        mean_shift = (other.inputs.mean - self.inputs.mean) * (other.target.mean - self.target.mean)
        between = mean_shift * self.target.weight * other.target.weight / target.weight
        return type(self)(inputs, target, self.products + other.products + between)

    def compute_pearson(self) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            r = self.products / np.sqrt(self.inputs.squares) / np.sqrt(self.target.squares)
        return np.asarray(np.clip(np.nan_to_num(r), -1, 1))


def _compute_f_classif() -> FitGenerator[Scores]:
    grouped = yield CLASS_MOMENTS
    overall, groups = grouped.merge_all_groups(), grouped.to_sorted()[1]
    between = (groups.weight * (groups.mean - overall.mean) ** 2).sum(axis=0)
    within = groups.squares.sum(axis=0)
    dof = len(grouped.groups) - 1, overall.weight - len(grouped.groups)
    if len(constant := np.flatnonzero(overall.squares == 0)):
        warnings.warn(f"Features {constant} are constant.", UserWarning, stacklevel=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        f = (between / dof[0]) / (within / dof[1])
    return f, special.fdtrc(*dof, f)


def _compute_chi2() -> FitGenerator[Scores]:
    grouped, min_max = yield CLASS_MOMENTS, MIN_MAX
    if (min_max.low < 0).any():
        raise ValueError("Input X must be non-negative.")
    groups = grouped.to_sorted()[1]
    observed = groups.weight * groups.mean
    expected = groups.weight / groups.weight.sum(axis=0) * observed.sum(axis=0)
    with np.errstate(invalid="ignore"):
        statistic = ((observed - expected) ** 2 / expected).sum(axis=0)
    return statistic, special.chdtrc(len(observed) - 1, statistic)


def _compute_r_regression() -> FitGenerator[Scores]:
    return (yield AggregateRequest(_Correlation.from_batch)).compute_pearson(), None


def _compute_f_regression() -> FitGenerator[Scores]:
    correlation = yield AggregateRequest(_Correlation.from_batch)
    explained, dof = correlation.compute_pearson() ** 2, correlation.target.weight - 2
    with np.errstate(divide="ignore"):
        f = explained / (1 - explained) * dof
    return np.nan_to_num(f), special.fdtrc(1, dof, f)


_SCORE_FUNCTIONS: dict[Any, Callable[[], FitGenerator[Scores]]] = {
    selection.chi2: _compute_chi2,
    selection.f_classif: _compute_f_classif,
    selection.f_regression: _compute_f_regression,
    selection.r_regression: _compute_r_regression,
}
