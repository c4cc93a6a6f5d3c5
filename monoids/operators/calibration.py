"""The operator for CalibratedClassifierCV."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize, special
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression
from sklearn.model_selection import LeaveOneOut
from sklearn.utils.validation import has_fit_parameter

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import DataError
from foldwise.monoids.common.concave import maximize_concave
from foldwise.monoids.common.masking import mask_batch
from foldwise.monoids.common.targets import get_weights
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.meta import (
    AlignedResponse,
    MetaOperator,
    copy_input_attributes,
    encode_target,
    learn_classes,
)
from foldwise.monoids.metrics.losses import get_class_indices
from foldwise.monoids.metrics.score_histogram import (
    BinaryProblem,
    ScoreHistogram,
    request_scores,
    scan_scores,
)
from foldwise.monoids.nested import FittedPart, StepInput
from foldwise.monoids.operator import Fidelity, FitContext, Kernel
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator, gather_generators
from foldwise.monoids.summaries.counts import Sum

# scikit-learn's bound on the logarithm of the inverse temperature.
_MAX_LOG_BETA = 10.0


@register(CalibratedClassifierCV)
class CalibrationOperator(MetaOperator):
    """The folds share passes. Sigmoid calibration takes one more pass, and above 400,000 distinct
    scores it merges those with equal leading digits. Isotonic calibration is exact.
    """

    fidelity: Fidelity = "converged"

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return not isinstance(estimator.cv, LeaveOneOut) and super().accepts(estimator)

    def list_parts(self) -> Sequence[Any]:
        return [self.estimator._get_estimator()]

    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        fitted, [estimator] = clone(self.estimator), self.list_parts()
        fitted.classes_, counts = learn_classes(rows, context)
        fold_count = fitted.cv if isinstance(fitted.cv, int) else getattr(fitted.cv, "n_splits", 0)
        if counts.min() < fold_count:
            raise DataError(f"a class has {counts.min()} rows, fewer than its {fold_count} folds.")
        labels = fitted.classes_
        if fitted.method == "temperature":  # scikit-learn trains these models on class indices
            rows, labels = rows.map_metadata(partial(encode_target, labels)), np.arange(len(labels))
        method = compat.check_response_method(estimator, compat.CALIBRATION_METHODS).__name__
        calibrator = _Calibrator(fitted.method, method, labels, context.memory_limit)
        pairs = _fit_pairs(fitted, estimator, rows, calibrator)
        create_pair = partial(
            compat.CalibratedClassifier, classes=fitted.classes_, method=fitted.method
        )
        fitted.calibrated_classifiers_ = [create_pair(part.estimator, item) for part, item in pairs]
        copy_input_attributes(fitted.calibrated_classifiers_[0].estimator, fitted)
        return fitted


def _fit_pairs(
    fitted: Any, estimator: Any, rows: StepInput, calibrator: _Calibrator
) -> list[tuple[FittedPart, list[Any]]]:
    """Return each fitted classifier with its calibrators."""
    is_frozen, training_rows = isinstance(estimator, FrozenEstimator), rows
    if rows.example.weights is not None and not has_fit_parameter(estimator, "sample_weight"):
        training_rows = rows.map_metadata(partial(mask_batch, fields=("weights",)))
        name = type(estimator).__name__
        message = f"{name}.fit has no sample_weight, so only the calibration uses the weights."
        warnings.warn(message, stacklevel=1)
    if fitted.ensemble is True or (fitted.ensemble == "auto" and not is_frozen):
        parts = [part for [part] in training_rows.split(fitted.cv, True).fit(estimator)]
        tests = rows.split(fitted.cv, is_classifier=True).test
        inputs = [
            test.transform(calibrator.get_kernel(part))
            for test, part in zip(tests, parts, strict=True)
        ]
    else:
        parts = training_rows.fit(estimator)
        kernel, out_of_fold = calibrator.get_kernel(parts[0]), None
        if not is_frozen:
            folds = training_rows.split(fitted.cv, is_classifier=True)
            kernels = [calibrator.get_kernel(part, True) for [part] in folds.fit(estimator)]
            out_of_fold = folds.combine_kernels(kernels)
        inputs = [rows.transform(kernel, out_of_fold)]
    generators = (calibrator.learn(part.estimator.classes_, len(parts)) for part in parts)
    return list(zip(parts, rows.run_together(zip(inputs, generators, strict=True)), strict=True))


@dataclass(frozen=True)
class _Calibrator:
    """Calibration by `method` of the classifiers' `response`. The target has the values `labels`."""

    method: str
    response: str
    labels: Array
    memory_limit: int

    def get_kernel(self, part: FittedPart, is_aligned: bool = False) -> Kernel:
        response = AlignedResponse(part, self.response, self.labels if is_aligned else None)
        return partial(_compute_logits, response, self.method)

    def learn(self, classes: Array, model_count: int) -> FitGenerator[list[Any]]:
        """Return the calibrators for the logits of a classifier that has `classes`."""
        if self.method == "temperature":
            return [(yield from _learn_temperature(self.labels))]
        indices = np.searchsorted(self.labels, classes).tolist()
        problems = [BinaryProblem(index, column) for column, index in enumerate(indices)]
        if len(classes) == 2:
            problems = [BinaryProblem(1 if len(self.labels) == 2 else indices[0], 0)]
        requests = (request_scores(self.labels, problem, "input") for problem in problems)
        limit = self.memory_limit // len(problems) // model_count
        learn = _learn_sigmoid if self.method == "sigmoid" else partial(_learn_isotonic, limit)
        return (yield from gather_generators(list(map(learn, requests))))


def _compute_logits(response: AlignedResponse, method: str, batch: Batch) -> Array:
    values = features.to_numpy(response(batch))
    return np.asarray(compat.convert_to_logits(values, response.method, method))


def _learn_sigmoid(request: AggregateRequest) -> FitGenerator[Any]:
    histogram = yield request
    weights, scores = histogram.totals[:2].ravel(), histogram.get_scores()
    is_positive, is_used = np.arange(len(weights)) < len(scores), weights > 0
    rows = np.tile(scores, 2), is_positive.astype(np.int64), weights
    return compat.SigmoidCalibration().fit(*(values[is_used] for values in rows))


@dataclass
class _Pools:
    """Runs of descending scores with one calibrated value, by the pool-adjacent-violators method."""

    #: The highest score, lowest score, mean target and weight of each pool.
    table: Array = field(default_factory=lambda: np.empty((4, 0)))

    def add_scores(self, histogram: ScoreHistogram) -> None:
        weights, scores = histogram.totals[:2].sum(axis=0), histogram.get_scores()
        with np.errstate(invalid="ignore"):
            added = np.array([scores, scores, histogram.totals[0] / weights, weights])
        high, low, means, weights = np.hstack([self.table, added[:, weights > 0]])
        if len(weights):
            result = optimize.isotonic_regression(means, weights=weights, increasing=False)
            starts, ends = result.blocks[:-1], result.blocks[1:] - 1
            self.table = np.array([high[starts], low[ends], result.x[starts], result.weights])


def _learn_isotonic(memory_limit: int, request: AggregateRequest) -> FitGenerator[Any]:
    yield from scan_scores(request, (pools := _Pools()).add_scores, memory_limit)
    scores, means = pools.table[:2].ravel(), np.tile(pools.table[2], 2)
    return IsotonicRegression(out_of_bounds="clip").fit(scores, means)


def _learn_temperature(labels: Array) -> FitGenerator[Any]:
    def differentiate(log_beta: Array) -> FitGenerator[tuple[Array, Array]]:
        beta = float(np.exp(log_beta[0]))
        request = AggregateRequest(_sum_derivatives, {"labels": labels, "beta": beta})
        slope, variance = (yield request).value
        # The loss is convex in beta. This curvature is exact at the optimum, and negative anywhere.
        return np.array([slope]), np.array([-beta * variance - abs(slope)])

    bounds = np.array([-_MAX_LOG_BETA]), np.array([_MAX_LOG_BETA])
    [log_beta] = yield from maximize_concave(differentiate, np.zeros(1), bounds, np.ones(1))
    calibrator = compat.TemperatureScaling()
    calibrator.beta_ = np.exp(log_beta)
    return calibrator


def _sum_derivatives(batch: Batch, labels: Array, beta: float) -> Sum:
    """Return the slope of the log-likelihood in `beta`, and minus its second derivative."""
    logits = features.to_numeric_matrix(batch.X)
    logits = np.hstack([-logits, logits]) if logits.shape[1] == 1 else logits
    probabilities = special.softmax(beta * logits, axis=1)
    deviations = logits - np.vecdot(probabilities, logits)[:, None]
    slopes = deviations[np.arange(len(batch)), get_class_indices(batch, labels)]
    return Sum(np.array([slopes, np.vecdot(probabilities, deviations**2)]) @ get_weights(batch))
