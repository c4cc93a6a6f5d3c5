"""The summaries from which splits are chosen: histograms, and refinements of their cells.

A *search* is one drawn feature of one node, and a *cell* is the node's rows in a range of that
feature's values. `node_rows` describes the parts of a block.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block
from foldwise.monoids.monoid import Monoid, combine_all
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.trees.codes import Codebook, find_run_starts, pack_keys, take_rows, to_keys
from foldwise.monoids.trees.criteria import Criterion
from foldwise.monoids.trees.node_rows import gather_cells, get_rows, iter_chunks

# The values that are located at once, so that their arrays stay in the processor's cache.
_CHUNK_SIZE, _MIN_CHUNK_ROWS = 1 << 16, 1 << 10
_REFINEMENT_CHUNK_SIZE = 1 << 19


@dataclass(frozen=True)
class Cells:
    """Non-empty cells, grouped by search. The last axis of each array is the cell."""

    searches: Array
    #: The range of `to_keys`, inclusive.
    low: Array
    high: Array
    statistics: Array
    #: The histogram cell that contains this one.
    origins: Array
    #: An upper bound on the score of a split inside the cell, or NaN until it is computed.
    bounds: Array

    def __len__(self) -> int:
        return len(self.searches)

    def take(self, indices: Array) -> Cells:
        return Cells(*(getattr(self, item.name).take(indices, axis=-1) for item in fields(self)))

    def replace_cells(self, indices: Array, refinement: Refinement) -> Cells:
        """Return these cells with the ones at `indices` replaced by their parts."""
        starts = pack_keys(self.searches[indices], self.low[indices])
        counts = np.ones(len(self), np.intp)
        counts[indices] = np.diff(refinement.keys.searchsorted(starts), append=len(refinement.keys))
        cells = self.take(np.arange(len(self)).repeat(counts))
        is_part = np.isin(np.arange(len(self)), indices).repeat(counts)
        cells.low[is_part], cells.high[is_part] = refinement.low, refinement.high
        cells.statistics[:, is_part], cells.bounds[is_part] = refinement.statistics, np.nan
        return cells


class Refinement(Monoid):
    """Parts of cells, sorted by `keys`, with the least and greatest value that occur in each."""

    keys: Array
    low: Array
    high: Array
    statistics: Array

    def combine(self, other: Self) -> Self:
        keys = np.concatenate([self.keys, other.keys])
        order = keys.argsort(kind="stable")
        starts = find_run_starts(keys := keys.take(order))
        low, high, statistics = (
            merge.reduceat(np.hstack(pair).take(order, axis=-1), starts, axis=-1)
            for merge, *pair in (
                (np.minimum, self.low, other.low),
                (np.maximum, self.high, other.high),
                (np.add, self.statistics, other.statistics),
            )
        )
        return type(self)(keys.take(starts), low, high, statistics)


@dataclass(frozen=True)
class HistogramLayout:
    """The cells of the searches `columns[i]` of each node `node_ids[i]`, one per code."""

    codebook: Codebook
    criterion: Criterion
    node_ids: Array
    columns: Array

    @cached_property
    def starts(self) -> Array:
        """The first cell of each search, followed by the number of cells."""
        return np.append(0, np.cumsum(np.diff(self.codebook.starts).take(self.columns)))

    @cached_property
    def _offsets(self) -> Array:
        """The difference between a cell and its code, for each search."""
        offsets: Array = self.starts[:-1] - self.codebook.starts.take(self.columns.ravel())
        return offsets.astype(np.int32)

    def lift_histogram(self, block: Block) -> Sum:
        criterion, y, weights = self.criterion, block["y"], block["weights"]
        histogram = criterion.create_histogram(self.starts[-1])
        searches = np.arange(self.columns.size).reshape(self.columns.shape)
        for rows, cells in self._iter_cells(block, searches, _CHUNK_SIZE):
            criterion.accumulate(histogram, cells, take_rows(y, rows), weights.take(rows))
        if sparse.issparse(block["codes"]):  # the rows that are in no cell have an implicit zero
            totals = criterion.create_histogram(len(self.node_ids))
            rows, lengths = get_rows(block, self.node_ids)
            criterion.accumulate(
                totals, np.arange(len(lengths)).repeat(lengths), y[rows], weights[rows]
            )
            zeros = totals.repeat(self.columns.shape[1], axis=1)
            zeros -= np.add.reduceat(histogram, self.starts[:-1], axis=1)
            zero_cells = self.codebook.zero_codes.take(self.columns.ravel()) + self._offsets
            counts = zeros.real if criterion.is_classifier else zeros[0].real
            histogram[:, zero_cells] += zeros * (counts > 0)  # or rounding errors would remain
        return Sum(histogram)

    def split_histogram(self, histogram: Array) -> tuple[Cells, Array]:
        """Return the cells of present values, and the statistics of each search's missing ones."""
        missing_cells = self.starts[1:] - 1
        missing = self.criterion.to_statistics(histogram.take(missing_cells, axis=1))
        is_used = self.criterion.count_rows(histogram) > 0
        is_used[missing_cells] = False
        origins = np.flatnonzero(is_used)
        searches = np.arange(self.columns.size).repeat(np.diff(origins.searchsorted(self.starts)))
        codes = origins - self._offsets.take(searches)
        low, high = self.codebook.low_keys.take(codes), self.codebook.high_keys.take(codes)
        statistics = self.criterion.to_statistics(histogram.take(origins, axis=1))
        return Cells(searches, low, high, statistics, origins, np.full(len(low), np.nan)), missing

    def lift_refinement(self, cells: Cells, shifts: Array, block: Block) -> Refinement | None:
        """Divide each of the sorted `cells` into parts of 2 ** `shifts` keys."""
        searches = np.full(self.starts[-1], -1, np.int32)
        searches[cells.origins] = cells.searches
        selected = np.unique(cells.searches)[:, None]
        summary: Refinement | None = combine_all(
            self._refine_chunk(cells, shifts, block, rows, searches.take(origins).ravel())
            for rows, origins in self._iter_cells(block, selected, _REFINEMENT_CHUNK_SIZE)
        )
        return summary

    def _refine_chunk(
        self, cells: Cells, shifts: Array, block: Block, rows: Array, searches: Array
    ) -> Refinement | None:
        entries = np.flatnonzero(searches >= 0)
        rows, searches = rows.take(entries), searches.take(entries)
        values = self.codebook.get_values(block, rows, self.columns.take(searches))
        order = (keys := pack_keys(searches, to_keys(values))).argsort()
        keys, starts = keys.take(order), pack_keys(cells.searches, cells.low)
        parents = starts.searchsorted(keys, "right") - 1
        is_inside = (parents >= 0) & (keys <= pack_keys(cells.searches, cells.high).take(parents))
        if not is_inside.any():
            return None
        keys, parents, rows = keys[is_inside], parents[is_inside], rows[order[is_inside]]
        part_keys = keys - (keys - starts.take(parents)) % (1 << shifts).take(parents)
        first = find_run_starts(part_keys)
        counts = np.diff(first, append=len(keys))
        parts, y = np.arange(len(first)).repeat(counts), take_rows(block["y"], rows)
        statistics = self.criterion.summarize(parts, len(first), y, block["weights"].take(rows))
        low, high = (keys.take(ends).astype(np.uint32) for ends in (first, first + counts - 1))
        return Refinement(part_keys.take(first), low, high, statistics)

    def _iter_cells(
        self, block: Block, searches: Array, chunk_size: int
    ) -> Iterator[tuple[Array, Array]]:
        """Yield chunks of rows with their cells, where `cells[..., i]` are those of row i.

        Each row of `searches` holds searches of one node.
        """
        codes, columns = block["codes"], self.columns.take(searches)
        node_ids = self.node_ids.take(searches[:, 0] // self.columns.shape[1])
        if not sparse.issparse(codes):
            offsets = self._offsets.take(searches)
            size = max(chunk_size // searches.shape[1], _MIN_CHUNK_ROWS)
            for rows, nodes, counts in iter_chunks(block, node_ids, size):
                yield rows, gather_cells(block, rows, counts, columns[nodes], offsets[nodes])
            return
        lookup = np.full((len(node_ids), self.codebook.width), -1, np.int32)
        # A column that is drawn twice has cells only in its last search, which is enough.
        np.put_along_axis(lookup, columns, searches, axis=1)
        size = max(chunk_size * codes.shape[0] // max(codes.nnz, 1), 1)
        for rows, nodes, counts in iter_chunks(block, node_ids, size):
            stored, slots = codes[rows].tocoo(), np.arange(len(counts)).repeat(counts)
            matches = lookup[nodes][slots.take(stored.row), stored.col]
            entries = np.flatnonzero(matches >= 0)
            cells = self._offsets.take(matches.take(entries)) + stored.data.take(entries)
            yield rows.take(stored.row.take(entries)), cells
