"""scikit-learn's split criteria, as functions of sums over rows.

The statistics of a set of rows are a column: its row count, its weight W, and a weighted sum S for
each *channel*, which is a class or a regression output. For regression, one more sum per channel
follows, which only the impurity needs. The best split has the largest total of `compute_scores`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import xlogy

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.compat.scipy import scatter_add

COUNT, WEIGHT, FIRST_CHANNEL = 0, 1, 2
EPSILON = float(np.finfo(np.float64).eps)
_MIN_WEIGHT = 1e-200


@dataclass(frozen=True)
class Criterion:
    """`class_counts` has the number of classes of each output, which is 1 for regression."""

    name: str
    class_counts: tuple[int, ...]

    @property
    def is_classifier(self) -> bool:
        return self.name not in ("squared_error", "poisson")

    @property
    def channel_count(self) -> int:
        return sum(self.class_counts)

    @property
    def channels(self) -> slice:
        return slice(FIRST_CHANNEL, FIRST_CHANNEL + self.channel_count)

    @property
    def cell_width(self) -> int:
        """An upper bound on the numbers per cell, of both a histogram and the statistics."""
        return FIRST_CHANNEL + 2 * self.channel_count

    def create_histogram(self, cell_count: int) -> Array:
        """Return zeros with one column per cell. A complex number holds two sums.

        For classes, each channel has a row of count + i * weight. For regression, the first row has
        those, and each channel has a row of its two sums.
        """
        return np.zeros((self.channel_count + (not self.is_classifier), cell_count), complex)

    def accumulate(self, histogram: Array, cells: Array, y: Array, weights: Array) -> None:
        """Add row `i` of `y` and `weights` to each of `cells[..., i]`."""
        addends = np.ones(len(y), complex)
        addends.imag = weights
        if not self.is_classifier:
            scatter_add(histogram[0], cells, addends)
        for output, values in enumerate(y.T):
            if self.is_classifier:
                starts = np.multiply(values, histogram.shape[1], dtype=np.int32)
                scatter_add(histogram[sum(self.class_counts[:output]) :], cells + starts, addends)
            else:
                addends.real = sums = values * weights
                addends.imag = xlogy(sums, values) if self.name == "poisson" else sums * values
                scatter_add(histogram[1 + output], cells, addends)

    def count_rows(self, histogram: Array) -> Array:
        counts: Array = histogram[: self.class_counts[0]].real.sum(axis=0)
        return counts

    def to_statistics(self, histogram: Array) -> Array:
        if not self.is_classifier:
            first, others = histogram[:1], histogram[1:]
            return np.concatenate([first.real, first.imag, others.real, others.imag])
        statistics = np.empty((self.channels.stop, histogram.shape[1]))
        statistics[COUNT], statistics[self.channels] = self.count_rows(histogram), histogram.imag
        statistics[FIRST_CHANNEL:][: self.class_counts[0]].sum(axis=0, out=statistics[WEIGHT])
        return statistics

    def summarize(self, cells: Array, cell_count: int, y: Array, weights: Array) -> Array:
        """Return the statistics of each cell, where row `i` is in `cells[i]`."""
        histogram = self.create_histogram(cell_count)
        self.accumulate(histogram, cells, y, weights)
        return self.to_statistics(histogram)

    def compute_scores(self, sums: Array, weights: Array) -> Array:
        """Return a term per channel. It is convex in S and W, which `list_vertices` relies on."""
        means: Array = sums / np.maximum(weights, _MIN_WEIGHT)
        if self.name in ("gini", "squared_error"):
            return np.multiply(sums, means, out=means)
        logarithms: Array = np.log(np.maximum(means, _MIN_WEIGHT))
        return np.multiply(np.maximum(sums, 0), logarithms, out=logarithms)

    def sum_scores(self, sums: Array, weights: Array) -> Array:
        """Return the total of `compute_scores` over the channels."""
        if self.name in ("gini", "squared_error"):  # one division serves all channels
            return np.asarray(np.einsum("ij,ij->j", sums, sums) / np.maximum(weights, _MIN_WEIGHT))
        return np.asarray(self.compute_scores(sums, weights).sum(axis=0))

    def compute_impurities(self, statistics: Array) -> Array:
        weights, output_count = statistics[WEIGHT], len(self.class_counts)
        scores = self.compute_scores(statistics[self.channels], weights).sum(axis=0)
        if self.name == "gini":
            totals = output_count * weights
        elif self.is_classifier:
            totals, scores = np.zeros_like(weights), scores / np.log(2)
        else:
            totals = statistics[self.channels.stop :].sum(axis=0)
        costs: Array = totals - scores
        costs[costs <= 16 * EPSILON * np.abs(totals)] = 0  # the rounding error of a pure node
        impurities: Array = costs / (output_count * weights)
        return impurities

    def compute_values(self, statistics: Array) -> Array:
        """Return `Tree.value` for these nodes: their means or class fractions."""
        means = (statistics[self.channels] / statistics[WEIGHT]).T
        values = np.zeros((len(means), len(self.class_counts), max(self.class_counts)))
        values[:, np.arange(values.shape[2]) < np.array(self.class_counts)[:, None]] = means
        return values

    def list_vertices(self, statistics: Array) -> list[tuple[Any, Any]]:
        """Return the (S, W) of a polygon that contains every subset of these rows, per channel."""
        sums, weights = statistics[self.channels], statistics[WEIGHT]
        if self.is_classifier:
            return [(0, 0), (sums, sums), (0, weights - sums), (sums, weights)]
        if self.name == "poisson":
            return [(0, 0), (sums, 0), (0, weights), (sums, weights)]
        # By the Cauchy-Schwarz inequality, S is this close to the mean times W.
        squares: Array = statistics[self.channels.stop :] * weights * (1 + 64 * EPSILON)
        margins = np.sqrt(np.maximum(squares - sums * sums, 0)) / 2
        return [(-margins, 0), (margins, 0), (sums - margins, weights), (sums + margins, weights)]
