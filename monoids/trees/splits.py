"""The search for the best split of each of several nodes, over all distinct values.

A histogram gives the scores at the boundaries of its cells. A cell that holds a range of values is
refined only if a split inside it could be the best, which is true of few cells.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.backends.runtime.isolation import require_memory
from foldwise.monoids.blocks import Blocks
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.trees.cells import Cells, HistogramLayout
from foldwise.monoids.trees.codes import MIN_GAP, find_run_starts, pack_keys, to_values
from foldwise.monoids.trees.config import TreeConfig
from foldwise.monoids.trees.criteria import COUNT, EPSILON, FIRST_CHANNEL, WEIGHT
from foldwise.monoids.trees.nodes import Splits

#: The numbers in one histogram or refinement.
MAX_SUMMARY_SIZE = 1 << 21
_MIN_PARTS, _CELL_COPIES = 16, 4
_SCORE_TOLERANCE = 1e-12


@dataclass
class _Scan:
    """Running sums over the cells of each search."""

    #: The first and the last cell of each search. The last is before the first if it has none.
    first: Array
    last: Array
    #: For each cell, the statistics of the cells up to it, and of all rows of its node.
    left: Array
    totals: Array


class SplitSearch:
    """Finds the best split of each of `node_ids` among its row of `features`.

    `value_bounds` are the limits that monotonic constraints put on the nodes' values. With
    `first_only`, only the first feature that is not constant counts.
    """

    def __init__(
        self,
        config: TreeConfig,
        node_ids: Array,
        features: Array,
        value_bounds: Array,
        rng: np.random.Generator,
        first_only: bool,
    ) -> None:
        self._config, self._criterion, self._rng = config, config.criterion, rng
        self._node_ids, self._features, self._first_only = node_ids, features, first_only
        self._value_bounds = value_bounds
        self._layout = HistogramLayout(
            config.codebook, config.criterion, node_ids, config.columns.take(features)
        )
        self._is_categorical = config.category_counts.take(features.ravel()) > 0
        # The draws of `splitter="random"`, per search.
        self._fractions = rng.random(features.size)
        self._random_missing_left = rng.random(features.size) < 0.5
        self._hash_seeds = np.zeros(features.size, np.uint32)
        self._left_counts = np.zeros(features.size, np.intp)

    def run(self, blocks: Blocks) -> tuple[Splits, Array]:
        """Return the splits, and a mask of the nodes in which all `features` are constant."""
        self._require_memory(self._layout.starts[-1])
        histogram = blocks.aggregate(self._layout.lift_histogram).value
        self._cells, self._missing = self._layout.split_histogram(histogram)
        del histogram
        if self._is_categorical.any():
            while len(indices := self._find_ranges(self._is_categorical[self._cells.searches])):
                self._refine_cells(blocks, indices)
            self._sort_categories()
        with np.errstate(all="ignore"):
            while True:
                scan = self._scan_cells()
                is_constant = self._find_constant(scan)
                is_eligible = ~is_constant
                if self._first_only:
                    is_eligible &= np.cumsum(is_eligible, axis=1) == 1
                choose = self._choose_random if self._config.is_random else self._choose_best
                winners, missing_left, thresholds, indices = choose(scan, is_eligible.ravel())
                if not len(indices):
                    splits = self._create_splits(winners, missing_left, thresholds)
                    return splits, is_constant.all(axis=1)
                self._refine_cells(blocks, indices)

    def _require_memory(self, cell_count: int) -> None:
        """Check the budget for one node whose cells alone exceed the usual size of a summary."""
        if (size := cell_count * self._criterion.cell_width) > 2 * MAX_SUMMARY_SIZE:
            require_memory(8 * _CELL_COPIES * size)

    def _find_ranges(self, mask: Any) -> Array:
        """Return the cells in `mask` that may hold several values."""
        return np.flatnonzero(mask & (self._cells.low != self._cells.high))

    def _refine_cells(self, blocks: Blocks, indices: Array) -> None:
        """Divide the cells at `indices` into their values, or into ranges if those are too many."""
        cells, limit = self._cells.take(indices), MAX_SUMMARY_SIZE // self._criterion.cell_width
        counts, part_count = cells.statistics[COUNT], max(limit // len(cells), _MIN_PARTS)
        shifts = np.frexp((cells.high - cells.low) // part_count)[1].astype(np.int64)
        shifts[(counts <= part_count) | (counts.sum() <= limit)] = 0
        self._require_memory(len(self._cells) + int(np.minimum(counts, part_count).sum()))
        refinement = blocks.aggregate(partial(self._layout.lift_refinement, cells, shifts))
        self._cells = self._cells.replace_cells(indices, refinement)

    def _sort_categories(self) -> None:
        """Order categories so that each candidate split has those up to some cell on the left."""
        cells, ranks = self._cells, np.zeros(len(self._cells))
        if self._config.is_random:
            starts = cells.searches.searchsorted(np.arange(self._features.size + 1))
            for search in np.flatnonzero(self._is_categorical & (np.diff(starts) > 0)).tolist():
                span = slice(starts[search], starts[search + 1])
                ranks[span] = ~self._draw_categories(search, to_values(cells.low[span]))
        else:
            ranks = self._compute_means(cells) * self._is_categorical[cells.searches]
        self._cells = cells.take(np.lexsort((ranks, cells.searches)))

    def _compute_means(self, cells: Cells) -> Array:
        means: Array = cells.statistics[self._criterion.channels][-1] / cells.statistics[WEIGHT]
        return means

    def _draw_categories(self, search: int, categories: Array) -> Array:
        """Draw scikit-learn's hash seed for `search`, and return which `categories` go left."""
        self._random_missing_left[search] &= len(categories) > 1
        has_missing_right = self._missing[COUNT, search] and not self._random_missing_left[search]
        while True:
            seed = self._hash_seeds[search] = self._rng.integers(1, 2**31 - 1)
            hashes = map(compat.mix_uint32, (categories.astype(np.int64) ^ seed).tolist())
            is_left = np.fromiter(hashes, np.uint32) % 2 == 1
            if is_left.any() and (has_missing_right or len(is_left) == 1 or not is_left.all()):
                self._left_counts[search] = is_left.sum()
                return is_left

    def _scan_cells(self) -> _Scan:
        cells, stop = self._cells, self._criterion.channels.stop
        edges = cells.searches.searchsorted(np.arange(self._features.size + 1))
        counts, left = np.diff(edges), cells.statistics[:stop].copy()
        starts = edges[:-1][counts > 0]
        sums = np.add.reduceat(left, starts, axis=1)
        left[:, starts[1:]] -= sums[:, :-1]  # restarts the running sums at each search
        sums += self._missing[:stop].compress(counts > 0, axis=1)
        totals = sums.repeat(counts[counts > 0], axis=1)
        return _Scan(edges[:-1], edges[1:] - 1, np.cumsum(left, axis=1, out=left), totals)

    def _get_extremes(self, scan: _Scan) -> tuple[Array, Array]:
        """Return the ends of the range of each search, which are NaN if it has no cells."""
        extremes = np.full((2, self._features.size), np.nan, np.float32)
        has_cells = scan.last >= scan.first
        extremes[0, has_cells] = to_values(self._cells.low[scan.first[has_cells]])
        extremes[1, has_cells] = to_values(self._cells.high[scan.last[has_cells]])
        return extremes[0], extremes[1]

    def _find_constant(self, scan: _Scan) -> Array:
        low, high = self._get_extremes(scan)
        is_narrow = np.where(self._is_categorical, scan.last == scan.first, high <= low + MIN_GAP)
        is_constant: Array = np.isnan(low) | (is_narrow & (self._missing[COUNT] == 0))
        return is_constant.reshape(self._features.shape)

    def _choose_best(self, scan: _Scan, is_eligible: Array) -> tuple[Array, Array, Array, Array]:
        """Return the last left cell, missing side and threshold of each split, and cells to refine."""
        cells, searches = self._cells, self._cells.searches
        scores = self._score_splits(scan.left, scan.totals, searches)
        indices = np.flatnonzero(self._missing[COUNT].take(searches))
        left = scan.left.take(indices, axis=1)
        left += self._missing[: len(left)].take(searches.take(indices), axis=1)
        other_scores = self._score_splits(
            left, scan.totals.take(indices, axis=1), searches[indices]
        )
        missing_left = np.zeros(len(cells), bool)
        missing_left[indices] = other_scores > scores.take(indices)
        scores[indices] = np.maximum(other_scores, scores.take(indices))
        if not is_eligible.all():
            scores[~is_eligible.take(searches)] = -np.inf
        if self._config.codebook.has_close_values.any():
            scores[self._find_close_cells()] = -np.inf
        winners, best_scores = self._find_winners(scores, searches)
        below, above = (
            to_values(cells.high[winners]),
            to_values(cells.low.take(winners + 1, mode="clip")),
        )
        above[winners == scan.last[searches[winners]]] = np.inf  # only missing values go right
        thresholds = below.astype(float) / 2 + above.astype(float) / 2
        if not self._config.codebook.is_ranged.any():
            return winners, missing_left[winners], thresholds, winners[:0]
        self._compute_bounds(scan, self._find_ranges(np.isnan(cells.bounds)))
        limits = best_scores - _SCORE_TOLERANCE * np.abs(best_scores)
        is_open = cells.bounds > limits.take(searches // self._features.shape[1])
        # The threshold is between the greatest value on the left and the least on the right.
        is_open[winners] = is_open[winners[np.isfinite(thresholds)] + 1] = True
        return (
            winners,
            missing_left[winners],
            thresholds,
            self._find_ranges(is_open & is_eligible.take(searches)),
        )

    def _find_close_cells(self) -> Array:
        """Return the numeric cells whose only value is too close to that of the next cell."""
        cells = self._cells
        values, is_exact = to_values(cells.low), cells.low == cells.high
        indices = np.flatnonzero(
            (values[1:] <= values[:-1] + MIN_GAP) & is_exact[1:] & is_exact[:-1]
        )
        searches = cells.searches[indices]
        return indices[(searches == cells.searches[indices + 1]) & ~self._is_categorical[searches]]

    def _choose_random(self, scan: _Scan, is_eligible: Array) -> tuple[Array, Array, Array, Array]:
        """Do the same as `_choose_best` for one uniformly drawn threshold per search."""
        cells, searches = self._cells, np.flatnonzero(is_eligible)
        low, high = (extreme.astype(float) for extreme in self._get_extremes(scan))
        thresholds = low + self._fractions * (high - low)
        limits = thresholds.take(cells.searches)
        is_left = to_values(cells.high) <= limits
        is_open = (to_values(cells.low) <= limits) & ~is_left
        is_open[scan.first[searches]] = is_open[scan.last[searches]] = True
        counts = np.bincount(cells.searches[is_left], minlength=len(low))
        counts = np.where(self._is_categorical, self._left_counts, np.maximum(counts, 1))
        indices, missing_left = (scan.first + counts - 1)[searches], self._random_missing_left
        left = scan.left[:, indices] + (self._missing * missing_left)[: len(scan.left), searches]
        scores = self._score_splits(left, scan.totals[:, indices], searches)
        winners = self._find_winners(scores, searches)[0]
        chosen, ranges = searches[winners], self._find_ranges(is_open & is_eligible[cells.searches])
        return indices[winners], missing_left[chosen], thresholds[chosen], ranges

    def _score_splits(self, left: Array, totals: Array, searches: Array) -> Array:
        """Return the score of each candidate, which is -inf if the parameters forbid it."""
        config, right = self._config, totals - left
        smaller: Array = np.minimum(left[:FIRST_CHANNEL], right[:FIRST_CHANNEL])
        is_valid: Array = smaller[COUNT] >= config.min_samples_leaf
        is_valid &= smaller[WEIGHT] >= max(config.min_weight, 1e-300)
        if self._criterion.name == "poisson":
            limits = np.maximum(_SCORE_TOLERANCE * totals[FIRST_CHANNEL:], EPSILON)
            is_valid &= (np.minimum(left, right)[FIRST_CHANNEL:] > limits).all(axis=0)
        if config.directions is not None:
            directions = config.directions.take(self._features.take(searches))
            lower, upper = self._value_bounds.take(searches // self._features.shape[1], axis=1)
            values = np.array([side[FIRST_CHANNEL] / side[WEIGHT] for side in (left, right)])
            is_bounded = (values.min(axis=0) >= lower) & (values.max(axis=0) <= upper)
            is_valid &= (directions == 0) | (
                is_bounded & ((values[0] - values[1]) * directions <= 0)
            )
        terms = self._criterion.compute_scores(left[FIRST_CHANNEL:], left[WEIGHT])
        terms += self._criterion.compute_scores(right[FIRST_CHANNEL:], right[WEIGHT])
        return np.where(is_valid, terms.sum(axis=0), -np.inf)

    def _find_winners(self, scores: Array, searches: Array) -> tuple[Array, Array]:
        """Return the first best valid candidate of each node that has one, and each best score."""
        slots = searches // self._features.shape[1]
        best_scores, starts = np.full(len(self._node_ids), -np.inf), find_run_starts(slots)
        best_scores[slots[starts]] = np.maximum.reduceat(scores, starts)
        indices = np.flatnonzero((scores == best_scores.take(slots)) & (scores > -np.inf))
        return indices[find_run_starts(slots[indices])], best_scores

    def _compute_bounds(self, scan: _Scan, indices: Array) -> None:
        """Bound the scores inside the cells at `indices` by those at the vertices of a polygon."""
        cells, score = self._cells, self._criterion.compute_scores
        cells.bounds[indices] = -np.inf
        has_missing = self._missing[COUNT].take(cells.searches[indices]) > 0
        for subset, missing_left in ((indices, False), (indices[has_missing], True)):
            statistics, totals = (
                cells.statistics.take(subset, axis=1),
                scan.totals.take(subset, axis=1),
            )
            left = scan.left.take(subset, axis=1) - statistics[: len(totals)]
            if missing_left:
                left += self._missing[: len(totals)].take(cells.searches.take(subset), axis=1)
            right, terms = totals - left, np.array(-np.inf)
            for sums, weights in self._criterion.list_vertices(statistics):
                vertex_terms = score(left[FIRST_CHANNEL:] + sums, left[WEIGHT] + weights)
                vertex_terms += score(right[FIRST_CHANNEL:] - sums, right[WEIGHT] - weights)
                terms = np.maximum(terms, vertex_terms)
            largest_sides = np.minimum(left[COUNT] + statistics[COUNT], right[COUNT])
            bounds: Array = np.where(
                largest_sides > self._config.min_samples_leaf, terms.sum(0), -np.inf
            )
            np.maximum.at(cells.bounds, subset, bounds)

    def _create_splits(self, winners: Array, missing_left: Array, thresholds: Array) -> Splits:
        searches = self._cells.searches[winners]
        is_chosen = np.isin(np.arange(self._features.size), searches, kind="table")
        indices = np.flatnonzero(is_chosen.take(self._cells.searches))
        cells = self._cells.take(indices)
        slots = searches.searchsorted(cells.searches)
        is_right = indices > winners[slots]
        # Children are summed from their cells, because differences would turn zeros into noise.
        children = np.zeros((len(cells.statistics), 2 * len(winners)))
        starts = find_run_starts(sides := 2 * slots + is_right)
        children[:, sides[starts]] = np.add.reduceat(cells.statistics, starts, axis=1)
        children[:, 2 * np.arange(len(winners)) + ~missing_left] += self._missing[:, searches]
        records = np.zeros(len(winners), compat.NODE_DTYPE)
        records["feature"], records["threshold"] = self._features.take(searches), thresholds
        is_left_larger = children[COUNT, ::2] > children[COUNT, 1::2]
        has_missing = self._missing[COUNT, searches] > 0
        records["missing_go_to_left"] = np.where(has_missing, missing_left, is_left_larger)
        for slot in np.flatnonzero(self._is_categorical[searches]):
            self._set_categories(records[slot], searches[slot], winners[slot])
        node_ids = self._node_ids[searches // self._features.shape[1]]
        is_listed = self._is_categorical[cells.searches] & ~is_right
        left_keys = pack_keys(node_ids[slots[is_listed]], cells.low[is_listed])
        return Splits(node_ids, records, children, left_keys)

    def _set_categories(self, record: Any, search: int, winner: int) -> None:
        record["threshold"] = -np.inf
        if self._config.is_random:
            record["split_kind"] = compat.SPLIT_CATEGORICAL_HASH
            record["left_cat_bitset"][0] = self._hash_seeds[search]
            return
        indices = np.arange(*self._cells.searches.searchsorted([search, search + 1]))
        cells, is_left = self._cells.take(indices), np.zeros(256, bool)
        # scikit-learn ranks a category that the node lacks as if its mean were zero.
        category_count = self._config.category_counts[record["feature"]]
        is_left[:category_count] = self._compute_means(cells)[winner - indices[0]] > 0
        is_left[to_values(cells.low).astype(np.intp)] = indices <= winner
        record["split_kind"] = compat.SPLIT_CATEGORICAL_BITSET
        record["left_cat_bitset"] = np.packbits(is_left, bitorder="little").view("<u4")
