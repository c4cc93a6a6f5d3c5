"""Operators for StandardScaler, MinMaxScaler and MaxAbsScaler."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.monoids.common.dummy_data import make_dummy_batch
from foldwise.monoids.common.targets import require_weight
from foldwise.monoids.operator import AlgebraRole, FitContext, Kernel, Operator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitGenerator
from foldwise.monoids.summaries.counts import WEIGHTED_ROW_COUNT
from foldwise.monoids.summaries.min_max import MIN_MAX
from foldwise.monoids.summaries.moments import MOMENTS, WEIGHTED_MOMENTS

type ColumnOperations = Sequence[tuple[np.ufunc, Array]]


class ScalerOperator(Operator):
    """Base class for steps that shift and scale each column."""

    convergent = True
    algebra: AlgebraRole = "affine"

    def list_operations(self, fitted: Any) -> ColumnOperations:
        """Return scikit-learn's operations in order, each with one operand per column."""
        raise NotImplementedError

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        if features.is_sparse(example.X):
            return None
        dtype = features.to_table(self.apply_estimator(fitted, method, example)).columns[0].dtype
        steps = [(ufunc, values.astype(dtype)) for ufunc, values in self.list_operations(fitted)]
        return partial(_scale_columns, steps, dtype) if steps else None


@register(StandardScaler)
class StandardScalerOperator(ScalerOperator):
    def learn(self, context: FitContext) -> FitGenerator[Any]:
        fitted = self.fit_witness(context.example)
        moments = yield WEIGHTED_MOMENTS if context.is_weighted else MOMENTS
        if not moments.weight.any():  # also true if all values are missing
            require_weight((yield WEIGHTED_ROW_COUNT).value)
        counts = moments.weight.astype(np.asarray(fitted.n_samples_seen_).dtype)
        fitted.n_samples_seen_ = counts[0] if np.ptp(counts) == 0 else counts
        if fitted.mean_ is not None:
            fitted.mean_ = moments.mean_or_nan
        if fitted.with_std:
            # scikit-learn treats a variance below this rounding error bound as zero.
            error = moments.weight * np.finfo(np.float64).eps
            fitted.var_ = moments.variance
            is_constant = fitted.var_ <= error * fitted.var_ + (error * fitted.mean_) ** 2
            fitted.scale_ = np.where(is_constant, 1.0, np.sqrt(fitted.var_))
        return fitted

    def list_operations(self, fitted: Any) -> ColumnOperations:
        centering = [(np.subtract, fitted.mean_)] * fitted.with_mean
        return centering + [(np.divide, fitted.scale_)] * fitted.with_std


class RangeScalerOperator(ScalerOperator):
    """Base class for scalers that depend only on each column's minimum and maximum."""

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.algebra = None if estimator.clip else "affine"

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        dtype = self.fit_witness(context.example).scale_.dtype
        min_max = yield MIN_MAX
        values = np.array([min_max.low, min_max.high], dtype)
        fitted = self.fit_witness(make_dummy_batch(context, values))
        fitted.n_samples_seen_ = min_max.rows
        return fitted


@register(MinMaxScaler)
class MinMaxScalerOperator(RangeScalerOperator):
    def list_operations(self, fitted: Any) -> ColumnOperations:
        low, high = (np.full_like(fitted.min_, bound) for bound in fitted.feature_range)
        clip = [(np.maximum, low), (np.minimum, high)] * fitted.clip
        return [(np.multiply, fitted.scale_), (np.add, fitted.min_), *clip]


@register(MaxAbsScaler)
class MaxAbsScalerOperator(RangeScalerOperator):
    def list_operations(self, fitted: Any) -> ColumnOperations:
        ones = np.ones_like(fitted.scale_)
        clip = [(np.maximum, -ones), (np.minimum, ones)] * fitted.clip
        return [(np.divide, fitted.scale_), *clip]


def _scale_columns(steps: ColumnOperations, dtype: Any, batch: Batch) -> Features:
    scaled = np.empty(batch.X.shape, dtype, order="F")
    for chunk, panel in features.iter_column_chunks(batch.X, dtype):
        for operation, values in steps:
            panel = operation(panel, values[chunk, None], out=scaled.T[chunk])
    return scaled
