"""The operator for PowerTransformer.

Both methods map the signed logarithm u of a value to (exp(k u) - 1) / k. The exponent k is lambda,
except that Yeo-Johnson uses lambda - 2 for negative values.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.preprocessing import PowerTransformer

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.monoids.common.concave import maximize_concave
from foldwise.monoids.common.dummy_data import infer_float_dtype, make_dummy_batch
from foldwise.monoids.operator import Fidelity, FitContext, Kernel, Operator
from foldwise.monoids.operators.preprocessing.scalers import StandardScalerOperator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator, run_generator
from foldwise.monoids.summaries.min_max import MIN_MAX, MinMax
from foldwise.monoids.summaries.moments import Moments
from foldwise.monoids.summaries.sample import sample_rows

_SAMPLE_VALUES, _MAX_SAMPLE_ROWS = 1 << 20, 20_000
# The step of the finite differences, relative to the scale of lambda.
_DIFFERENCE_STEP = 1e-4
# SciPy keeps the transform finite for values up to this multiple of the largest one.
_SAFETY_FACTOR = 20


@dataclass(frozen=True)
class _Power:
    """The transform of each column. With `shifts`, that of u minus its shift, which cannot overflow."""

    is_box_cox: bool
    shifts: Array | None = None

    def get_logarithms(self, values: Array) -> Array:
        return np.log(values) if self.is_box_cox else np.copysign(np.log1p(np.abs(values)), values)

    def transform_logarithms(self, logarithms: Array, index: int, exponent: float) -> Array:
        shifted = logarithms if self.shifts is None else logarithms - self.shifts[index]
        output = _raise_power(shifted, exponent)
        if not self.is_box_cox and (rows := np.flatnonzero(logarithms < 0)).size:
            output[rows] = _raise_power(shifted[rows], exponent - 2)
        return output

    def transform(self, X: Features, lambdas: Array) -> Array:
        output = np.empty(X.shape, order="F")
        for index, values in enumerate(features.iter_numeric_columns(X)):
            logarithms = self.get_logarithms(values)
            output[:, index] = self.transform_logarithms(logarithms, index, lambdas[index])
        return output

    def compute_output_moments(self, batch: Batch, lambdas: Array) -> Moments:
        return Moments.from_features(self.transform(batch.X, lambdas))

    def compute_trial_moments(self, batch: Batch, trials: Array) -> tuple[Moments, ...]:
        """Return, by column, the moments of u and of its transform with each of its `trials`."""
        summaries = []
        for index, values in enumerate(features.iter_numeric_columns(batch.X)):
            logarithms = self.get_logarithms(values)
            outputs = [self.transform_logarithms(logarithms, index, item) for item in trials[index]]
            summaries.append(Moments.from_features(np.array([logarithms, *outputs]).T))
        return tuple(summaries)


@register(PowerTransformer)
class PowerTransformerOperator(Operator):
    """Newton's method maximizes each column's likelihood, usually in three passes after a sample."""

    fidelity: Fidelity = "converged"
    min_passes = 3
    max_passes = None

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        dtype = infer_float_dtype(context, accept_sparse=False)
        size = min(max(_SAMPLE_VALUES // context.width, 100), _MAX_SAMPLE_ROWS)
        bounds, sample = yield MIN_MAX, sample_rows(size, 0)
        # scikit-learn rejects an empty, constant or non-positive column for Box-Cox.
        extremes = np.array([bounds.low, (bounds.low + bounds.high) / 2, bounds.high], dtype)
        fitted = self.fit_witness(make_dummy_batch(context, extremes))
        power = _Power(fitted.method == "box-cox")
        maximize = partial(_maximize_likelihood, power, bounds, dtype)
        start = run_generator(
            maximize(np.ones(context.width)), lambda item: item.to_monoid(sample.rows)
        )
        fitted.lambdas_ = (yield from maximize(start)).astype(dtype)
        if fitted.standardize:
            options = {"lambdas": fitted.lambdas_}
            moments = yield AggregateRequest(power.compute_output_moments, options)
            example = Batch(np.eye(2, context.width, dtype=dtype), np.arange(2))
            generator = StandardScalerOperator(fitted._scaler).learn(
                replace(context, example=example)
            )
            fitted._scaler = run_generator(generator, lambda _: moments)
        return fitted

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        return partial(self._transform, fitted) if fitted.lambdas_.dtype == np.float64 else None

    def _transform(self, fitted: Any, batch: Batch) -> Features:
        bounds = MinMax.from_features(batch.X)  # raises for an infinite value
        if (is_box_cox := fitted.method == "box-cox") and (bounds.low <= 0).any():
            return self.apply_estimator(fitted, "transform", batch)  # raises scikit-learn's error
        output = _Power(is_box_cox).transform(batch.X, fitted.lambdas_)
        if fitted.standardize:
            output -= fitted._scaler.mean_
            output /= fitted._scaler.scale_
        return output


def _raise_power(logarithms: Array, exponent: float) -> Array:
    if abs(exponent) < np.finfo(np.float64).eps:
        return logarithms.copy()
    return np.asarray(np.expm1(exponent * logarithms) / exponent)


def _maximize_likelihood(
    power: _Power, bounds: MinMax, dtype: Any, start: Array
) -> FitGenerator[Array]:
    """Return the lambda of each column, which is 1 for a constant one."""
    low, high = power.get_logarithms(bounds.low), power.get_logarithms(bounds.high)
    is_varying = low < high
    shifts = np.where(power.is_box_cox | (low >= 0) | (high < 0), (low + high) / 2, 0)
    scale = 1 / np.where(is_varying, high - low, 1)
    offsets = _DIFFERENCE_STEP * scale[:, None] * np.array([-1, 0, 1])

    def differentiate(lambdas: Array) -> FitGenerator[tuple[Array, Array]]:
        trials = lambdas[:, None] + offsets
        lift = replace(power, shifts=shifts).compute_trial_moments
        summaries = yield AggregateRequest(lift, {"trials": trials})
        means = np.array([item.mean[0] for item in summaries])
        with np.errstate(all="ignore"):
            variances = np.array([item.variance[1:] for item in summaries])
            below, above = (-np.log(variances[:, i] / variances[:, 1]) / 2 for i in (0, 2))
            step = offsets[:, 2]
            slopes = means - shifts + (above - below) / (2 * step)
        return np.nan_to_num(slopes * is_varying), (above + below) / step**2

    limits = _get_lambda_limits(power, bounds, dtype)
    lambdas = yield from maximize_concave(differentiate, start, limits, scale)
    return np.where(is_varying, lambdas, 1.0)


def _get_lambda_limits(power: _Power, bounds: MinMax, dtype: Any) -> tuple[Array, Array]:
    """Return the range of lambda in which the transform does not overflow, as SciPy bounds it."""
    info, magnitudes = np.finfo(dtype), np.nan_to_num(np.maximum(-bounds.low, bounds.high))
    if power.is_box_cox:
        limit = np.log(info.max / 1e4) / np.abs(np.log([bounds.low, bounds.high])).max(axis=0)
        return -limit, limit
    extent = np.log1p(_SAFETY_FACTOR * np.where(magnitudes > 0, magnitudes, 1))
    low = (np.log(info.tiny) - np.log(info.eps)) / 2 / extent
    high = (np.log(info.max) + np.log(info.eps)) / 2 / extent
    has_positive, has_negative = ~(bounds.high < 0), bounds.low < 0
    return (
        np.maximum(np.where(has_positive, low, -np.inf), np.where(has_negative, 2 - high, -np.inf)),
        np.minimum(np.where(has_positive, high, np.inf), np.where(has_negative, 2 - low, np.inf)),
    )
