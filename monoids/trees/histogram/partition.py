"""The rows of each node of a tree within a block, and their histograms.

The root is node 1, and the children of node `i` are `2 * i` and `2 * i + 1`. For tree k of a round,
the part "partition k" has the training rows in an order in which each node's are contiguous, and
each node's slice.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.trees.histogram.bundles import CODE_COUNT, Bundles

ROOT = 1
HISTOGRAM_FIELDS = "sum_gradients", "sum_hessians", "count"
#: For each node, parents first: its feature, and whether each bin goes left.
type Splits = dict[int, tuple[int, Array]]
# Column by column, a node with less than this share of a block's rows wastes most of a cache line.
_MIN_DENSE_FRACTION = 1 / 12


def reset_partitions(columns: Iterable[int], block: Block) -> None:
    row_count = len(block["targets"])
    for column in columns:
        rows = np.arange(row_count, dtype=np.uint32)
        block[f"partition {column}"] = rows, {ROOT: slice(0, row_count)}


def split_nodes(splits: dict[int, Splits], block: Block) -> None:
    """Apply those of each tree's `splits` that are new to its partition."""
    bundles, flags = block["bundles"], np.zeros(1, np.uint8)
    splitter = compat.Splitter(
        bundles.codes, np.zeros(1, np.uint32), 0, flags, flags, flags.view(np.int8), 0
    )
    for column, tree_splits in splits.items():
        rows, slices = block[f"partition {column}"]
        if not (pending := [node for node in tree_splits if 2 * node not in slices]):
            continue
        rows, slices = np.require(rows, requirements="W"), dict(slices)
        for node in pending:
            middle, stop = (start := slices[node].start), slices[node].stop
            if stop > start:
                split = _to_split_info(bundles, *tree_splits[node])
                middle += splitter.split_indices(split, rows[start:stop])[2]
            slices[2 * node], slices[2 * node + 1] = slice(start, middle), slice(middle, stop)
        block[f"partition {column}"] = rows, slices


def _to_split_info(bundles: Bundles, feature: int, is_left: Array) -> Any:
    """Any split is a set of its bundle's codes, as if the bundle were a categorical feature."""
    bitset = np.packbits(is_left.take(bundles.tables[feature]), bitorder="little").view("<u4")
    return SimpleNamespace(
        feature_idx=bundles.bundle_indices[feature],
        is_categorical=True,
        left_cat_bitset=bitset,
        bin_idx=0,
        missing_go_to_left=False,
    )


def lift_histograms(nodes: dict[int, list[int]], block: Block) -> Sum:
    """Return `HISTOGRAM_FIELDS` for each cell of the `nodes` of each tree in turn."""
    expansion, node_rows = block["bundles"].expansion, []
    for column, tree_nodes in nodes.items():
        rows, slices = block[f"partition {column}"]
        node_rows += [(column, rows[slices[node]]) for node in tree_nodes]
    histograms = np.empty((len(node_rows), expansion.shape[0], len(HISTOGRAM_FIELDS)))
    sums = np.empty((expansion.shape[1], len(HISTOGRAM_FIELDS)))
    for histogram, (column, rows) in zip(histograms, node_rows, strict=True):
        if not len(rows):
            histogram[:] = 0
            continue
        records = _build_records(block, column, rows)
        for index, name in enumerate(HISTOGRAM_FIELDS):
            sums[:, index] = records[name]
        histogram[:] = expansion @ sums
    return Sum(histograms)


def _build_records(block: Block, column: int, rows: Array) -> Any:
    """Return scikit-learn's histograms of the bundles, over `rows` of the tree `column`."""
    bundles = block["bundles"]
    gradients, hessians = block["gradients"][:, column], block["hessians"][:, column]
    codes, is_constant = bundles.codes, len(hessians) != len(gradients)
    if len(rows) < _MIN_DENSE_FRACTION * len(codes):
        indices = rows.astype(np.intp)
        codes, gradients = bundles.take_rows(indices), gradients.take(indices)
        hessians = hessians if is_constant else hessians.take(indices)
        rows = np.arange(len(rows), dtype=np.uint32)
    builder = compat.HistogramBuilder(codes, CODE_COUNT, gradients, hessians, is_constant, 1)
    return builder.compute_histograms_brute(rows).base.ravel()


@dataclass(frozen=True)
class BinnedTree:
    """The finished tree `column` of a round. `leaves` are its leaf nodes from left to right."""

    column: int
    splits: Splits
    leaves: list[int]

    def find_leaves(self, block: Block) -> Array:
        """Return the index in `leaves` of each training row. The partition must have all `splits`."""
        indices = np.zeros(len(block["targets"]))
        self.add_values(np.arange(len(self.leaves)), block, indices)
        return indices.astype(np.intp)

    def add_values(self, values: Array, block: Block, scores: Array) -> None:
        """Add the value of each training row's leaf to `scores`, under the same condition."""
        rows, slices = block[f"partition {self.column}"]
        leaves = [
            SimpleNamespace(partition_start=span.start, partition_stop=span.stop, value=value)
            for span, value in zip(map(slices.get, self.leaves), values, strict=True)
        ]
        grower = SimpleNamespace(finalized_leaves=leaves, splitter=SimpleNamespace(partition=rows))
        compat.add_leaf_values(scores, grower, 1)
