"""Exact order statistics in bounded memory, by refining the histogram bins near each quantile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.operator import FitContext
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.histogram import Histogram
from foldwise.monoids.summaries.missing_counts import is_nan, replace_marker
from foldwise.monoids.summaries.moments import require_finite

# Bin counts summed over all columns. The first pass uses few, because every batch fills them.
_FIRST_PASS_BINS, _MIN_BINS, _MAX_BINS = 1 << 17, 1 << 17, 1 << 21
_FIRST_CAPACITY = 4096
# A refined bin is split into at least this many bins, which guarantees progress in each pass.
_MIN_SPLITS = 32
# A bin takes 24 bytes, and merging makes several copies of it.
_BYTES_PER_BIN = 256
# Up to this many ranges, direct comparisons are faster than a binary search.
_MAX_SCANNED_RANGES = 12


@dataclass(frozen=True)
class _ValueSelector:
    """Selects the values of a batch whose order statistics are computed."""

    target: bool = False
    weighted: bool = False
    marker: Any = np.nan
    implicit_zeros: bool = True

    def iter_columns(self, batch: Batch) -> Iterator[tuple[Array, Array | None]]:
        """Yield each column's values and weights. Implicit zeros become one weighted value."""
        X = batch.target if self.target else batch.X
        weights = batch.weights if self.weighted else None
        X = X if is_nan(self.marker) else replace_marker(X, self.marker)
        if not features.is_sparse(X):
            yield from ((column, weights) for column in features.iter_numeric_columns(X))
            return
        matrix = features.to_numeric_matrix(X).tocsc()
        weights = np.ones(len(batch), np.int64) if weights is None else weights
        total = weights.sum()
        for start, end in pairwise(matrix.indptr):
            stored = weights[matrix.indices[start:end]]
            zeros = (total - stored.sum()) * (self.implicit_zeros and end - start < len(batch))
            yield np.append(matrix.data[start:end], 0.0), np.append(stored, zeros)


def compute_order_statistics(
    context: FitContext,
    levels: Any,
    *,
    target: bool = False,
    weighted: bool = False,
    marker: Any = np.nan,
    implicit_zeros: bool = True,
    extra_requests: tuple[AggregateRequest, ...] = (),
) -> FitGenerator[list[Histogram]]:
    """Return one histogram per input or `target` column that is exact near `levels`.

    `levels` are percentages: one array for all columns, or a list with one array per column. Call
    `compute_percentiles` or, if `weighted`, `compute_weighted_percentiles` at those levels;
    `total`, `low[0]` and `high[-1]` are also exact. NaN and values equal to `marker` are excluded.
    `extra_requests` share the first pass, so their results are cached for later.

    Columns with up to a few thousand distinct values take one pass, and most others take two.
    """
    weighted = weighted and context.is_weighted
    values = _ValueSelector(target, weighted, marker, implicit_zeros)
    width = context.example.target.shape[1] if target else context.width
    column_levels = levels if isinstance(levels, list) and np.ndim(levels[0]) else [levels] * width
    # The rounding of weight sums depends on the bins, so those must not depend on the memory limit.
    budget_bins = 0 if weighted else 1 << (context.memory_limit // _BYTES_PER_BIN // 2).bit_length()
    max_bins = int(np.clip(budget_bins, _MIN_BINS, _MAX_BINS))
    capacity = int(np.clip(_FIRST_PASS_BINS // width, _MIN_SPLITS, _FIRST_CAPACITY))
    # With many levels and few bins, nearly every bin would need refinement.
    capacity = max(capacity, min(_MIN_SPLITS * max(map(np.size, column_levels)), max_bins // width))
    options: dict[str, Any] = {"values": values, "capacity": capacity}
    first = AggregateRequest(_lift_histograms, options, "source" if target else "input")
    histograms = list((yield (first, *extra_requests))[0])
    while True:
        inexact_bins: list[Array] = []
        for index, percents in enumerate(column_levels):
            nearby = _find_nearby_bins(histograms[index], percents, weighted)
            histograms[index] = histogram = histograms[index].merge_other_bins(nearby)
            nearby = _find_nearby_bins(histogram, percents, weighted)
            is_inexact: Array = histogram.low[nearby] < histogram.high[nearby]
            inexact_bins.append(nearby[is_inexact])
        if not (pending := [index for index, bins in enumerate(inexact_bins) if len(bins)]):
            return histograms
        ranges = list(map(Histogram.get_ranges, histograms, inexact_bins, strict=True))
        options = {"values": values, "capacity": max_bins // len(pending), "ranges": ranges}
        refined = yield AggregateRequest(_lift_refinements, options, first.view)
        for index in pending:
            histograms[index] = histograms[index].replace_bins(inexact_bins[index], refined[index])


def _find_nearby_bins(histogram: Histogram, levels: Any, weighted: bool) -> Array:
    """Return the bins that any percentile method may read for `levels`."""
    if not len(histogram.low):
        return np.empty(0, np.intp)
    cumulative = np.cumsum(histogram.weights)
    ranks = np.ravel(levels) / 100 * cumulative[-1]
    margins = cumulative[-1] * np.array([-1e-12, 0, 1e-12]) if weighted else np.arange(-2, 3)
    bins = np.searchsorted(cumulative, ranks[:, None] + margins)
    return np.unique(np.minimum(bins, len(cumulative) - 1))


def _lift_histograms(batch: Batch, values: _ValueSelector, capacity: int) -> tuple[Histogram, ...]:
    columns = values.iter_columns(batch)
    histograms = tuple(Histogram.from_values(*column, capacity) for column in columns)
    magnitudes = np.array([np.abs([part.low, part.high]).max(initial=0) for part in histograms])
    require_finite(magnitudes, batch.target if values.target else batch.X, "an infinite value")
    return histograms


def _lift_refinements(
    batch: Batch, values: _ValueSelector, capacity: int, ranges: Sequence[Array]
) -> tuple[Histogram | None, ...]:
    return tuple(
        _summarize_ranges(*column, bounds, capacity) if len(bounds) else None
        for column, bounds in zip(values.iter_columns(batch), ranges, strict=True)
    )


def _summarize_ranges(
    values: Array, weights: Array | None, ranges: Array, capacity: int
) -> Histogram:
    """Return the histogram of the `values` that lie in any of the half-open `ranges`."""
    if len(ranges) <= _MAX_SCANNED_RANGES:
        values, inside = np.ascontiguousarray(values), np.zeros(len(values), bool)
        for low, high in ranges:
            inside |= (low <= values) & (values < high)
    elif weights is None:
        values = np.sort(values)
        lengths = np.diff(np.searchsorted(values, ranges.ravel()), prepend=0)
        inside = np.tile([False, True], len(ranges)).repeat(lengths)
    else:
        inside = np.searchsorted(ranges.ravel(), values, "right") % 2 == 1
    selected = np.flatnonzero(inside)
    capacity = max(capacity, _MIN_SPLITS * len(ranges))
    weights = None if weights is None else weights[selected]
    return Histogram.from_values(values[selected], weights, capacity)
