"""Metrics that are means or moments over rows: errors, deviances, log loss, Brier score and R²."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.exceptions import UndefinedMetricWarning

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.lookup import UNKNOWN
from foldwise.backends.errors import DataError
from foldwise.monoids.common.targets import encode_labels, get_weights, require_weight
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import LABEL_COUNTS, Sum
from foldwise.monoids.summaries.moments import Moments, require_finite

type Function = Callable[..., Any]

MEAN_LOSSES = (
    metrics.mean_absolute_error,
    metrics.mean_absolute_percentage_error,
    metrics.mean_gamma_deviance,
    metrics.mean_pinball_loss,
    metrics.mean_poisson_deviance,
    metrics.mean_squared_log_error,
    metrics.mean_tweedie_deviance,
)
SQUARED_ERRORS = (
    metrics.explained_variance_score,
    metrics.mean_squared_error,
    metrics.r2_score,
    metrics.root_mean_squared_error,
)
PROBABILITY_LOSSES = (metrics.brier_score_loss, metrics.log_loss)


def compute_mean_loss(function: Function, options: dict[str, Any]) -> FitGenerator[float]:
    request = AggregateRequest(_sum_loss, {"function": function, "options": options}, "predict")
    total, weight = (yield request).value
    require_weight(weight)
    return float(total / weight)


def compute_squared_error(function: Function) -> FitGenerator[float]:
    target, residual, row_count = yield AggregateRequest(_compute_residual_moments, view="predict")
    require_weight(target.weight)
    error = residual.variance + residual.mean**2
    if function is metrics.mean_squared_error:
        return float(error.mean())
    if function is metrics.root_mean_squared_error:
        return float(np.sqrt(error).mean())
    if function is metrics.explained_variance_score:
        error = residual.variance
    elif row_count.value < 2:
        warnings.warn("R² is not defined on one row.", UndefinedMetricWarning, stacklevel=1)
        return np.nan
    # For a constant target, the score is 1 if the predictions are exact and 0 otherwise.
    unexplained = np.divide(error, target.variance, out=np.sign(error), where=target.variance != 0)
    return float(1 - unexplained.mean())


def compute_probability_loss(
    function: Function, classes: Array, infers_positive_class: bool
) -> FitGenerator[float]:
    """Return the log loss or the Brier score.

    With `infers_positive_class`, the binary Brier score infers that class from the scored rows.
    """
    request = AggregateRequest(_sum_probability_losses, {"classes": classes}, "predict_proba")
    sums, labels = yield request, LABEL_COUNTS
    log_loss, brier, inverted_brier, weight = sums.value
    require_weight(weight)
    if function is metrics.log_loss:
        return float(log_loss / weight)
    if len(classes) != 2:
        return float(brier / weight)
    is_inverted = infers_positive_class and _is_inverted(labels.to_sorted()[0], classes)
    return float((inverted_brier if is_inverted else brier / 2) / weight)


def _is_inverted(labels: Array, classes: Array) -> bool:
    """Return whether scikit-learn scores perfect probabilities of these `labels` as all wrong.

    On rows of one class, such as only 1s of the classes 1 and 2, it may infer a different positive
    class than the one that the probabilities refer to.
    """
    return bool(metrics.brier_score_loss(labels, (labels == classes[1]).astype(np.float64)))


def get_class_indices(batch: Batch, classes: Array) -> Array:
    """Return the index of each row's label in `classes`. Raise DataError for an unknown label."""
    indices = encode_labels(batch, classes)
    if (unknown := indices == UNKNOWN).any():
        label = batch.labels.get_dictionary()[batch.labels.codes[unknown.argmax()]]
        message = f"the model has no score for the class {label!r}, which it was not trained on."
        raise DataError(message)
    return indices


def _sum_loss(batch: Batch, function: Function, options: dict[str, Any]) -> Sum:
    true, predicted = features.to_numeric_matrix(batch.target), features.to_numeric_matrix(batch.X)
    weights = get_weights(batch)
    value = function(true, predicted, sample_weight=weights, **options) if weights.any() else 0.0
    return Sum(np.array([value, 1]) * weights.sum())


def _compute_residual_moments(batch: Batch) -> tuple[Moments, Moments, Sum]:
    true = features.to_numeric_matrix(batch.target)
    residual = true - features.to_numeric_matrix(batch.X)
    require_finite(residual.sum(axis=0), batch.target)
    target, residuals = (Moments.from_features(part, batch.weights) for part in (true, residual))
    return target, residuals, Sum(len(batch))


def _sum_probability_losses(batch: Batch, classes: Array) -> Sum:
    probabilities = features.to_numpy(batch.X)
    epsilon, weights = np.finfo(probabilities.dtype).eps, get_weights(batch)
    indices = get_class_indices(batch, classes)
    p_true = probabilities[np.arange(len(batch)), indices].astype(np.float64)
    brier = np.square(probabilities, dtype=np.float64).sum(axis=1) - p_true**2 + (1 - p_true) ** 2
    log_loss = -np.log(p_true.clip(epsilon, 1 - epsilon))
    return Sum(np.array([log_loss @ weights, brier @ weights, p_true**2 @ weights, weights.sum()]))
