"""The growth of one tree from blocks of rows, in three stages.

1. Nodes that are larger than a *bucket* are split level by level, in passes over all blocks.
2. The rows of the remaining nodes are shuffled into buckets, which grow in memory the same way.
3. Small nodes, for which that is slow, go to `find_small_splits` or to scikit-learn's builder.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.backends.runtime.cancellation import check_cancelled
from foldwise.monoids.blocks import Block, BlockFunction, Blocks, Piece
from foldwise.monoids.checkpoints import Checkpoints
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.trees import node_rows
from foldwise.monoids.trees.codes import pack_keys, split_by_size, take_rows, to_keys
from foldwise.monoids.trees.config import BUCKET_BYTES, ROWS_PER_CELL, TreeConfig
from foldwise.monoids.trees.criteria import COUNT, WEIGHT
from foldwise.monoids.trees.nodes import Nodes, Splits, Subtrees, order_best_first
from foldwise.monoids.trees.small_splits import find_small_splits
from foldwise.monoids.trees.splits import MAX_SUMMARY_SIZE, SplitSearch
from foldwise.monoids.trees.subtrees import build_subtree

# With so few levels or leaves left, more passes cost less than a shuffle.
_MAX_STREAMED_LEVELS, _MAX_STREAMED_LEAVES = 3, 64
# What the buckets that are still growing may take, besides the copy that joins a large tree.
_BUCKET_COPIES = 2


def grow_tree(
    blocks: Blocks,
    config: TreeConfig,
    checkpoints: Checkpoints,
    check_memory: Callable[[int], None],
) -> Any:
    """Return the `sklearn.tree._tree.Tree` of the rows that `set_sample` has chosen."""
    statistics = blocks.aggregate(partial(_summarize_root, config)).value
    if not (weight := statistics[WEIGHT, 0]):
        raise ValueError("Sample weights must contain at least one non-zero number.")
    config = replace(
        config, min_weight=config.min_weight * weight, min_decrease=config.min_decrease * weight
    )
    bounds = np.array([[-np.inf], [np.inf]])
    nodes = Nodes.create_leaves(config, statistics, np.zeros(1, np.intp), bounds)

    def is_bucketed(candidates: Nodes) -> Array:
        is_deep = candidates.depths < config.max_depth - _MAX_STREAMED_LEVELS
        is_deep &= (config.max_leaf_nodes or np.inf) > _MAX_STREAMED_LEAVES
        return np.asarray(is_deep & (candidates.statistics[COUNT] <= config.bucket_rows))

    streamed = replace(config, small_rows=0)  # `find_small_splits` needs all rows in one block
    node_ids = _grow_levels(blocks, streamed, nodes, is_bucketed, (config.seed, 0), checkpoints)
    buckets = _pack_buckets(node_ids, nodes.statistics[COUNT, node_ids], config.bucket_rows)
    parts = {key: checkpoints.load(f"bucket {key}") for key in range(len(buckets))}
    size = sum(part.nbytes for part in parts.values() if part)
    if pending := {key: buckets[key] for key, part in parts.items() if part is None}:
        roots = {key: nodes.take(bucket) for key, bucket in pending.items()}
        partition, grow = partial(_partition_rows, pending), partial(_grow_bucket, config, roots)
        for key, part in blocks.shuffle(partition, grow, list(pending)):
            parts[key] = checkpoints.save(f"bucket {key}", part)
            size += part.nbytes
            check_memory(size + _BUCKET_COPIES * BUCKET_BYTES * (size > BUCKET_BYTES))
            del part
    # Each step copies the tree, so the previous copy is freed before the next is made.
    subtrees = nodes.to_subtrees(config).graft(list(zip(buckets, parts.values(), strict=True)))
    parts.clear()
    check_memory(subtrees.nbytes + subtrees.nbytes // 2)
    subtrees = subtrees.prune(1, config.max_leaf_nodes)
    check_memory(subtrees.nbytes)
    return subtrees.to_tree(config)


def _summarize_root(config: TreeConfig, block: Block) -> Sum:
    rows = block["rows"]
    y, weights = take_rows(block["y"], rows), block["weights"].take(rows)
    return Sum(config.criterion.summarize(np.zeros_like(rows), 1, y, weights))


def _grow_levels(
    blocks: Blocks,
    config: TreeConfig,
    nodes: Nodes,
    is_deferred: Callable[[Nodes], Array],
    seed: tuple[int, int],
    checkpoints: Checkpoints,
) -> Array:
    """Grow the roots `nodes` in place, and return the leaves that are left to the next stage."""
    roots = frontier = np.arange(len(nodes))
    deferred = roots[:0]
    for level in count():
        check_cancelled()
        if config.max_leaf_nodes:  # a node that best-first growth skips now is never reached
            reachable = order_best_first(nodes.records, roots, config.max_leaf_nodes)
            frontier, deferred = (np.intersect1d(ids, reachable) for ids in (frontier, deferred))
        leaves = nodes.take(frontier)
        can_split = config.can_split(leaves.statistics, leaves.records["impurity"], leaves.depths)
        is_small = is_deferred(leaves)
        deferred = np.append(deferred, frontier[can_split & is_small])
        if not len(frontier := frontier[can_split & ~is_small]):
            break
        rng = np.random.default_rng([*seed, level])
        search = partial(_find_splits, blocks, config, nodes, frontier, rng)
        first_child = len(nodes)
        splits = nodes.add_children(config, checkpoints.compute(f"level {level}", search))
        if len(frontier := np.arange(first_child, len(nodes))):
            blocks.update(partial(_route_rows, config, splits))
    return deferred


def _find_splits(
    blocks: Blocks, config: TreeConfig, nodes: Nodes, node_ids: Array, rng: np.random.Generator
) -> Splits:
    """Draw features for each node. Like scikit-learn, draw more while all are constant."""
    width, parts = len(config.columns), []
    for batch in split_by_size(np.full(len(node_ids), width), MAX_SUMMARY_SIZE):
        pending = node_ids[batch]
        orders = rng.permuted(np.tile(np.arange(width), (len(pending), 1)), axis=1)
        start, stop = 0, config.max_features
        while len(pending) and start < width:
            drawn, is_constant = orders[:, start:stop], np.empty(len(pending), bool)
            for group, is_small in _group_nodes(config, nodes.statistics[COUNT, pending], drawn):
                arguments = config, pending[group], drawn[group]
                if is_small:
                    result = blocks.aggregate(partial(find_small_splits, *arguments, start > 0))
                else:
                    bounds = nodes.value_bounds[:, pending[group]]
                    result = SplitSearch(*arguments, bounds, rng, start > 0).run(blocks)
                splits, is_constant[group] = result
                parts.append(splits)
            pending, orders = pending[is_constant], orders[is_constant]
            start, stop = stop, 2 * stop
    return Splits.concatenate(parts)


def _group_nodes(
    config: TreeConfig, row_counts: Array, features: Array
) -> Iterator[tuple[Array, bool]]:
    """Yield the indices of nodes to search together, and whether `find_small_splits` takes them."""
    cell_counts = np.diff(config.codebook.starts)[config.columns[features]].sum(axis=1)
    is_small = row_counts <= np.minimum(config.small_rows, ROWS_PER_CELL * cell_counts)
    small, large = np.flatnonzero(is_small), np.flatnonzero(~is_small)
    for span in split_by_size(row_counts[small], 2 * config.small_rows):
        yield small[span], True
    for span in split_by_size(cell_counts[large] * config.criterion.cell_width, MAX_SUMMARY_SIZE):
        yield large[span], False


def _route_rows(config: TreeConfig, splits: Splits, block: Block) -> None:
    rows, lengths = node_rows.get_rows(block, splits.node_ids)
    is_left = node_rows.find_left_rows(config, splits.records, block, rows, lengths)
    if len(splits.left_keys):
        columns = config.columns.take(splits.records["feature"]).repeat(lengths)
        keys = to_keys(config.codebook.get_values(block, rows, columns))
        is_left |= np.isin(pack_keys(splits.node_ids.repeat(lengths), keys), splits.left_keys)
    node_rows.split_nodes(block, splits.node_ids, rows, is_left)


def _pack_buckets(node_ids: Array, row_counts: Array, capacity: int) -> list[Array]:
    """Distribute the nodes evenly over buckets of at most `capacity` rows, the largest first."""
    bucket_count = math.ceil(row_counts.sum() / capacity)
    bucket_count += bucket_count % 2  # which two cores can share equally
    loads, keys = np.zeros(len(node_ids) + 1), np.zeros(len(node_ids), np.intp)
    for index in np.argsort(-row_counts, kind="stable"):
        bucket_count += bool(loads[:bucket_count].min() + row_counts[index] > capacity)
        keys[index] = loads[:bucket_count].argmin()
        loads[keys[index]] += row_counts[index]
    return [node_ids[keys == key] for key in np.argsort(-loads, kind="stable") if loads[key]]


def _partition_rows(buckets: dict[int, Array], block: Block) -> Iterator[tuple[int, Piece]]:
    # One gather for all buckets reads each column once.
    rows, lengths = node_rows.get_rows(block, np.concatenate(list(buckets.values())))
    parts, stop = node_rows.copy_rows(block, rows), 0
    for key, node_ids in buckets.items():
        counts, lengths = np.split(lengths, [len(node_ids)])
        start, stop = stop, stop + counts.sum()
        if start < stop:
            piece = {name: copy.copy(part[start:stop]) for name, part in parts.items()}
            labels = np.arange(len(node_ids), dtype=np.min_scalar_type(len(node_ids)))
            yield key, piece | {"nodes": labels.repeat(counts)}


class _Bucket(Blocks):
    """One block in memory, each of whose updates adds a level of nodes."""

    def __init__(self, block: Block) -> None:
        self._block, self._node_count = block, block["spans"].shape[1]

    def update(self, function: BlockFunction[object]) -> None:
        function(self._block)
        first_child, self._node_count = self._node_count, self._block["spans"].shape[1]
        node_rows.compact_rows(self._block, np.arange(first_child, self._node_count))

    def aggregate(self, lift: BlockFunction[Any]) -> Any:
        return lift(self._block)


def _grow_bucket(config: TreeConfig, roots: dict[int, Nodes], key: int, block: Block) -> Subtrees:
    nodes, seed = roots[key].take(np.arange(len(roots[key]))), (config.seed, key + 1)
    node_rows.group_rows(block, block["nodes"], len(nodes))

    def is_small(candidates: Nodes) -> Array:
        # scikit-learn's builder cannot start with limits on the values.
        is_unbounded = np.isinf(candidates.value_bounds).all(axis=0)
        return np.asarray(is_unbounded & (candidates.statistics[COUNT] <= config.subtree_rows))

    node_ids = _grow_levels(_Bucket(block), config, nodes, is_small, seed, Checkpoints())
    random_state, parts = np.random.RandomState(np.random.MT19937(seed)), []
    for node_id in node_ids:
        check_cancelled()
        start, length = block["spans"][:, node_id]
        rows, depth = block["rows"][start : start + length], nodes.depths[node_id]
        parts.append((np.array([node_id]), build_subtree(config, block, rows, depth, random_state)))
    return nodes.to_subtrees(config).graft(parts).prune(len(roots[key]), config.max_leaf_nodes)
