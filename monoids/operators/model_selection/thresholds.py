"""Operators for FixedThresholdClassifier and TunedThresholdClassifierCV."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn import model_selection
from sklearn.base import clone

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import DataError, FoldwiseError
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.meta import MetaOperator, copy_input_attributes, learn_classes
from foldwise.monoids.metrics import classification
from foldwise.monoids.metrics.losses import get_class_indices
from foldwise.monoids.metrics.scorers import call_on_responses
from foldwise.monoids.nested import StepInput
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.summaries.min_max import MinMax

#: The scores of one split, and the thresholds at which it has them.
type _Curve = tuple[Array, Array]


@register(model_selection.FixedThresholdClassifier)
class FixedThresholdOperator(MetaOperator):
    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        if (class_count := len(learn_classes(rows, context)[0])) > 2:
            raise DataError(f"a threshold separates two classes, but the target has {class_count}.")
        self.fit_estimator(fitted := clone(self.estimator), rows)
        copy_input_attributes(fitted.estimator_, fitted)
        return fitted

    def fit_estimator(self, fitted: Any, rows: StepInput) -> None:
        fitted.estimator_ = rows.fit(fitted.estimator)[0].estimator


@register(model_selection.TunedThresholdClassifierCV)
class TunedThresholdOperator(FixedThresholdOperator):
    """Two more passes score all thresholds. A metric that is not a function of the confusion matrix
    gets the scores of each test fold in memory. In place of `cv="prefit"`, use `FrozenEstimator`.
    """

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return not isinstance(estimator.cv, str) and super().accepts(estimator)

    def fit_estimator(self, fitted: Any, rows: StepInput) -> None:
        fitted._curve_scorer, cv = fitted._get_curve_scorer(), fitted.cv
        if isinstance(cv, Real) and 0 < float(cv) < 1:
            cv = model_selection.StratifiedShuffleSplit(
                1, test_size=cv, random_state=fitted.random_state
            )
        folds = rows.split(cv, is_classifier=True)
        if not fitted.refit and len(folds.test) > 1:
            raise FoldwiseError(f"refit=False needs one split, but cv= makes {len(folds.test)}.")
        models = [part.estimator for [part] in folds.fit(fitted.estimator)]
        curves = rows.run_together(
            (test.append_model(model), _compute_curve(fitted, model))
            for test, model in zip(folds.test, models, strict=True)
        )
        _select_threshold(fitted, curves)
        fitted.estimator_ = rows.fit(fitted.estimator)[0].estimator if fitted.refit else models[0]


@dataclass(frozen=True)
class _PositiveScores:
    """The model's response for the class at index `positive` of `classes`."""

    classes: Array
    positive: int

    def get_scores(self, batch: Batch) -> Array:
        scores = features.to_numpy(batch.X)
        if scores.ndim == 2:
            return scores[:, self.positive]
        return scores if self.positive else -scores

    def compute_bounds(self, batch: Batch) -> MinMax:
        return MinMax.from_features(self.get_scores(batch)[:, None])

    def count_rows(self, batch: Batch, thresholds: Array) -> Sum:
        """Sum the weights by class and by the number of ascending `thresholds` that are reached."""
        cells = np.searchsorted(thresholds, self.get_scores(batch), "right") * 2
        cells += get_class_indices(batch, self.classes)
        return Sum(np.bincount(cells, batch.weights, 2 * len(thresholds) + 2).reshape(-1, 2))


def _compute_curve(fitted: Any, model: Any) -> FitGenerator[_Curve]:
    scorer, classes = fitted._curve_scorer, model.classes_
    method = compat.check_response_method(model, fitted._get_response_method()).__name__
    if scorer._score_func not in classification.FUNCTIONS:
        curve: _Curve = yield from call_on_responses(scorer, model, method)
        return curve
    label = scorer._get_pos_label()
    if label is not None and label not in classes.tolist():
        raise DataError(f"pos_label={label!r} is not one of the classes, {classes.tolist()}.")
    scores = _PositiveScores(classes, 1 if label is None else classes.tolist().index(label))
    thresholds = np.asarray(fitted.thresholds)
    if isinstance(fitted.thresholds, Integral):
        bounds = yield AggregateRequest(scores.compute_bounds, view=method)
        thresholds = np.linspace(bounds.low[0], bounds.high[0], int(fitted.thresholds))
    ascending = np.sort(thresholds)
    counts = (yield AggregateRequest(scores.count_rows, {"thresholds": ascending}, method)).value
    below = np.cumsum(counts, axis=0)[np.searchsorted(ascending, thresholds)]
    reached = np.cumsum(counts[::-1], axis=0)[::-1][np.searchsorted(ascending, thresholds) + 1]
    true, predicted = np.tile(classes, 2), classes[[1 - scores.positive, scores.positive]].repeat(2)
    values = [
        scorer._score_func(true, predicted, sample_weight=weights, **scorer._kwargs)
        for weights in np.hstack([below, reached])
    ]
    return scorer._sign * np.array(values), thresholds


def _select_threshold(fitted: Any, curves: Sequence[_Curve]) -> None:
    """Set the threshold with the best mean of the interpolated `curves`."""
    grids = [grid for _, grid in curves]
    if any(np.isclose(grid[0], grid[-1]) for grid in grids):
        raise DataError("its estimator makes constant predictions, so no threshold can be tuned.")
    thresholds = np.asarray(fitted.thresholds)
    if isinstance(fitted.thresholds, Integral):
        thresholds = np.linspace(np.min(grids), np.max(grids), int(fitted.thresholds))
    means = np.mean([np.interp(thresholds, grid, values) for values, grid in curves], axis=0)
    fitted.best_score_, fitted.best_threshold_ = means[means.argmax()], thresholds[means.argmax()]
    if fitted.store_cv_results:
        fitted.cv_results_ = {"thresholds": thresholds, "scores": means}
