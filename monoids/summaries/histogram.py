"""An adaptive histogram that is exact while the distinct values do not exceed its capacity."""

from typing import Any, Self

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.monoid import Monoid

# The (alpha, beta) plotting positions of Hyndman and Fan's continuous quantile estimators.
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "averaged_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}


class Histogram(Monoid):
    """Bins in ascending order, each with its minimum, maximum and weight.

    Values share a bin if they differ only in their last `shift` bits, and `shift` is the smallest
    that leaves at most `capacity` bins. The bins therefore do not depend on the order of the
    values, empty ranges use no memory, and an outlier uses one bin.
    """

    capacity: int
    shift: int
    low: Array
    high: Array
    weights: Array

    @classmethod
    def from_values(cls, values: Array, weights: Array | None, capacity: int) -> Self:
        """Build a histogram of `values`, excluding NaN and values of zero weight."""
        if weights is None:
            values = np.sort(values)
        else:
            order = np.flatnonzero(weights)
            order = order[np.argsort(values[order])]
            values, weights = values[order], weights[order]
        present = slice(np.searchsorted(values, np.nan))
        values = values[present]
        values[np.searchsorted(values, 0.0) : np.searchsorted(values, 0.0, "right")] = 0  # not -0.0
        shift, starts = find_bins(values, capacity, 0)
        ends = np.append(starts, len(values))[1:]
        weights = ends - starts if weights is None else np.add.reduceat(weights[present], starts)
        return cls(capacity, shift, values[starts], values[ends - 1], weights)

    def combine(self, other: Self) -> Self:
        merged = self._concatenate(other)
        shift, starts = find_bins(merged.low, self.capacity, max(self.shift, other.shift))
        return merged._merge_bins(starts, shift)

    def get_ranges(self, bins: Array) -> Array:
        """Return the half-open range of values of each of `bins`, as a row of (start, stop)."""
        return np.column_stack([self.low[bins], np.nextafter(self.high[bins], np.inf)])

    def replace_bins(self, bins: Array, refined: Self) -> Self:
        """Replace `bins` by the bins of `refined`. The result is for lookups, not for `combine`."""
        low, high, weights = (np.delete(array, bins) for array in self._parts)
        return type(self)(self.capacity, self.shift, low, high, weights)._concatenate(refined)

    def merge_other_bins(self, selected: Array) -> Self:
        """Merge adjacent bins that are not `selected`. The result is only for lookups."""
        starts = np.unique(np.concatenate([[0], selected, selected + 1]))
        return self._merge_bins(starts[starts < len(self.low)], self.shift)

    @property
    def total(self) -> Any:
        """The number of values, or their total weight."""
        return self.weights.sum()

    def compute_percentiles(
        self, levels: Any, method: str = "linear", dtype: Any = np.float64
    ) -> Array:
        """Return `numpy.nanpercentile` of the values as `dtype`, with identical rounding."""
        quantiles, count = np.asarray(levels) / 100, int(self.total)
        if not count:
            return np.full(quantiles.shape, np.nan)
        if method == "linear":
            position = (count - 1) * quantiles
        elif method == "inverted_cdf":
            position = np.ceil(count * quantiles - 1)
        elif method == "closest_observation":
            position = np.rint(count * quantiles) - 1
        else:
            first, last = _PLOTTING_POSITIONS[method]
            position = count * quantiles + (first + quantiles * (1 - first - last)) - 1
        before = np.floor(position)
        fraction = position - before
        if method == "averaged_inverted_cdf":
            fraction = np.where(fraction == 0, 0.5, 1.0)
        low, high = (self._get_values(rank, "right").astype(dtype) for rank in (before, before + 1))
        delta = high - low
        values = np.where(fraction < 0.5, low + delta * fraction, high - delta * (1 - fraction))
        return np.asarray(values)

    def compute_weighted_percentiles(self, levels: Any, average: bool = False) -> Array:
        """Return the smallest values whose cumulative weight reaches `levels`, as scikit-learn does.

        With `average`, a value that reaches a level exactly is averaged with the next value.
        """
        if not len(self.low):
            return np.full(np.shape(levels), np.nan)
        ranks = np.asarray(levels) / 100 * np.cumsum(self.weights)[-1]
        lower = self._get_values(ranks, "left")
        if not average:
            return lower
        return np.asarray((lower + self._get_values(ranks + np.finfo(np.float64).eps, "right")) / 2)

    def _get_values(self, ranks: Array, side: Any) -> Array:
        bins = np.searchsorted(np.cumsum(self.weights), ranks, side)
        return np.asarray(self.low.take(bins, mode="clip"))

    @property
    def _parts(self) -> tuple[Array, Array, Array]:
        return self.low, self.high, self.weights

    def _concatenate(self, other: Self) -> Self:
        low, high, weights = map(np.append, self._parts, other._parts, strict=True)
        order = np.argsort(low, kind="stable")
        return type(self)(self.capacity, self.shift, low[order], high[order], weights[order])

    def _merge_bins(self, starts: Array, shift: int) -> Self:
        high = np.maximum.reduceat(self.high, starts)
        weights = np.add.reduceat(self.weights, starts)
        return type(self)(self.capacity, shift, self.low[starts], high, weights)


def find_bins(ascending: Array, capacity: int, shift: int) -> tuple[int, Array]:
    """Return the smallest shift >= `shift` that leaves at most `capacity` bins, and their starts."""
    bits = ascending.view(np.uint64)
    changes = bits[1:] ^ bits[:-1]
    breaks = changes >= 1 << shift
    if np.count_nonzero(breaks) >= capacity:
        # Adjacent values stay distinct only if the highest bit in which they differ is retained.
        shift = int(np.partition(changes, -capacity)[-capacity]).bit_length()
        breaks = changes >= 1 << shift
    return shift, np.append(0, np.flatnonzero(breaks) + 1)[: len(ascending)]
