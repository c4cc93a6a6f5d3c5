"""scikit-learn's best-first growth of trees, with few passes over the blocks.

Its `TreeGrower` needs a histogram after each split, which would take one pass per leaf. So it is
replayed: a node whose histogram is still missing counts as a leaf, and one pass then computes all
that were missing. The first replay that misses none is exactly scikit-learn's growth. The trees
of a round, one per class, share those passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Blocks
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.requests import FitRuntime
from foldwise.monoids.trees.histogram.bundles import CODE_COUNT, CellLayout
from foldwise.monoids.trees.histogram.partition import (
    HISTOGRAM_FIELDS,
    ROOT,
    BinnedTree,
    Splits,
    lift_histograms,
    split_nodes,
)

# The cells of the histograms that one pass sums, and of those that concurrent trees may retain.
_MAX_PASS_CELLS, _MAX_GROUP_CELLS = 1 << 19, 1 << 20
_NO_SPLIT = SimpleNamespace(gain=-1)
# A split is not expected to be used if its gain is below this fraction of the last tree's least.
_MIN_GAIN_FRACTION = 0.8


@dataclass(frozen=True)
class _Node:
    """Stands in for both the row indices and the histograms of a node."""

    id: int
    shape: tuple[int, ...] = ()
    records: Any = None

    def __getitem__(self, feature: int) -> Any:
        return self.records[feature]


class _ReplayedGrower(compat.TreeGrower):
    splitter: Any

    def __init__(self, growth: Growth, **parameters: Any) -> None:
        self._growth = growth
        super().__init__(**parameters)

    def _initialize_root(self) -> None:
        growth = self._growth
        growth.splitter = growth.splitter or self.splitter
        self.splitter = self.histogram_builder = growth
        self.X_binned = growth.partition
        super()._initialize_root()

    def grow(self) -> None:
        super().grow()
        # The growth keeps this grower, and a reference cycle would keep its histograms alive.
        del self._growth, self.splitter, self.histogram_builder


class GroupGrower:
    """Grows the trees of a round in groups, whose trees share their passes over `blocks`.

    `parameters` are those of `TreeGrower`, with one dummy row as data and without `rng`.
    """

    def __init__(
        self, blocks: Blocks, row_count: int, parameters: dict[str, Any], runtime: FitRuntime
    ) -> None:
        self._blocks, self._runtime = blocks, runtime
        self._row_count, self._parameters = row_count, parameters
        bin_counts, bin_limit = parameters["n_bins_non_missing"], parameters["n_bins"]
        self._layout = CellLayout(bin_counts, bin_limit - 1)
        self._records = np.zeros((len(bin_counts), bin_limit), compat.HISTOGRAM_DTYPE)
        #: The least gain in the last tree of each column.
        self._min_gains: dict[int, float] = {}

    @property
    def group_size(self) -> int:
        if self._parameters["feature_fraction_per_split"] < 1:  # one random stream serves all trees
            return 1
        leaf_count: int = self._parameters["max_leaf_nodes"] or self._row_count
        return max(_MAX_GROUP_CELLS // (leaf_count * self._layout.cell_count), 1)

    def grow_trees(self, columns: Sequence[int], rng: Any) -> list[Growth]:
        """Return the finished growth from the gradients of each of `columns`."""
        growths = {
            column: Growth(
                column, self._row_count, self._parameters | {"rng": rng}, self._to_records
            )
            for column in columns
        }
        requests = {column: [ROOT] for column in columns}
        while requests:
            sums = self._blocks.aggregate(partial(lift_histograms, requests)).value
            self._runtime.check_memory(2 * sums.nbytes)
            histograms = map(self._layout.build_histogram, sums)
            node_limit = max(_MAX_PASS_CELLS // (len(requests) * self._layout.cell_count), 1)
            served, requests, splits = requests, {}, {}
            for column, nodes in served.items():
                growth = growths[column]
                for node in nodes:
                    growth.add_histogram(node, next(histograms))
                if missed := growth.replay_grower(self._min_gains.get(column, 0))[:node_limit]:
                    requests[column] = missed
                    splits[column] = growth.get_splits([node // 2 for node in missed])
            if splits:
                self._blocks.update(partial(split_nodes, splits))
        self._min_gains |= {column: growth.min_gain for column, growth in growths.items()}
        return list(growths.values())

    def _to_records(self, histogram: Array) -> Array:
        """Return `histogram` in scikit-learn's format, which is valid until the next call."""
        for name, values in zip(HISTOGRAM_FIELDS, histogram.T, strict=True):
            self._records.reshape(-1)[name][self._layout.record_indices] = values
        return self._records


class Growth:
    """The state of the tree `column`. It is the splitter and builder of its `TreeGrower` too."""

    #: The `TreeGrower` of the last replay.
    grower: Any
    _root_histogram: Array

    def __init__(
        self,
        column: int,
        row_count: int,
        parameters: dict[str, Any],
        to_records: Callable[[Array], Array],
    ) -> None:
        self._column, self._parameters, self._to_records = column, parameters, to_records
        self._histograms: dict[int, Array] = {}
        self._split_infos: dict[int, Any] = {}
        #: The smaller children whose histograms the current replay has missed.
        self._missed: list[int] = []
        self.splitter: Any = None
        self.partition, self.hessians = _Node(ROOT, (row_count,)), parameters["hessians"].tolist()
        self.hessians_are_constant = len(self.hessians) == 1
        #: The least gain of a split in the last replay.
        self.min_gain = np.inf

    def add_histogram(self, node: int, histogram: Array) -> None:
        self._histograms[node] = histogram
        if node == ROOT:
            self._root_histogram = histogram
        else:
            self._histograms[node ^ 1] = self._histograms.pop(node // 2) - histogram

    def replay_grower(self, min_gain: float) -> list[int]:
        """Return the nodes that need a histogram. `min_gain` is the least gain of a similar tree."""
        self._missed.clear()
        self.min_gain, self.grower = np.inf, _ReplayedGrower(self, **self._parameters)
        self.grower.grow()
        if not self._missed:
            self._histograms.clear()
            return []
        gains = [self._split_infos[node // 2].gain for node in self._missed]
        limit = _MIN_GAIN_FRACTION * min(min_gain, gains[0])
        return [node for node, gain in zip(self._missed, gains, strict=True) if gain >= limit]

    def describe_tree(self) -> tuple[BinnedTree, list[Any]]:
        """Return the finished tree, and the leaves of `grower` in the same order."""
        parents, leaves, stack = [], [], [self.grower.root]
        while stack:
            if (node := stack.pop()).is_leaf:
                leaves.append(node)
            else:
                parents.append(node.sample_indices.id)
                stack += node.right_child, node.left_child
        leaf_ids = [leaf.sample_indices.id for leaf in leaves]
        return BinnedTree(self._column, self.get_splits(parents), leaf_ids), leaves

    def get_splits(self, nodes: list[int]) -> Splits:
        splits = {}
        for node in nodes:
            info = self._split_infos[node]
            if info.is_categorical:
                bits = np.asarray(info.left_cat_bitset, "<u4").view(np.uint8)
                is_left = np.unpackbits(bits, bitorder="little").astype(bool)
            else:
                is_left = np.arange(CODE_COUNT) <= info.bin_idx
                is_left[self._parameters["n_bins"] - 1] = info.missing_go_to_left
            splits[node] = info.feature_idx, is_left
        return splits

    # The interface of scikit-learn's `HistogramBuilder`.

    def compute_histograms_brute(self, rows: _Node, allowed_features: Any) -> _Node:
        if rows.id == ROOT:
            return _Node(ROOT, records=self._to_records(self._root_histogram))
        if rows.id // 2 in self._histograms:
            self._missed.append(rows.id)
        return rows

    def compute_histograms_subtraction(self, parent: _Node, sibling: _Node, _: Any) -> _Node:
        return _Node(sibling.id ^ 1)

    # The interface of scikit-learn's `Splitter`.

    @property
    def min_hessian_to_split(self) -> float:
        return float(self.splitter.min_hessian_to_split)

    def split_indices(self, info: Any, rows: _Node) -> tuple[_Node, _Node, int]:
        self.min_gain = min(self.min_gain, info.gain)
        left = _Node(2 * rows.id, (info.n_samples_left,))
        return left, _Node(left.id + 1, (info.n_samples_right,)), info.n_samples_left

    def find_node_split(self, histograms: _Node, **arguments: Any) -> Any:
        node = histograms.id
        if node not in self._split_infos:
            # Features are drawn from one random stream, so the splits must be found in order.
            is_early = self._missed and self.splitter.feature_fraction_per_split < 1
            if is_early or node not in self._histograms:
                return _NO_SPLIT
            records = self._to_records(self._histograms[node])
            info = self.splitter.find_node_split(histograms=records, **arguments)
            self._split_infos[node] = info
            if info.gain <= 0:
                del self._histograms[node]
        return self._split_infos[node]
