"""Exact ROC AUC and average precision in bounded memory."""

import itertools
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.exceptions import UndefinedMetricWarning

from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import DataError
from foldwise.monoids import requests
from foldwise.monoids.common.targets import require_weight
from foldwise.monoids.metrics.losses import Function
from foldwise.monoids.metrics.score_histogram import (
    BinaryProblem,
    ScoreHistogram,
    request_scores,
    scan_scores,
)
from foldwise.monoids.requests import FitGenerator, ResponseMethod

FUNCTIONS = (metrics.average_precision_score, metrics.roc_auc_score)


@dataclass
class _CurveTotals:
    """The running sums of both metrics over the scores that have been added."""

    problem: BinaryProblem
    positive: float = 0.0
    negative: float = 0.0
    area: float = 0.0
    precision: float = 0.0

    def add_scores(self, histogram: ScoreHistogram) -> None:
        positive, negative, _ = histogram.totals
        tps, fps = self.positive + np.cumsum(positive), self.negative + np.cumsum(negative)
        self.area += negative @ (tps - positive / 2)
        predicted: Array = np.maximum(tps + fps, np.finfo(float).tiny)
        self.precision += positive @ (tps / predicted)
        self.positive, self.negative = tps[-1], fps[-1]

    def compute_metric(self, function: Function) -> float:
        if function is metrics.average_precision_score:
            return self.precision / self.positive if self.positive else 0.0
        if self.positive and self.negative:
            return self.area / self.positive / self.negative
        message = "ROC AUC is not defined on rows of one class."
        warnings.warn(message, UndefinedMetricWarning, stacklevel=1)
        return np.nan


def compute_score(
    function: Function,
    options: dict[str, Any],
    classes: Array,
    response: ResponseMethod,
    memory_limit: int,
) -> FitGenerator[float]:
    curves = list(map(_CurveTotals, _list_problems(function, options, classes, response)))
    limit = memory_limit // len(curves)
    yield from requests.gather_generators(
        [
            scan_scores(request_scores(classes, curve.problem, response), curve.add_scores, limit)
            for curve in curves
        ]
    )
    require_weight(sum(curve.positive + curve.negative for curve in curves))
    weighted = options.get("average") == "weighted" and len(curves) > 1
    is_ovo = options.get("multi_class") == "ovo"
    weights = [curve.positive + is_ovo * curve.negative if weighted else 1 for curve in curves]
    values = [curve.compute_metric(function) for curve in curves]
    return float(np.average(np.where(weights, values, 0), weights=weights))


def _list_problems(
    function: Function, options: dict[str, Any], classes: Array, response: ResponseMethod
) -> list[BinaryProblem]:
    labels = classes.tolist()
    if len(labels) == 2:
        label = labels[1] if function is metrics.roc_auc_score else options.get("pos_label", 1)
        return [BinaryProblem.from_class(labels.index(label), 2, response)]
    if options.get("multi_class") == "ovo":
        pairs = itertools.permutations(range(len(labels)), 2)
        return [BinaryProblem(first, first, negative=second) for first, second in pairs]
    if function is metrics.roc_auc_score and options.get("multi_class") != "ovr":
        raise DataError(f'ROC AUC on {len(labels)} classes needs "roc_auc_ovr" or "roc_auc_ovo".')
    return [BinaryProblem(index, index) for index in range(len(labels))]
