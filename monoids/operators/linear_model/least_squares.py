"""Least-squares problems, and their normal equations from one Gram summary."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.targets import encode_labels, get_indicators, require_weight
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.gram import (
    Gram,
    compute_class_gram,
    compute_regression_gram,
    compute_row_weights,
)
from foldwise.monoids.summaries.moments import Moments


@dataclass(frozen=True)
class LeastSquaresProblem:
    """Describes how a batch is converted to targets and weights.

    With `has_class_labels`, the target is one column of classes. With `is_signed`, indicator
    targets are -1 and 1 instead of 0 and 1.
    """

    has_class_labels: bool = False
    is_signed: bool = False
    is_weighted: bool = False
    class_weight: Mapping[Any, float] | None = None

    def get_weights(self, batch: Batch) -> Array | None:
        return compute_row_weights(batch, self.is_weighted, self.class_weight)

    def get_targets(self, batch: Batch, classes: Array | None) -> Array:
        if classes is not None:
            codes = encode_labels(batch, classes)
            values = codes[:, None] == np.arange(len(classes) == 2, len(classes))
        elif self.is_signed:
            values = get_indicators(batch)
        else:
            values = features.to_numeric_matrix(batch.target)
        return np.asarray(2.0 * values - 1 if self.is_signed else values)

    def compute_moments(self, batch: Batch, classes: Array | None) -> tuple[Moments, Moments]:
        """Return the moments of the input and of the targets."""
        weights, targets = self.get_weights(batch), self.get_targets(batch, classes)
        return Moments.from_features(batch.X, weights), Moments.from_features(targets, weights)

    def request_equations(self, width: int, fit_intercept: bool) -> FitGenerator[NormalEquations]:
        options = {"weighted": self.is_weighted, "class_weight": self.class_weight}
        options = {name: value for name, value in options.items() if value}
        numeric_lift = _compute_multilabel_gram if self.is_signed else compute_regression_gram
        lift = compute_class_gram if self.has_class_labels else numeric_lift
        return self.build_equations((yield AggregateRequest(lift, options)), width, fit_intercept)

    def build_equations(self, gram: Gram, width: int, fit_intercept: bool) -> NormalEquations:
        require_weight(gram.weight)
        numeric_targets = None, np.arange(width, len(gram.mean))
        classes, targets = gram.get_classes() if self.has_class_labels else numeric_targets
        if classes is not None and len(classes) == 2:
            targets = targets[1:]
        scale, shift = (2.0, -1.0) if self.is_signed else (1.0, 0.0)
        if classes is not None and len(classes) == 1:  # scikit-learn labels a single class negative
            scale = 0.0
        input_mean, target_mean = gram.mean[:width], scale * gram.mean[targets] + shift
        left, right = gram.scatter[:width, :width], scale * gram.scatter[:width, targets]
        squares = scale**2 * gram.scatter[targets, targets]
        if not fit_intercept:
            left = left + gram.weight * np.outer(input_mean, input_mean)
            right = right + gram.weight * np.outer(input_mean, target_mean)
            squares = squares + gram.weight * target_mean**2
            input_mean, target_mean = 0 * input_mean, 0 * target_mean
        return NormalEquations(left, right, input_mean, target_mean, squares, gram.weight, classes)


@dataclass(frozen=True)
class Solution:
    """One column of coefficients, and one intercept, per target."""

    coefficients: Array
    intercepts: Array

    def write_to(self, fitted: Any) -> None:
        """Overwrite the coefficients of `fitted`, keeping their shapes and dtypes."""
        dtype = fitted.coef_.dtype
        fitted.coef_ = self.coefficients.T.reshape(fitted.coef_.shape).astype(dtype)
        if fitted.fit_intercept:
            intercepts = self.intercepts.reshape(np.shape(fitted.intercept_))
            fitted.intercept_ = intercepts.astype(dtype)[()]  # a 0-d array becomes a scalar


@dataclass(frozen=True)
class NormalEquations:
    """The system `left @ coefficients = right`, with the means that centering removed."""

    left: Array
    right: Array
    input_mean: Array
    target_mean: Array
    target_squares: Array
    weight: float
    classes: Array | None

    def make_solution(self, coefficients: Array) -> Solution:
        return Solution(coefficients, self.target_mean - self.input_mean @ coefficients)


def _compute_multilabel_gram(batch: Batch, weighted: bool = False) -> Gram:
    get_indicators(batch)
    return compute_regression_gram(batch, weighted)
