"""The operator for KBinsDiscretizer."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone
from sklearn.preprocessing import KBinsDiscretizer
lazy from sklearn.cluster import KMeans

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.monoids.common.dummy_data import infer_float_dtype
from foldwise.monoids.common.lloyd import CenteredPoints, run_lloyd
from foldwise.monoids.common.subsample import map_subsample
from foldwise.monoids.common.targets import require_weight
from foldwise.monoids.operator import FitContext, Kernel, Operator, suppress_warnings
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitGenerator, gather_generators
from foldwise.monoids.summaries.counts import ROW_COUNT
from foldwise.monoids.summaries.design_matrix import FINITE_ROW_COUNT
from foldwise.monoids.summaries.moments import MOMENTS, require_finite
from foldwise.monoids.summaries.quantiles import compute_order_statistics

_MIN_BIN_WIDTH = 1e-8
_ONE_BIN = (-np.inf, np.inf)
_WEIGHTED_METHODS = ("inverted_cdf", "averaged_inverted_cdf")


@register(KBinsDiscretizer)
class KBinsDiscretizerOperator(Operator):
    """It uses the same subsample as scikit-learn for a given `random_state`, or all rows. That
    takes up to three passes, or one per iteration for `strategy="kmeans"` without a subsample. If a
    splitter shuffles the training rows, the subsample is drawn from them in their original order.
    """

    max_passes = None
    uses_random_state = True
    prefetch_requests = (ROW_COUNT,)

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.max_passes = None if estimator.strategy == "kmeans" else 3

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        estimator, row_count = self.estimator, (yield ROW_COUNT).value
        is_sampled = row_count > (estimator.subsample or row_count)
        fitted = self.fit_witness(context.repeat_example(1), subsample=None)
        counts = np.broadcast_to(estimator.n_bins, context.width).astype(int)
        fit_edges = self._fit_subsample if is_sampled else self._fit_all_rows
        edges = yield from fit_edges(context, counts)
        for index, values in enumerate(edges):
            fitted.bin_edges_[index], fitted.n_bins_[index] = values, len(values) - 1
        if len(reduced := np.flatnonzero(fitted.n_bins_ < counts)):
            message = f"Features {reduced.tolist()} are constant, or lost very narrow bins."
            warnings.warn(message, stacklevel=1)
        if fitted.encode != "ordinal":
            fitted._encoder.set_params(categories=list(map(np.arange, fitted.n_bins_)))
            fitted._encoder.fit(np.zeros((1, context.width)))
        return fitted

    def _fit_subsample(self, context: FitContext, counts: Array) -> FitGenerator[list[Array]]:
        def fit_edges(index: int, values: Array) -> Any:
            binner = clone(self.estimator).set_params(n_bins=counts[index], encode="ordinal")
            with suppress_warnings():  # sorting first is faster than NumPy's selection
                return binner.fit(np.sort(values)[:, None]).bin_edges_[0]

        return (yield from map_subsample(fit_edges, self.estimator, context, FINITE_ROW_COUNT))

    def _fit_all_rows(self, context: FitContext, counts: Array) -> FitGenerator[list[Array]]:
        strategy, method = self.estimator.strategy, self.estimator.quantile_method
        is_quantile = strategy == "quantile"
        if is_quantile and context.is_weighted and method not in _WEIGHTED_METHODS:
            raise ValueError(f"quantile_method={method!r} does not work with sample weights.")
        levels = [np.linspace(0, 100, (count + 1) * is_quantile) for count in counts]
        requests = (FINITE_ROW_COUNT, *[MOMENTS] * (strategy == "kmeans"))
        histograms = yield from compute_order_statistics(
            context, levels, weighted=True, extra_requests=requests
        )
        require_weight(histograms[0].total)
        dtype = infer_float_dtype(context)
        edges = {
            index: np.linspace(dtype.type(bins.low[0]), dtype.type(bins.high[-1]), count + 1)
            for index, (bins, count) in enumerate(zip(histograms, counts, strict=True))
            if bins.low[0] < bins.high[-1]
        }
        if is_quantile:
            average = method == "averaged_inverted_cdf"
            for index in edges:
                histogram, percentiles = histograms[index], levels[index]
                if context.is_weighted:
                    edges[index] = histogram.compute_weighted_percentiles(percentiles, average)
                else:
                    edges[index] = histogram.compute_percentiles(percentiles, method, dtype)
        elif strategy == "kmeans":
            moments = yield MOMENTS
            generators = [_compute_kmeans_edges(*item, moments) for item in edges.items()]
            refined = yield from gather_generators(generators)
            edges = dict(zip(edges, refined, strict=True))
        if strategy != "uniform":
            edges = {index: _drop_narrow_bins(values) for index, values in edges.items()}
        return [edges.get(index, np.array(_ONE_BIN)) for index in range(context.width)]

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        dtype = fitted.dtype or infer_float_dtype(FitContext(example, 0))
        return partial(_assign_bins, fitted.bin_edges_, fitted.encode == "ordinal", dtype)


def _drop_narrow_bins(edges: Array) -> Array:
    """Remove edges that are within `_MIN_BIN_WIDTH` of the previous one, except the last edge."""
    return np.append(edges[:-1][np.diff(edges[:-1], prepend=-np.inf) > _MIN_BIN_WIDTH], edges[-1])


def _compute_kmeans_edges(index: int, uniform: Array, moments: Any) -> FitGenerator[Array]:
    """Return the midpoints between k-means centers that are initialized from `uniform` edges."""
    points, defaults = CenteredPoints(moments.mean[[index]], index), KMeans()
    start = (uniform[1:] + uniform[:-1])[:, None] / 2 - points.center
    tol = defaults.tol * moments.variance[index]
    centers, _ = yield from run_lloyd(points, start, tol, defaults.max_iter)
    means = np.sort(centers[:, 0]) + points.center
    midpoints = (means[1:] + means[:-1]) / 2
    return np.concatenate([uniform[:1], midpoints, uniform[-1:]])


def _assign_bins(edges: Sequence[Array], is_ordinal: bool, dtype: Any, batch: Batch) -> Features:
    codes, totals = np.empty(batch.X.shape, np.int32, order="F"), np.empty(len(edges))
    for index, column in enumerate(features.iter_numeric_columns(batch.X, dtype)):
        codes[:, index] = np.searchsorted(edges[index][1:-1], column, "right")
        totals[index] = column.sum(dtype=np.float64)
    require_finite(totals, batch.X)
    if is_ordinal:
        return codes.astype(dtype)
    starts = np.cumsum([0, *(len(values) - 1 for values in edges)], dtype=np.int32)
    indices, ends = (codes + starts[:-1]).ravel(), np.arange(0, codes.size + 1, len(edges))
    return sparse.csr_matrix((np.ones(codes.size, dtype), indices, ends), (len(batch), starts[-1]))
