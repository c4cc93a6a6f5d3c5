"""Binned columns, several of which share one byte if their values have few combinations.

The one-hot columns of a category then cost a histogram as much as one column.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from foldwise.backends.columnar.columns import Array

CODE_COUNT = 256
_MAX_BUNDLED_BINS = 64


@dataclass(frozen=True)
class Bundles:
    """The bin of feature `f` in row `r` is `tables[f, codes[r, bundle_indices[f]]]`."""

    codes: Array
    #: A copy of `codes` in row-major order.
    row_codes: Array
    bundle_indices: Array
    tables: Array
    #: Sums the histograms of all bundles into the cells of a `CellLayout`.
    expansion: sparse.csr_array

    @classmethod
    def from_bins(cls, bins: Array, bin_counts: Array, missing_bin: int) -> Self:
        """Feature `f` has `bin_counts[f]` bins besides `missing_bin`."""
        width = bins.shape[1]
        tables = np.tile(np.arange(CODE_COUNT, dtype=np.uint8), (width, 1))
        bundle_indices, is_used = np.empty(width, np.intp), np.zeros((width, CODE_COUNT), bool)
        columns: list[Array] = []
        members: list[int] = []
        for feature, (column, bin_count) in enumerate(
            zip(bins.T, bin_counts.tolist(), strict=True)
        ):
            if members and bin_count < _MAX_BUNDLED_BINS:
                bundle = bundle_indices[members[0]]
                pairs = columns[bundle] * np.intp(CODE_COUNT) + column
                is_present = np.zeros(CODE_COUNT**2, bool)
                is_present[pairs] = True
                if len(present := np.flatnonzero(is_present)) <= CODE_COUNT:
                    codes = np.empty(len(is_present), np.uint8)
                    codes[present] = np.arange(len(present))
                    columns[bundle], bundle_indices[feature] = codes.take(pairs), bundle
                    tables[members, : len(present)] = tables[members][:, present // CODE_COUNT]
                    tables[feature, : len(present)] = present % CODE_COUNT
                    members.append(feature)
                    is_used[members] = np.arange(CODE_COUNT) < len(present)
                    continue
            members = [feature] if bin_count < _MAX_BUNDLED_BINS else members
            bundle_indices[feature] = len(columns)
            is_used[feature, :bin_count] = is_used[feature, missing_bin] = True
            columns.append(column)
        features, used_codes = np.nonzero(is_used)
        layout = CellLayout(bin_counts, missing_bin)
        cells = layout.starts[features] + np.minimum(tables[is_used], bin_counts[features])
        sources = bundle_indices[features] * CODE_COUNT + used_codes
        is_summed = ~np.isin(cells, layout.derived_cells)
        cells = np.append(cells[is_summed], np.full(CODE_COUNT, layout.cell_count))
        sources = np.append(sources[is_summed], np.arange(CODE_COUNT))
        shape = layout.cell_count + 1, len(columns) * CODE_COUNT
        expansion = sparse.csr_array((np.ones(len(cells)), (cells, sources)), shape)
        matrix = np.array(columns).T
        return cls(matrix, np.ascontiguousarray(matrix), bundle_indices, tables, expansion)

    def take_rows(self, indices: Array) -> Array:
        """Return `codes[indices]` in column-major order."""
        return np.asfortranarray(self.row_codes.take(indices, axis=0))


class CellLayout:
    """The rows of a histogram: a cell for each bin that a feature can have, and then their total.

    Blocks leave out the first cell of each binary feature, where most codes of a one-hot bundle
    belong. It is derived from the total once the blocks are summed.
    """

    def __init__(self, bin_counts: Array, missing_bin: int) -> None:
        is_used = np.arange(missing_bin + 1) < bin_counts[:, None]
        is_used[:, missing_bin] = True
        #: The index of each cell in scikit-learn's flattened histograms.
        self.record_indices = np.flatnonzero(is_used)
        self.cell_count = len(self.record_indices)
        self.starts = np.append(0, np.cumsum(bin_counts[:-1] + 1, dtype=np.intp))
        self.derived_cells = self.starts[bin_counts == 2]

    def build_histogram(self, sums: Array) -> Array:
        """Return the cells of `sums`, whose last column is the row count, with the derived ones."""
        histogram, cells = sums[:-1].copy(), self.derived_cells
        remainders = sums[-1] - sums[cells + 1] - sums[cells + 2]
        histogram[cells] = np.where(remainders[:, -1:], remainders, 0)
        return histogram
