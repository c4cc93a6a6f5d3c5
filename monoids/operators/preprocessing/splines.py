"""The operator for SplineTransformer."""

import math
from functools import partial
from typing import Any

import numpy as np
from scipy.interpolate import BSpline
from sklearn.preprocessing import SplineTransformer

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.monoids.common.dummy_data import make_dummy_batch
from foldwise.monoids.operator import FitContext, Kernel, Operator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.design_matrix import FINITE_ROW_COUNT
from foldwise.monoids.summaries.min_max import MinMax
from foldwise.monoids.summaries.quantiles import compute_order_statistics


@register(SplineTransformer)
class SplineTransformerOperator(Operator):
    """The knots come from the range of each column, or from its exact quantiles."""

    convergent = True
    max_passes = 3

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        if not isinstance(estimator.knots, str):
            self.min_passes = self.max_passes = 0
            self.requires_fit = False
        elif estimator.knots == "uniform":
            self.max_passes = 1

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        fitted = self.fit_witness(context.repeat_example(max(len(context.example), 2)))
        if not self.requires_fit:
            return fitted
        checks = (FINITE_ROW_COUNT,) if fitted.handle_missing == "error" else ()
        if fitted.knots == "uniform":
            bounds, *_ = yield (AggregateRequest(_compute_bounds), *checks)
            knots = np.array([bounds.low, bounds.high])
        else:
            levels = np.linspace(0, 1, fitted.n_knots) * 100
            histograms = yield from compute_order_statistics(
                context, levels, weighted=True, extra_requests=checks
            )
            name = "compute_weighted_percentiles" if context.is_weighted else "compute_percentiles"
            missing = np.full(len(levels), np.nan)
            knots = np.column_stack(
                [getattr(h, name)(levels) if h.total else missing for h in histograms]
            )
        # The range, or the quantiles, of these rows are the knots themselves.
        return self.fit_witness(make_dummy_batch(context, knots))

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        steps = np.diff([spline.t for spline in fitted.bsplines_])
        is_uniform = (np.ptp(steps, axis=1) < 1e-10 * steps[:, 0]).all()
        is_plain = fitted.extrapolation == "constant" and not fitted.sparse_output
        if method != "transform" or not (is_uniform and is_plain and 0 < fitted.degree < 8):
            return None
        return partial(_evaluate_uniform_splines, fitted)

    def estimate_working_width(self, fitted: Any) -> int | None:
        return int(2 * fitted.n_features_out_)


def _evaluate_uniform_splines(fitted: Any, batch: Batch) -> Features:
    """Between equidistant knots, all intervals have the same `degree + 1` polynomials."""
    degree, row_count, orders = fitted.degree, len(batch), np.arange(fitted.degree + 1)
    unit = BSpline(np.arange(-degree, degree + 2), np.eye(degree + 1), degree)
    coefficients = np.column_stack([unit(0, nu=order) / math.factorial(order) for order in orders])
    powers, row_indices = np.ones((degree + 1, row_count)), np.arange(row_count)
    output: list[Array] = []
    for spline, x in zip(fitted.bsplines_, features.iter_numeric_columns(batch.X), strict=True):
        if not np.isfinite(x).all():
            return features.wrap(fitted.transform(features.to_native(batch.X)))
        low, high, interval_count = spline.t[degree], spline.t[-degree - 1], len(spline.c) - degree
        position = (np.clip(x, low, high) - low) * (interval_count / (high - low))
        intervals = np.minimum(position.astype(np.intp), interval_count - 1)
        position -= intervals
        for order in range(degree):
            np.multiply(powers[order], position, out=powers[order + 1])
        basis, indices = np.zeros((len(spline.c), row_count)), intervals * row_count + row_indices
        for offset, values in enumerate(coefficients @ powers):
            basis[offset:].ravel()[indices] = values
        output.extend(basis if fitted.include_bias else basis[:-1])
    return Table(tuple(output), tuple(range(len(output))), row_count)


def _compute_bounds(batch: Batch) -> MinMax | None:
    """Rows without weight do not count, as in scikit-learn."""
    X = batch.X if batch.weights is None else features.take(batch.X, np.flatnonzero(batch.weights))
    return MinMax.from_features(X) if X.shape[0] else None
