"""Operators for SimpleImputer."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.impute import SimpleImputer

from foldwise.backends.columnar import columns, features, mixed_types
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import NAN, NONE, Array, Column, DictionaryColumn
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.monoids.compat.sklearn import safe_min
from foldwise.monoids.operator import FitContext, Kernel, Operator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries import missing_counts
from foldwise.monoids.summaries.counts import VALUE_COUNTS, ValueCounts
from foldwise.monoids.summaries.missing_counts import get_missing_mask, is_nan, match_marker
from foldwise.monoids.summaries.moments import MOMENTS, Moments
from foldwise.monoids.summaries.quantiles import compute_order_statistics

#: A mask of the columns that have a non-missing value, and each column's statistic.
type Statistics = tuple[Array, Array]


@register(SimpleImputer)
class SimpleImputerOperator(Operator):
    """Covers the strategies `"mean"`, `"most_frequent"` and `"constant"`."""

    convergent = True

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.marker = estimator.missing_values
        self.algebra = "affine" if is_nan(self.marker) else None

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return estimator.strategy in ("mean", "most_frequent", "constant")

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        fitted = self.fit_witness(context.example)
        has_values, statistics = yield from self.compute_statistics(fitted, context)
        if fitted.strategy != "constant" or not fitted.keep_empty_features:
            statistics[~has_values] = 0 if fitted.keep_empty_features else np.nan
        fitted.statistics_ = statistics
        if fitted.add_indicator:
            counts = yield missing_counts.request_missing_counts(self.marker)
            fitted.indicator_.features_ = np.flatnonzero(counts.missing_counts)
        return fitted

    def _send_request(self, request: AggregateRequest) -> FitGenerator[Any]:
        """Return the summary for `request`. The indicator's missing counts share the same pass."""
        extra = (missing_counts.request_missing_counts(self.marker),) * self.estimator.add_indicator
        return (yield (request, *extra))[0]

    def compute_statistics(self, fitted: Any, context: FitContext) -> FitGenerator[Statistics]:
        """Request the summary that the strategy needs, and return the statistics."""
        dtype = fitted.statistics_.dtype
        if fitted.strategy == "mean":
            observed = AggregateRequest(_compute_observed_moments, {"marker": self.marker})
            moments = yield from self._send_request(MOMENTS if is_nan(self.marker) else observed)
            return moments.weight > 0, moments.mean.astype(dtype)
        if fitted.strategy == "most_frequent":
            summaries = yield from self._send_request(VALUE_COUNTS)
            results = (_find_mode(counts, self.marker) for counts in summaries)
            has_values, modes = zip(*results, strict=True)
            return np.array(has_values), np.array(modes, dtype)
        counts = yield missing_counts.request_missing_counts(self.marker)
        default = "missing_value" if fitted._fill_dtype.kind == "O" else 0
        fill = default if fitted.fill_value is None else fitted.fill_value
        return counts.missing_counts < counts.rows, np.full(context.width, fill, dtype)

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        if features.is_sparse(example.X):
            return None
        selected = np.flatnonzero(~pd.isna(fitted.statistics_) | fitted.keep_empty_features)
        fills = fitted.statistics_[selected].astype(fitted._fill_dtype)
        indicated = fitted.indicator_.features_ if fitted.add_indicator else ()
        return partial(self._impute, fitted, selected, fills, indicated)

    def _impute(
        self, fitted: Any, selected: Array, fills: Array, indicated: Any, batch: Batch
    ) -> Features:
        table = features.to_table(batch.X)
        try:
            filled = _fill_table(table.take_columns(selected), self.marker, fills)
        except TypeError, ValueError, NotImplementedError:  # such as a number among strings
            return self.apply_estimator(fitted, "transform", batch)
        filled += [get_missing_mask(table.columns[index], self.marker) for index in indicated]
        return replace(table, columns=tuple(filled), names=tuple(range(len(filled))))


@register(SimpleImputer)
class MedianImputerOperator(SimpleImputerOperator):
    """With `strategy="median"`, it computes the exact median, usually in two passes."""

    max_passes = 3

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return bool(estimator.strategy == "median")

    def compute_statistics(self, fitted: Any, context: FitContext) -> FitGenerator[Statistics]:
        requests = (missing_counts.request_missing_counts(self.marker),) * fitted.add_indicator
        histograms = yield from compute_order_statistics(
            context, 50, marker=self.marker, extra_requests=requests
        )
        values = [column.compute_weighted_percentiles(50, average=True) for column in histograms]
        medians = np.array(values)
        return ~np.isnan(medians), medians.astype(fitted.statistics_.dtype)


def _compute_observed_moments(batch: Batch, marker: Any) -> Moments:
    return Moments.from_features(missing_counts.replace_marker(batch.X, marker))


def _find_mode(counts: ValueCounts, marker: Any) -> tuple[bool, Any]:
    """Return whether any value is present, and the smallest of the most frequent values."""
    if mixed_types.is_mixed(counts.values):
        values, frequency = mixed_types.decode(counts.values), counts.counts[:-2]
        frequency = np.where(match_marker(values, marker), 0, frequency)
        return True, safe_min(values[frequency == frequency.max()].tolist())
    values, frequency = counts.to_sorted()
    frequency = np.where(match_marker(values, marker), 0, frequency)
    return bool(frequency.any()), values[np.argmax(frequency)]


def _fill_table(table: Table, marker: Any, fills: Array) -> list[Column]:
    """Impute every column. Input that scikit-learn treats as float64 is filled in blocks."""
    dtypes = {array.dtype if isinstance(array, np.ndarray) else object for array in table.columns}
    if not (dtypes and np.result_type(*dtypes) == fills.dtype == np.float64):
        pairs = zip(table.columns, fills, strict=True)
        return [_fill_column(column, marker, fill) for column, fill in pairs]
    filled: list[Column] = []
    for chunk, panel in features.iter_column_chunks(table):
        if len(missing := np.flatnonzero(match_marker(panel, marker))):
            panel = panel.copy()
            panel.put(missing, fills[chunk][missing // table.row_count])
        filled.extend(panel)
    return filled


def _fill_column(column: Column, marker: Any, fill: Any) -> Column:
    if not isinstance(column, np.ndarray):
        if not isinstance(fill, np.number):
            return _fill_dictionary_column(columns.dictionary_encode(column), marker, fill)
        column = columns.to_numpy(column, np.float64)
    if column.dtype.kind != "f" and is_nan(marker):
        return column
    if not len(missing := get_missing_mask(column, marker).nonzero()[0]):
        return column
    if not isinstance(fill, int | float | np.number):
        raise TypeError
    filled = column.astype(np.result_type(column, fill))
    filled[missing] = fill
    return filled


def _fill_dictionary_column(column: DictionaryColumn, marker: Any, fill: Any) -> DictionaryColumn:
    """Impute a dictionary-encoded column by remapping its codes, without copying the strings."""
    values = column.values
    missing = match_marker(column.get_dictionary(), marker) if not is_nan(marker) else NAN
    if fill is None:
        code = NONE
    elif (code := pc.index(values, pa.scalar(fill, values.type)).as_py()) < 0:
        values, code = pa.concat_arrays([values, pa.array([fill], values.type)]), len(values)
    codes = np.append(np.arange(len(column.values)), (NONE, NAN)).astype(np.int32)
    codes[missing] = code
    return DictionaryColumn(codes[column.codes], values, "object")
