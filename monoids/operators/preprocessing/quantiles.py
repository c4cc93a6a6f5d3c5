"""Operators for RobustScaler and QuantileTransformer."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import stats
from sklearn.preprocessing import QuantileTransformer, RobustScaler
from sklearn.utils import check_random_state

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.backends.errors import DataError
from foldwise.monoids.common.dummy_data import infer_float_dtype
from foldwise.monoids.common.subsample import map_subsample
from foldwise.monoids.common.targets import require_weight
from foldwise.monoids.operator import FitContext, Kernel, Operator
from foldwise.monoids.operators.preprocessing.scalers import ColumnOperations, ScalerOperator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import ROW_COUNT, ListMonoid, Sum
from foldwise.monoids.summaries.histogram import Histogram
from foldwise.monoids.summaries.min_max import MIN_MAX
from foldwise.monoids.summaries.quantiles import compute_order_statistics
from foldwise.monoids.summaries.random_indices import ChunkTotals, draw_permutation_prefix

_METHOD = "averaged_inverted_cdf"


@register(RobustScaler)
class RobustScalerOperator(ScalerOperator):
    """It computes exact medians and quantiles, usually in two passes."""

    max_passes = 3

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        fitted, dtype = self.fit_witness(context.example), infer_float_dtype(context)
        bounds = np.array(fitted.quantile_range, np.float64)
        histograms = yield from compute_order_statistics(context, np.append(bounds, 50))
        if fitted.with_centering:
            medians = [histogram.compute_percentiles(50) for histogram in histograms]
            fitted.center_ = np.array(medians, dtype)
        if fitted.with_scaling:
            ends = [histogram.compute_percentiles(bounds, dtype=dtype) for histogram in histograms]
            ranges = np.ptp(ends, axis=1)
            fitted.scale_ = np.where(ranges < 10 * np.finfo(ranges.dtype).eps, 1.0, ranges)
            if fitted.unit_variance:
                fitted.scale_ /= np.ptp(stats.norm.ppf(bounds / 100))
        return fitted

    def list_operations(self, fitted: Any) -> ColumnOperations:
        centering = [(np.subtract, fitted.center_)] * fitted.with_centering
        return centering + [(np.divide, fitted.scale_)] * fitted.with_scaling


@register(QuantileTransformer)
class QuantileTransformerOperator(Operator):
    """It uses the same subsample as scikit-learn for a given `random_state`, or all rows. If a
    splitter shuffles the training rows, the subsample is drawn from them in their original order.
    Sample weights are not supported for sparse input.
    """

    max_passes = 4
    convergent = True
    uses_random_state = True
    prefetch_requests = (ROW_COUNT,)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        fitted, row_count = self.fit_witness(context.example), (yield ROW_COUNT).value
        levels, size = fitted.references_ * 100, min(fitted.subsample or row_count, row_count)
        dtype = infer_float_dtype(context)

        def compute_quantiles(column: Histogram | Array) -> Array:
            """Return one column's quantiles. NumPy is far slower for this many levels."""
            if not isinstance(column, Histogram):
                column = Histogram.from_values(column.astype(np.float64), None, len(column))
            return column.compute_percentiles(levels, _METHOD, dtype)

        if context.is_sparse:
            summaries = yield from self._summarize_sparse(context, levels, row_count, size)
            quantiles = list(map(compute_quantiles, summaries))
            if fitted.ignore_implicit_zeros:
                quantiles = list(map(np.nan_to_num, quantiles))
        elif size < row_count:
            quantiles = yield from map_subsample(
                lambda _, values: compute_quantiles(values), self.estimator, context, check=MIN_MAX
            )
        elif context.is_weighted:
            histograms = yield from compute_order_statistics(context, levels, weighted=True)
            require_weight(max(histogram.total for histogram in histograms))
            quantiles = [
                column.compute_weighted_percentiles(levels, average=True).astype(dtype)
                for column in histograms
            ]
        else:
            histograms = yield from compute_order_statistics(context, levels)
            quantiles = list(map(compute_quantiles, histograms))
        fitted.quantiles_ = np.transpose(quantiles)
        return fitted

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        if features.is_sparse(example.X):
            return None
        return partial(self._transform, fitted, infer_float_dtype(FitContext(example, 0)))

    def _transform(self, fitted: Any, dtype: Any, batch: Batch) -> Features:
        """Run scikit-learn's interpolation on sorted values, which is many times faster."""
        output = np.empty(batch.X.shape, dtype, order="F")
        for index, column in enumerate(features.iter_numeric_columns(batch.X, dtype)):
            if np.isinf(column).any():
                # raises scikit-learn's error
                return self.apply_estimator(fitted, "transform", batch)
            order = np.argsort(np.fmin(column, np.inf))  # NaN disables NumPy's fast sort
            quantiles = fitted.quantiles_[:, index]
            output[:, index][order] = fitted._transform_col(column[order], quantiles, False)
        return output

    def _summarize_sparse(
        self, context: FitContext, levels: Array, row_count: int, size: int
    ) -> FitGenerator[Sequence[Histogram | Array]]:
        """Return each column's histogram, or its sample if it has over `size` stored values."""
        has_zeros = not self.estimator.ignore_implicit_zeros
        count_request = AggregateRequest(_count_stored)
        histograms = yield from compute_order_statistics(
            context, levels, implicit_zeros=has_zeros, extra_requests=(count_request,)
        )
        if has_zeros and any(histogram.low.min(initial=0) < 0 for histogram in histograms):
            raise DataError("its sparse input has negative values, which it does not accept.")
        stored = (yield count_request).value
        if not len(sampled := np.flatnonzero(stored > size)):
            return histograms
        totals = yield AggregateRequest(_measure_stored, {"columns": sampled}, ordered=True)
        rng = check_random_state(self.estimator.random_state)
        indices = []
        for count in stored[sampled].tolist():
            sample_size = size * count // row_count if has_zeros else size
            indices.append(np.sort(draw_permutation_prefix(rng, count, sample_size)))
        options = {"columns": sampled, "totals": totals, "indices": indices}
        selections = yield AggregateRequest(_select_stored, options, ordered=True)
        summaries: list[Histogram | Array] = list(histograms)
        for index, selection in zip(sampled, selections, strict=True):
            values = np.concatenate(selection.items)
            summaries[index] = np.pad(values, (0, size - len(values)))
        return summaries


def _count_stored(batch: Batch) -> Sum:
    return Sum(features.to_numeric_matrix(batch.X).getnnz(axis=0).astype(np.int64))


def _measure_stored(batch: Batch, columns: Array) -> ChunkTotals:
    return ChunkTotals.from_batch(batch, _count_stored(batch).value[columns])


def _select_stored(
    batch: Batch, columns: Array, totals: ChunkTotals, indices: Sequence[Array]
) -> tuple[ListMonoid, ...]:
    matrix = features.to_numeric_matrix(batch.X)[:, columns].tocsc()
    selections = (
        matrix.data[start:end][totals[column].get_batch_offsets(batch, indices[column])]
        for column, (start, end) in enumerate(pairwise(matrix.indptr))
    )
    return tuple(ListMonoid((values,)) for values in selections)
