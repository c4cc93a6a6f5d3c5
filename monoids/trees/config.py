"""The parameters of one tree, resolved for the size of its input as scikit-learn does."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.trees.codes import Codebook
from foldwise.monoids.trees.criteria import COUNT, EPSILON, WEIGHT, Criterion

_MAX_DEPTH = 2**31 - 1
# A node of at most this size is grown in memory. It is a constant, so that `memory` changes no bits.
BUCKET_BYTES = 32_000_000
# Below these row counts, sorting a node is faster than scanning the cells of its histograms.
SUBTREE_ROWS, RANGED_SUBTREE_ROWS = 1_000, 8_000
_RANDOM_SUBTREE_FACTOR = 32
# The limits of `find_small_splits`, whose memory grows with the rows times the channels.
SMALL_ROWS, _MAX_SMALL_SUMS, _MAX_SMALL_CHANNELS = 40_000, 1 << 19, 64
SMALL_LEAF_ROWS = 8
# In a node with more rows per histogram cell than this, the work on the cells is negligible.
ROWS_PER_CELL = 4
_MAX_UNCOUNTED_LEAVES = 1 << 12
# Decoding a subtree's rows takes up to this many times their size.
_DECODED_EXPANSION = 7


@dataclass(frozen=True)
class TreeConfig:
    """Feature `i` of the tree is `columns[i]` of the codebook."""

    codebook: Codebook
    criterion: Criterion
    columns: Array
    #: The number of categories of each feature, or -1 for a numeric one.
    category_counts: Array
    #: The direction in which the first channel's value must follow each feature, or None.
    directions: Array | None
    seed: int
    is_random: bool
    max_features: int
    max_depth: int
    max_leaf_nodes: int | None
    min_samples_leaf: int
    min_samples_split: int
    #: These two are multiplied by the weight of the root.
    min_weight: float
    min_decrease: float
    bucket_rows: int
    #: In a bucket, nodes of up to this many rows go to `find_small_splits`, or to `build_subtree`.
    small_rows: int
    subtree_rows: int

    @classmethod
    def from_estimator(
        cls,
        tree: Any,
        seed: int,
        codebook: Codebook,
        columns: Array,
        row_count: int,
        row_size: float,
    ) -> Self:
        """`tree` is fitted on dummy rows. The input has `row_count` rows of `row_size` bytes."""
        min_leaf, min_split = (
            value if isinstance(value, Integral) else math.ceil(value * row_count)
            for value in (tree.min_samples_leaf, tree.min_samples_split)
        )
        sign = -1 if is_classifier(tree) else 1  # the first channel is the negative class
        constraints = tree.monotonic_cst
        ranged_rows = codebook.is_ranged[columns].mean() * RANGED_SUBTREE_ROWS
        subtree_rows = max(SUBTREE_ROWS, int(ranged_rows))
        if tree.splitter == "random":  # which scikit-learn applies without sorting
            subtree_rows = _RANDOM_SUBTREE_FACTOR * SUBTREE_ROWS
        if min(2 ** (tree.max_depth or 32), tree.max_leaf_nodes or 2**32) > _MAX_UNCOUNTED_LEAVES:
            node_size = count_node_bytes(tree.tree_.value[0].size)
            row_size += 2 * node_size / int(min_leaf)  # a bucket holds the nodes of its rows too
        bucket_rows = max(int(BUCKET_BYTES / row_size), 1)
        max_features = min(tree.max_features_, len(columns))
        cell_count = max_features * np.diff(codebook.starts)[columns].mean()
        # With tiny leaves or few cells, scikit-learn's builder is the faster one.
        is_faster = int(min_leaf) >= SMALL_LEAF_ROWS and ROWS_PER_CELL * cell_count > SUBTREE_ROWS
        small_rows = _get_small_rows(tree) if is_faster and not codebook.is_sparse else 0
        return cls(
            codebook,
            Criterion(tree.criterion, tuple(tree.tree_.n_classes.tolist())),
            columns,
            tree.tree_._n_categories,
            None if constraints is None else sign * np.asarray(constraints, np.int8),
            seed,
            tree.splitter == "random",
            max_features,
            tree.max_depth or _MAX_DEPTH,
            tree.max_leaf_nodes,
            int(min_leaf),
            max(int(min_split), 2 * int(min_leaf)),
            tree.min_weight_fraction_leaf,
            tree.min_impurity_decrease,
            bucket_rows,
            small_rows,
            0 if small_rows else min(subtree_rows, bucket_rows // _DECODED_EXPANSION),
        )

    @cached_property
    def selects_columns(self) -> bool:
        return not np.array_equal(self.columns, np.arange(self.codebook.width))

    def can_split(self, statistics: Array, impurities: Array, depths: Array) -> Array:
        is_large = statistics[COUNT] >= self.min_samples_split
        is_large &= statistics[WEIGHT] >= 2 * self.min_weight
        result: Array = is_large & (impurities > EPSILON) & (depths < self.max_depth)
        return result

    def create_tree(self) -> Any:
        """Return an empty `sklearn.tree._tree.Tree`."""
        class_counts = np.array(self.criterion.class_counts, np.intp)
        return compat.Tree(len(self.columns), class_counts, len(class_counts), self.category_counts)


def _get_small_rows(tree: Any) -> int:
    """Return the most rows of a node for `find_small_splits`, or 0 if it does not support `tree`."""
    channel_count = int(tree.tree_.n_classes.sum())
    is_unsupported = (
        tree.splitter == "random"
        or tree.criterion == "poisson"
        or tree.min_weight_fraction_leaf
        or tree.monotonic_cst is not None
        or (tree.tree_._n_categories > 0).any()
        or channel_count > _MAX_SMALL_CHANNELS
    )
    return 0 if is_unsupported else min(SMALL_ROWS, _MAX_SMALL_SUMS // channel_count)


def count_node_bytes(value_count: int) -> int:
    """Return the size of one node of a fitted tree that has `value_count` values per node."""
    return int(compat.NODE_DTYPE.itemsize + 8 * value_count)
