"""Operators for DummyClassifier and DummyRegressor, which read only the target."""

import copy
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.utils import check_random_state

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features, take, wrap
from foldwise.monoids.common.targets import require_weight
from foldwise.monoids.operator import FitContext, Kernel, Operator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import LABEL_COUNTS, WEIGHTED_LABEL_COUNTS, ValueCounts
from foldwise.monoids.summaries.moments import Moments
from foldwise.monoids.summaries.quantiles import compute_order_statistics


class _ConstantOperator(Operator):
    """Base class for models that give the same output for every row."""

    convergent = True

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        return partial(_repeat_output, self.apply_estimator(fitted, method, example))


@register(DummyClassifier)
class DummyClassifierOperator(_ConstantOperator):
    """Covers the strategies `"prior"`, `"most_frequent"` and `"constant"`."""

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        if context.example.target.shape[1] == 1:
            label_counts = [(yield WEIGHTED_LABEL_COUNTS if context.is_weighted else LABEL_COUNTS)]
        else:
            label_counts = yield AggregateRequest(_count_targets, view="source")
        classes, counts = zip(*(column.to_sorted() for column in label_counts), strict=True)
        require_weight(counts[0])
        row_count = max(map(len, classes))
        y = pd.DataFrame(dict(enumerate(np.resize(values, row_count) for values in classes)))
        fitted = self.fit_witness(context.repeat_example(row_count), y)
        priors = [count / count.sum() for count in counts]
        fitted.class_prior_ = priors[0] if len(priors) == 1 else priors
        return fitted


@register(DummyClassifier)
class RandomDummyClassifierOperator(DummyClassifierOperator):
    """Covers the strategies `"stratified"` and `"uniform"`. A job draws each prediction from the
    seed and the row's position, so the draws are independent between batches but differ from those
    of the model's `predict`.
    """

    uses_random_state = True

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return estimator.strategy in ("stratified", "uniform")

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        if method != "predict" and fitted.strategy == "uniform":
            return None
        rng = check_random_state(copy.deepcopy(fitted.random_state))
        seeds = rng.randint(0, 2**63, fitted.n_outputs_, np.uint64)
        predict = _predict_random if method == "predict" else _predict_random_proba
        return partial(predict, fitted, seeds)


@register(DummyRegressor)
class DummyRegressorOperator(_ConstantOperator):
    """The mean takes one pass. The median or another quantile usually takes two."""

    max_passes = 3

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.max_passes = 1 if estimator.strategy in ("mean", "constant") else 3

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        fitted = self.fit_witness(context.example)
        if fitted.strategy == "constant":
            return fitted
        if fitted.strategy == "mean":
            moments = yield AggregateRequest(_compute_target_moments, view="source")
            require_weight(moments.weight)
            values = moments.mean
        else:
            levels = np.array([50 if fitted.strategy == "median" else 100 * fitted.quantile])
            histograms = yield from compute_order_statistics(
                context, levels, target=True, weighted=True
            )
            require_weight(histograms[0].total)
            if context.is_weighted:
                values = [column.compute_weighted_percentiles(levels) for column in histograms]
            else:
                values = [column.compute_percentiles(levels) for column in histograms]
        fitted.constant_ = np.reshape(values, (1, -1)).astype(fitted.constant_.dtype)
        return fitted


def _count_targets(batch: Batch) -> tuple[ValueCounts, ...]:
    return tuple(ValueCounts.from_column(column, batch.weights) for column in batch.target.columns)


def _compute_target_moments(batch: Batch) -> Moments:
    return Moments.from_features(batch.target, batch.weights)


def _repeat_output(output: Features, batch: Batch) -> Features:
    return take(output, np.zeros(len(batch), np.intp))


def _predict_random(fitted: Any, seeds: Array, batch: Batch) -> Features:
    if fitted.n_outputs_ == 1:
        indices = _draw_classes(fitted, fitted.class_prior_, seeds[0], batch)
        return take(wrap(fitted.classes_), indices)
    outputs = zip(fitted.classes_, fitted.class_prior_, seeds, strict=True)
    draws = [labels[_draw_classes(fitted, priors, seed, batch)] for labels, priors, seed in outputs]
    return wrap(np.column_stack(draws))


def _predict_random_proba(fitted: Any, seeds: Array, batch: Batch) -> Features:
    draws = _draw_classes(fitted, fitted.class_prior_, seeds[0], batch)
    return np.asarray(draws[:, None] == np.arange(fitted.n_classes_), np.float64)


def _draw_classes(fitted: Any, priors: Array, seed: np.uint64, batch: Batch) -> Array:
    """Return a random class index for each row, determined by `seed` and the row ID."""
    cumulative = np.cumsum(priors if fitted.strategy == "stratified" else np.ones(len(priors)))
    fractions = pd.util.hash_array(pd.util.hash_array(batch.row_ids) + seed) / 2.0**64
    return np.asarray(np.searchsorted(cumulative[:-1] / cumulative[-1], fractions, side="right"))
