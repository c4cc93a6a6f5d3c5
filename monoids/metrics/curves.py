"""What the plots of a model's evaluation show, from bounded summaries of its responses."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from foldwise.backends.columnar import features
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.metrics.classification import CONFUSION
from foldwise.monoids.metrics.score_histogram import BinaryProblem, ScoreHistogram, request_scores
from foldwise.monoids.requests import FitGenerator, ResponseMethod
from foldwise.monoids.summaries.sample import sample_rows

# A curve keeps a point each time that a rate, or the precision, has moved by this much.
_RESOLUTION = 1e-3
_CALIBRATION_BINS, _RESIDUAL_ROWS = 10, 1000


@dataclass(frozen=True)
class ClassCurves:
    """One class against the rest: its rates at descending thresholds, and its calibration."""

    false_positive_rates: Array
    recalls: Array
    precisions: Array
    prevalence: float
    #: The fraction of positive rows and the mean probability in each bin; None without probabilities.
    calibration: Array | None

    @classmethod
    def from_histogram(cls, histogram: ScoreHistogram, has_probabilities: bool) -> Self:
        positive, negative = histogram.totals[:2]
        is_weighted = (weights := positive + negative) > 0
        hits, alarms = np.cumsum(positive)[is_weighted], np.cumsum(negative)[is_weighted]
        with np.errstate(invalid="ignore"):
            rates = np.array([alarms / alarms[-1], hits / hits[-1], hits / (hits + alarms)])
        rates = np.column_stack([(0, 0, 1), rates])
        distances = np.cumsum(np.nan_to_num(np.abs(np.diff(rates))).sum(axis=0)) // _RESOLUTION
        is_kept = np.concatenate([[True], np.diff(distances, prepend=-1) > 0])
        is_kept[:-1] |= is_kept[1:].copy()  # both ends of a long segment
        is_kept[-1] = True
        calibration = None
        if has_probabilities:
            scores = histogram.get_scores()
            bins = np.searchsorted(np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1], scores)
            totals = np.array(
                [np.bincount(bins, item) for item in (positive, scores * weights, weights)]
            )
            calibration = totals[:2, totals[2] > 0] / totals[2, totals[2] > 0]
        false_positive_rates, recalls, precisions = rates[:, is_kept]
        return cls(false_positive_rates, recalls, precisions, hits[-1] / weights.sum(), calibration)


def compute_class_curves(
    classes: Array, positives: list[int], response: ResponseMethod
) -> FitGenerator[dict[Any, ClassCurves]]:
    """Return the curves of the classes at the indices `positives`, by label."""
    problems = (BinaryProblem.from_class(index, len(classes), response) for index in positives)
    histograms = yield tuple(request_scores(classes, problem, response) for problem in problems)
    curves = (ClassCurves.from_histogram(item, response == "predict_proba") for item in histograms)
    return dict(zip(classes[positives].tolist(), curves, strict=True))


def compute_confusion_matrix(is_weighted: bool) -> FitGenerator[tuple[Array, Array]]:
    """Return the sorted labels that are true or predicted, and the matrix of their counts."""
    confusion = yield CONFUSION
    labels, indices = np.unique(
        confusion.labels.to_numpy(zero_copy_only=False), return_inverse=True
    )
    matrix = np.zeros((len(labels), len(labels)), np.float64 if is_weighted else np.int64)
    matrix[indices[confusion.true], indices[confusion.predicted]] = confusion.weights
    is_used = np.isin(
        np.arange(len(labels)), indices[np.append(confusion.true, confusion.predicted)]
    )
    return labels[is_used], matrix[np.ix_(is_used, is_used)]


def sample_predictions() -> FitGenerator[tuple[Array, Array]]:
    """Return the true and the predicted values of a uniform sample, with a column per target."""
    rows = (yield replace(sample_rows(_RESIDUAL_ROWS, 0), view="predict")).rows
    return features.to_numeric_matrix(rows.target), features.to_numeric_matrix(rows.X)
