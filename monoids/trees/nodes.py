"""The nodes of a tree while it grows, in scikit-learn's record format."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import depth_first_order

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.trees.config import TreeConfig
from foldwise.monoids.trees.criteria import COUNT, EPSILON, FIRST_CHANNEL, WEIGHT

_NO_CHILD = -1
_CHILD_FIELDS = "left_child", "right_child"
_LEAF_FIELDS = {
    **dict.fromkeys(_CHILD_FIELDS, _NO_CHILD),
    **dict.fromkeys(("feature", "threshold"), -2),
    **dict.fromkeys(("left_cat_bitset", "missing_go_to_left"), 0),
    "split_kind": -1,
}


@dataclass(frozen=True)
class Splits:
    """The splits of `node_ids`. `children` has the statistics of each left and right child in turn."""

    node_ids: Array
    records: Array
    children: Array
    #: The node ID and key of each category that goes left, packed.
    left_keys: Array

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Return all splits of `parts`, ordered by node."""
        splits = cls(*map(np.hstack, zip(*(vars(part).values() for part in parts), strict=True)))
        return splits.take(splits.node_ids.argsort())

    def take(self, indices: Array) -> Self:
        children = self.children[:, (2 * indices[:, None] + [0, 1]).ravel()]
        return type(self)(self.node_ids[indices], self.records[indices], children, self.left_keys)


@dataclass(frozen=True)
class Subtrees:
    """Trees whose roots are the first `records`. `values` is as in `Tree.value`."""

    records: Array
    values: Array

    @property
    def nbytes(self) -> int:
        return self.records.nbytes + self.values.nbytes

    def graft(self, parts: Sequence[tuple[Array, Subtrees]]) -> Subtrees:
        """Replace the leaves with each part's IDs by its roots, whose copies become unreachable."""
        trees = [self, *(part for _, part in parts)]
        sizes = [len(tree.records) for tree in trees]
        starts = np.cumsum([0, *sizes[:-1]])
        # Records are copied much faster as bytes than field by field.
        record_bytes = np.concatenate([tree.records.view(np.uint8) for tree in trees])
        records = record_bytes.view(compat.NODE_DTYPE)
        values = np.concatenate([tree.values for tree in trees])
        for name in _CHILD_FIELDS:
            records[name] += starts.repeat(sizes) * (records[name] != _NO_CHILD)
        if parts:
            leaves = np.concatenate([node_ids for node_ids, _ in parts])
            counts = np.array([len(node_ids) for node_ids, _ in parts])
            roots = np.arange(len(leaves)) + (starts[1:] - np.cumsum(counts) + counts).repeat(
                counts
            )
            records[leaves], values[leaves] = records[roots], values[roots]
        return Subtrees(records, values)

    def prune(self, root_count: int, max_leaf_nodes: int | None) -> Subtrees:
        """Return the nodes that scikit-learn would build, in its order if there is one root."""
        records = self.records
        if max_leaf_nodes:
            order = order_best_first(records, range(root_count), max_leaf_nodes)
        elif root_count == 1:
            children = np.column_stack([records[name] for name in _CHILD_FIELDS])
            is_child = children != _NO_CHILD
            edges = np.ones(is_child.sum()), children[is_child], np.cumsum([0, *is_child.sum(1)])
            graph = sparse.csr_array(edges, (len(records), len(records)))
            order = depth_first_order(graph, 0, return_predecessors=False)
        else:
            return self
        new_ids = np.full(len(records) + 1, _NO_CHILD)
        new_ids[order] = np.arange(len(order))
        pruned = np.zeros(len(order), compat.NODE_DTYPE)  # whose padding is then reproducible
        for name in compat.NODE_DTYPE.names:
            values = records[name][order]
            pruned[name] = new_ids[values] if name in _CHILD_FIELDS else values
        _clear_splits(pruned, pruned["left_child"] == _NO_CHILD)
        pruned["left_cat_bitset"][pruned["split_kind"] == compat.SPLIT_NUMERIC] = 0
        return Subtrees(pruned, self.values[order])

    def to_tree(self, config: TreeConfig) -> Any:
        """Return the `sklearn.tree._tree.Tree` of the only root, after `prune`."""
        tree, state = config.create_tree(), {"nodes": self.records, "values": self.values}
        tree.__setstate__(state | {"max_depth": 0, "node_count": len(self.records)})
        tree.max_depth = tree.compute_node_depths().max() - 1
        return tree


def order_best_first(records: Array, roots: Iterable[int], max_leaf_nodes: int) -> Array:
    """Return `roots`, and then the nodes that best-first growth of each adds, in that order."""
    left, right = (records[name] for name in _CHILD_FIELDS)
    costs = records["impurity"] * records["weighted_n_node_samples"]
    gains, order = costs - costs[left] - costs[right], list(roots)
    for root in order.copy():
        heap = [(0.0, root)] if left[root] != _NO_CHILD else []
        for _ in range(max_leaf_nodes - 1):
            if not heap:
                break
            node = heapq.heappop(heap)[1]
            for child in (left[node], right[node]):
                order.append(child)
                if left[child] != _NO_CHILD:
                    heapq.heappush(heap, (-gains[child], child))
    return np.array(order)


def _clear_splits(records: Array, mask: Any) -> None:
    for name, value in _LEAF_FIELDS.items():
        records[name][mask] = value


@dataclass
class Nodes:
    """Nodes with what their growth needs. The last axis of each array is the node."""

    records: Array
    statistics: Array
    depths: Array
    #: The lower and upper limit on the first value, from monotonic constraints.
    value_bounds: Array

    @classmethod
    def create_leaves(
        cls, config: TreeConfig, statistics: Array, depths: Array, value_bounds: Array
    ) -> Self:
        records = np.zeros(len(depths), compat.NODE_DTYPE)
        _clear_splits(records, slice(None))
        records["impurity"] = config.criterion.compute_impurities(statistics)
        records["n_node_samples"] = statistics[COUNT]
        records["weighted_n_node_samples"] = statistics[WEIGHT]
        return cls(records, statistics, depths, value_bounds)

    def __len__(self) -> int:
        return len(self.records)

    def take(self, node_ids: Array) -> Self:
        return type(self)(*(array.take(node_ids, axis=-1) for array in vars(self).values()))

    def add_children(self, config: TreeConfig, splits: Splits) -> Splits:
        """Apply the `splits` that decrease the impurity enough, and return those."""
        costs = config.criterion.compute_impurities(splits.children) * splits.children[WEIGHT]
        parents = self.take(splits.node_ids)
        gains = parents.records["impurity"] * parents.statistics[WEIGHT] - costs[::2] - costs[1::2]
        tolerances = EPSILON * parents.statistics[WEIGHT]
        splits = splits.take(np.flatnonzero(gains + tolerances >= config.min_decrease))
        for name in _LEAF_FIELDS:
            self.records[name][splits.node_ids] = splits.records[name]
        for side, name in enumerate(_CHILD_FIELDS):
            self.records[name][splits.node_ids] = (
                len(self) + 2 * np.arange(len(splits.records)) + side
            )
        bounds = self.value_bounds[:, splits.node_ids].repeat(2, axis=1)
        if config.directions is not None:
            values = splits.children[FIRST_CHANNEL] / splits.children[WEIGHT]
            middles = (values[::2] / 2 + values[1::2] / 2).repeat(2)
            sides = np.outer(config.directions[splits.records["feature"]], [-1, 1]).ravel()
            bounds = np.where([sides > 0, sides < 0], middles, bounds)
        depths = self.depths[splits.node_ids].repeat(2) + 1
        children = self.create_leaves(config, splits.children, depths, bounds)
        for name, array in vars(children).items():
            setattr(self, name, np.hstack([getattr(self, name), array]))
        return splits

    def to_subtrees(self, config: TreeConfig) -> Subtrees:
        values = config.criterion.compute_values(self.statistics)
        if config.directions is not None:
            values[:, 0, 0] = values[:, 0, 0].clip(*self.value_bounds)
            values[:, 0, 1:] = 1 - values[:, 0, :1]
        return Subtrees(self.records, values)
