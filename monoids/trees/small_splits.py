"""The search for the best splits of many small nodes whose rows are in memory.

It finds the same splits as `SplitSearch` with a fraction of the work per value. A *search* is one
drawn feature of one node, and a *cell* is the node's rows with one value of that feature. The cells
come from a histogram if the column has few codes for the node's rows, and otherwise from a sort.
"""

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.compat.scipy import scatter_add
from foldwise.monoids.trees import node_rows
from foldwise.monoids.trees.codes import (
    MIN_GAP,
    split_by_size,
    take_rows,
    to_keys,
    to_values,
)
from foldwise.monoids.trees.config import TreeConfig
from foldwise.monoids.trees.criteria import COUNT
from foldwise.monoids.trees.nodes import Splits
from foldwise.monoids.trees.packed_sums import PackedSums

# The numbers that are processed at once, so that their arrays stay in the processor's cache.
_CHUNK_SIZE = 3 << 16
# Sorting a row takes as long as scanning this many empty codes of a histogram.
_CODES_PER_ROW = 24
# A sort key consists of a search of the chunk, the key of a value, and the index of a row.
_SEARCH_BITS, _INDEX_BITS = 11, 21


def find_small_splits(
    config: TreeConfig, node_ids: Array, features: Array, first_only: bool, block: Block
) -> tuple[Splits, Array]:
    """Return what `SplitSearch.run` does for the same arguments."""
    return _SmallSearch(config, node_ids, features, block).run(first_only)


class _SmallSearch:
    def __init__(self, config: TreeConfig, node_ids: Array, features: Array, block: Block) -> None:
        self._config, self._block, self._node_ids = config, block, node_ids
        self._features, self._columns = features, config.columns.take(features)
        self._rows, self._lengths = node_rows.get_rows(block, node_ids)
        self._starts = np.cumsum(self._lengths) - self._lengths
        y, weights = take_rows(block["y"], self._rows), block["weights"].take(self._rows)
        self._sums = PackedSums.from_rows(config.criterion, y, weights, self._lengths)
        # The best split of each search.
        self._scores, self._thresholds = np.full((2, features.size), -np.inf)
        self._is_constant, self._has_missing, self._missing_left = np.zeros(
            (3, features.size), bool
        )
        self._children = np.zeros((len(self._sums.words), features.size, 2), np.int64)

    def run(self, first_only: bool) -> tuple[Splits, Array]:
        self._scan_features()
        is_eligible = ~self._is_constant.reshape(self._features.shape)
        scores = self._scores.reshape(self._features.shape)
        if first_only:
            scores[np.cumsum(is_eligible, axis=1) > 1] = -np.inf
        slots = np.flatnonzero(scores.max(axis=1) > -np.inf)
        winners, node_ids = (
            slots * scores.shape[1] + scores.argmax(axis=1)[slots],
            self._node_ids[slots],
        )
        records = np.zeros(len(winners), compat.NODE_DTYPE)
        records["feature"], records["threshold"] = (
            self._features.take(winners),
            self._thresholds[winners],
        )
        records["missing_go_to_left"] = self._missing_left[winners]
        if self._sums.is_exact:
            children = self._sums.to_statistics(
                self._children[:, winners].reshape(len(self._children), -1)
            )
        else:
            children = self._summarize_children(node_ids, records)
        is_left_larger = children[COUNT, ::2] > children[COUNT, 1::2]
        records["missing_go_to_left"] |= is_left_larger & ~self._has_missing[winners]
        return Splits(node_ids, records, children, np.zeros(0, np.int64)), ~is_eligible.any(axis=1)

    def _summarize_children(self, node_ids: Array, records: Array) -> Array:
        rows, lengths = node_rows.get_rows(self._block, node_ids)
        sides = np.arange(1, 2 * len(node_ids), 2, dtype=np.int32).repeat(lengths)
        sides -= node_rows.find_left_rows(self._config, records, self._block, rows, lengths)
        y, weights = take_rows(self._block["y"], rows), self._block["weights"].take(rows)
        return self._config.criterion.summarize(sides, 2 * len(node_ids), y, weights)

    def _scan_features(self) -> None:
        codebook, width = self._config.codebook, self._columns.shape[1]
        code_counts = np.diff(codebook.starts).take(self._columns)
        is_sorted = codebook.has_close_values.take(self._columns)
        node_codes, row_limits = code_counts.sum(axis=1), (~is_sorted).sum(axis=1) * self._lengths
        is_sorted[node_codes > _CODES_PER_ROW * row_limits] = True
        limit = _CHUNK_SIZE // len(self._sums.words)
        slots = np.flatnonzero(~is_sorted.all(axis=1))
        for chunk in split_by_size((node_codes // 2 + width * self._lengths)[slots], limit):
            self._scan_histograms(slots[chunk], code_counts[slots[chunk]].ravel())
        searches = np.flatnonzero(is_sorted)
        sizes = np.maximum(2 * self._lengths[searches // width], _CHUNK_SIZE >> _SEARCH_BITS)
        for chunk in split_by_size(sizes, limit):
            self._scan_sorted(searches[chunk])

    def _scan_histograms(self, slots: Array, code_counts: Array) -> None:
        codebook, lengths, columns = (
            self._config.codebook,
            self._lengths[slots],
            self._columns[slots],
        )
        entries = node_rows.expand_spans(self._starts[slots], lengths)
        edges = np.append(0, np.cumsum(code_counts))
        offsets = (edges[:-1] - codebook.starts.take(columns.ravel())).astype(np.int32)
        cells = node_rows.gather_cells(
            self._block, self._rows.take(entries), lengths, columns, offsets.reshape(columns.shape)
        )
        histogram = np.zeros((len(self._sums.words), edges[-1]), np.int64)
        for totals, words in zip(histogram, self._sums.words, strict=True):
            scatter_add(totals, cells, words.take(entries))
        used = np.flatnonzero(histogram[0] != 0)
        sums, starts = np.cumsum(histogram.take(used, axis=1), axis=1), used.searchsorted(edges)
        searches = (slots[:, None] * columns.shape[1] + np.arange(columns.shape[1])).ravel()
        winners = self._scan_cells(searches, sums, starts, histogram[0, edges[1:] - 1] != 0)
        codes = used.take([winners, winners + 1], mode="clip") - offsets
        self._set_thresholds(searches, to_values(codebook.keys.take(codes, mode="clip")))

    def _scan_sorted(self, searches: Array) -> None:
        slots = searches // self._columns.shape[1]
        lengths = self._lengths[slots]
        entries = node_rows.expand_spans(self._starts[slots], lengths)
        columns = self._columns.take(searches).repeat(lengths)
        values = self._config.codebook.get_values(self._block, self._rows.take(entries), columns)
        keys = np.arange(len(searches), dtype=np.uint64).repeat(lengths) << 32 | to_keys(values)
        keys = keys << _INDEX_BITS | entries.view(np.uint64)
        keys.sort()
        values, ends = to_values(keys >> _INDEX_BITS), np.cumsum(lengths)
        is_last = np.append(~(values[1:] <= values[:-1] + MIN_GAP) & ~np.isnan(values[:-1]), True)
        is_last[ends - 1] = True
        used = np.flatnonzero(is_last)
        sums = self._sums.words.take(keys.view(np.int64) & 2**_INDEX_BITS - 1, axis=1)
        sums = np.cumsum(sums, axis=1, out=sums).take(used, axis=1)
        starts = np.append(0, used.searchsorted(ends))
        winners = used[self._scan_cells(searches, sums, starts, np.isnan(values[ends - 1]))]
        self._set_thresholds(searches, values.take([winners, winners + 1], mode="clip"))

    def _scan_cells(self, searches: Array, sums: Array, starts: Array, has_missing: Array) -> Array:
        """Score `searches`, and return the last left cell of each one's best split.

        `sums` are running sums over the cells, and `starts` has the first cell of each search and
        then the number of cells. If a search `has_missing`, those rows are its last cell.
        """
        lengths, last = np.diff(starts), starts[1:] - 1
        self._is_constant[searches], self._has_missing[searches] = lengths == 1, has_missing
        sums[:, starts[1] :] -= sums[:, last[:-1]].repeat(lengths[1:], axis=1)
        totals = sums[:, last]
        scores, winners = self._find_best(sums, totals, lengths)
        missing_left, missing = np.zeros(len(searches), bool), totals - sums[:, last - 1]
        if len(indices := np.flatnonzero(has_missing & (lengths > 2))):
            cells = node_rows.expand_spans(starts[indices], counts := lengths[indices] - 2)
            left = sums.take(cells, axis=1) + missing[:, indices].repeat(counts, axis=1)
            other_scores, other_winners = self._find_best(left, totals[:, indices], counts)
            missing_left[indices] = is_better = other_scores > scores[indices]
            scores[missing_left] = other_scores[is_better]
            winners[missing_left] = cells[other_winners[is_better]]
        self._scores[searches], self._missing_left[searches] = scores, missing_left
        left = sums[:, winners] + missing * missing_left
        self._children[:, searches] = np.dstack([left, totals - left])
        return winners

    def _find_best(self, left: Array, totals: Array, lengths: Array) -> tuple[Array, Array]:
        """Return the best score in each run of `lengths` left children, and its first index."""
        right = totals.repeat(lengths, axis=1) - left
        counts = np.minimum(left[0] & self._sums.count_mask, right[0] & self._sums.count_mask)
        valid = np.flatnonzero(counts >= self._config.min_samples_leaf)
        scores = self._sums.compute_scores(left.take(valid, axis=1))
        scores += self._sums.compute_scores(right.take(valid, axis=1))
        valid_counts = np.diff(valid.searchsorted(np.cumsum(lengths)), prepend=0)
        runs = np.flatnonzero(valid_counts)
        starts = (np.cumsum(valid_counts) - valid_counts)[runs]
        best_scores, winners = np.full(len(lengths), -np.inf), np.zeros(len(lengths), np.intp)
        best_scores[runs] = np.maximum.reduceat(scores, starts)
        matches = np.flatnonzero(scores == best_scores.repeat(valid_counts))
        winners[runs] = valid[matches[matches.searchsorted(starts)]]
        return best_scores, winners

    def _set_thresholds(self, searches: Array, values: Array) -> None:
        """`values` are the greatest on the left and the least on the right, which may be missing."""
        middles = (values.astype(float) / 2).sum(axis=0)
        self._thresholds[searches] = np.where(np.isnan(middles), np.inf, middles)
