"""The summed predictions of many small trees, computed on bitmaps with one bit per row.

A library walks each row down each tree, and the processor mispredicts about every other branch.
Here each distinct condition is tested once for all trees, and a node's rows are the intersection of
its parent's with a condition. The leaf values are added in the order of the trees, so the sums have
the same bits as the library's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, pairwise

import numpy as np

from foldwise.backends.columnar.columns import Array

#: The time per tree grows with its leaves here, and only with its depth in a library.
MAX_LEAVES = 128
#: Fewer rows do not repay the preparation.
MIN_ROWS = 4096
# These sizes bound the temporary arrays to a few megabytes.
_GROUP_TREES, _CHUNK_ROWS, _CHUNK_BITS = 24, 8192, 1 << 25
_WORD_BITS = 64


@dataclass(frozen=True)
class NumericTree:
    """Split `i` sends a row left if `row[features[i]] <= thresholds[i]`. The root is split 0."""

    features: Array
    thresholds: Array
    is_missing_left: Array
    #: The left and the right child of each split: the index of a split, or `~index` of a leaf.
    children: Array
    leaf_values: Array


class BitmapEnsemble:
    """Tree `i` of `trees` adds to output `i % output_count`."""

    def __init__(self, trees: Sequence[NumericTree], output_count: int) -> None:
        splits = [np.column_stack([t.features, t.thresholds, t.is_missing_left]) for t in trees]
        self._conditions, indices = np.unique(np.vstack(splits), axis=0, return_inverse=True)
        conditions = np.split(indices, np.cumsum(list(map(len, splits)))[:-1])
        pairs = list(zip(trees, conditions, strict=True))
        self._groups = [
            (output, _TreeGroup(group))
            for output in range(output_count)
            for group in batched(pairs[output::output_count], _GROUP_TREES, strict=False)
        ]

    def add_predictions(self, X: Array, scores: Array) -> None:
        """Add the trees' values for the rows of `X` to `scores`, which has a column per output."""
        step = max(min(_CHUNK_ROWS, _CHUNK_BITS // (len(self._conditions) + 1)), _WORD_BITS)
        for start in range(0, len(X), step):
            rows = slice(start, start + step)
            bitmaps = self._test_conditions(X[rows])
            for output, group in self._groups:
                group.add_predictions(bitmaps, scores[rows, output])

    def _test_conditions(self, X: Array) -> Array:
        """Return the bitmap of the rows that go left, for each condition."""
        features, thresholds, is_missing_left = self._conditions.T
        words = np.zeros((len(features), -(-len(X) // _WORD_BITS)), np.uint64)
        bitmaps = words.view(np.uint8)[:, : -(-len(X) // 8)]
        starts = np.flatnonzero(np.diff(features, prepend=-1, append=-1))
        for start, stop in pairwise(starts):
            column = np.ascontiguousarray(X[:, int(features[start])], float)
            bitmaps[start:stop] = np.packbits(column <= thresholds[start:stop, None], axis=1)
            if (is_missing := np.isnan(column)).any():
                rows = start + np.flatnonzero(is_missing_left[start:stop])
                bitmaps[rows] |= np.packbits(is_missing)
        return words


class _TreeGroup:
    """Trees of one output, each with the indices of its splits' conditions.

    Their nodes are numbered together: the leaves, padded to a power of two per tree, then the splits.
    """

    def __init__(self, members: Sequence[tuple[NumericTree, Array]]) -> None:
        self._bit_count = (max(len(tree.leaf_values) for tree, _ in members) - 1).bit_length()
        self._values = np.zeros((len(members), 1 << self._bit_count))
        self._node_count = leaf_count = self._values.size
        roots, parts = [], []
        for index, (tree, _) in enumerate(members):
            self._values[index, : len(tree.leaf_values)] = tree.leaf_values
            first_leaf, first_split = index << self._bit_count, self._node_count
            roots.append(first_split if len(tree.children) else first_leaf)
            nodes = tree.children
            parts.append(np.where(nodes < 0, first_leaf + ~nodes, first_split + nodes))
            self._node_count += len(nodes)
        children, conditions = np.vstack(parts), np.concatenate([pair[1] for pair in members])
        self._roots = nodes = np.array(roots)
        #: For each depth: its splits, their conditions, their left and their right children.
        self._levels = []
        while len(splits := nodes[nodes >= leaf_count]):
            nodes = children[splits - leaf_count]
            self._levels.append((splits, conditions[splits - leaf_count], *nodes.T))

    def add_predictions(self, bitmaps: Array, scores: Array) -> None:
        terms = self._values.take(self._find_leaves(bitmaps))
        terms[0, : len(scores)] += scores
        # The padding keeps NumPy from summing a single row pairwise, which rounds differently.
        scores[:] = terms.sum(axis=0)[: len(scores)]

    def _find_leaves(self, bitmaps: Array) -> Array:
        """Return the number of each row's leaf in each tree, for whole words of rows."""
        (tree_count, leaf_count), word_count = self._values.shape, bitmaps.shape[1]
        rows = np.zeros((self._node_count, word_count), np.uint64)
        rows[self._roots] = ~np.uint64(0)
        for splits, conditions, left, right in self._levels:
            parents = rows.take(splits, axis=0)
            rows[left] = left_rows = parents & bitmaps.take(conditions, axis=0)
            rows[right] = parents ^ left_rows
        leaves = rows[: self._values.size].reshape(tree_count, leaf_count, word_count)
        indices = np.zeros((tree_count, word_count * _WORD_BITS), np.uint8)
        for _ in range(self._bit_count):  # from the highest bit of a leaf's index
            lower, upper = np.split(leaves, 2, axis=1)
            indices += indices
            indices |= np.unpackbits(np.bitwise_or.reduce(upper, axis=1).view(np.uint8), axis=1)
            leaves = lower | upper
        numbers: Array = indices + leaf_count * np.arange(tree_count)[:, None]
        return numbers
