"""Blocks on Spark's executors. Only their summaries and the results of shuffles reach the driver."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, groupby
from typing import Any

from foldwise.backends.spark.rdd import DistributedCollection
from foldwise.flows.planning.tasks import Task
from foldwise.flows.spark.dataset import IndexedTables, SparkDataset
from foldwise.flows.spark.model_snapshot import ModelSnapshot
from foldwise.flows.spark.partitioning import split_evenly
from foldwise.flows.spark.tree_reduce import IndexedSummary, reduce_tree
from foldwise.flows.training.batch_evaluator import BatchEvaluator
from foldwise.flows.training.fit_input import FitInput, iter_slices
from foldwise.flows.training.step_errors import handle_step_errors
from foldwise.monoids.blocks import Block, BlockEncoder, BlockFunction, Blocks, Piece, stack_pieces
from foldwise.monoids.monoid import combine_all

# An executor holds the encoded rows of a partition in memory while it sorts them into blocks.
_MAX_PARTITION_GROUPS = 4


class SparkBlocks(Blocks):
    """The same blocks as the local backend makes of `batches`, until `resources` is closed."""

    def __init__(self, encoder: BlockEncoder, batches: FitInput, resources: ExitStack) -> None:
        super().__init__()
        dataset, task = batches.models.dataset, batches.reduction.task
        assert isinstance(dataset, SparkDataset)
        self._dataset, core_count = dataset, dataset.cluster.core_count
        groups = encoder.group_batches(len(batches.indices))
        rounds = math.ceil(len(groups) / _MAX_PARTITION_GROUPS / core_count)
        self._group_ranges = split_evenly(len(groups), rounds * core_count)
        destinations = {
            index: (partition, group)
            for partition, group_range in enumerate(self._group_ranges)
            for group in group_range
            for index in groups[group]
            if not batches.reduction.is_idle(index)
        }
        models = ModelSnapshot(batches.models, dataset, [task])
        shards = dataset.get_shards(models.names).rdd
        pieces = shards.map(partial(_encode_batches, encoder, models, task, destinations))
        self._blocks = pieces.shuffle(len(self._group_ranges)).map(partial(_assemble, encoder))
        self._is_stored = False
        resources.callback(lambda: self._blocks.unpersist())

    def aggregate(self, lift: BlockFunction[Any]) -> Any:
        with self._update_blocks() as blocks:
            rdd = reduce_tree(blocks, self._group_ranges, partial(_lift_groups, lift))
            return self._dataset.collect(rdd)[0]

    def shuffle[T](
        self,
        partition: BlockFunction[Iterable[tuple[int, Piece]]],
        reduce: Callable[[int, Piece], T],
        keys: Sequence[int],
    ) -> Iterator[tuple[int, T]]:
        with self._update_blocks() as blocks:
            pieces = blocks.map(partial(_partition_blocks, partition, keys)).shuffle(len(keys))
            return iter(self._dataset.collect(pieces.map(partial(_reduce_pieces, reduce, keys))))

    @contextmanager
    def _update_blocks(self) -> Iterator[DistributedCollection]:
        """Yield the updated blocks, which the enclosed Spark job computes and stores."""
        if not (updates := self.pop_updates()) and self._is_stored:
            yield self._blocks
            return
        updated = self._blocks.map(partial(_apply_updates, updates)).checkpoint()
        try:
            yield updated
        except BaseException:
            updated.unpersist()
            raise
        self._blocks.unpersist()
        self._blocks, self._is_stored = updated.forget_stages(), True


def _encode_batches(
    encoder: BlockEncoder,
    models: ModelSnapshot,
    task: Task,
    destinations: dict[int, tuple[int, int]],
    _: int,
    tables: IndexedTables,
) -> Iterator[tuple[int, Any]]:
    for index, table in tables:
        if index in destinations:
            (partition, group), snapshot = destinations[index], models.with_table(table)
            task = task._replace(batch=index)
            with handle_step_errors():
                inputs = BatchEvaluator([task], snapshot, snapshot.dataset).get_inputs(task)
                yield partition, (group, index, list(encoder.iter_pieces(iter_slices(inputs))))


def _assemble(encoder: BlockEncoder, _: int, items: Iterator[Any]) -> Iterator[Block]:
    groups: defaultdict[int, dict[int, Any]] = defaultdict(dict)
    for group, index, pieces in items:
        groups[group][index] = pieces
    for group in sorted(groups):
        batches = groups.pop(group)
        yield from encoder.iter_blocks(group, chain(*map(batches.pop, sorted(batches))))


def _apply_updates(
    updates: Sequence[BlockFunction[object]], _: int, blocks: Iterator[Block]
) -> Iterator[Block]:
    for block in blocks:
        for update in updates:
            update(block)
        yield block


def _lift_groups(
    lift: BlockFunction[Any], _: int, blocks: Iterator[Block]
) -> Iterator[IndexedSummary]:
    for group, members in groupby(blocks, lambda block: block["index"][0]):
        yield group, combine_all(map(lift, members))


def _partition_blocks(
    partition: BlockFunction[Iterable[tuple[int, Piece]]],
    keys: Sequence[int],
    _: int,
    blocks: Iterator[Block],
) -> Iterator[tuple[int, Any]]:
    indices = {key: index for index, key in enumerate(keys)}
    for block in blocks:
        yield from ((indices[key], (block["index"], piece)) for key, piece in partition(block))


def _reduce_pieces(
    reduce: Callable[[int, Piece], Any], keys: Sequence[int], index: int, items: Iterator[Any]
) -> Iterator[tuple[int, Any]]:
    pieces = dict(items)
    yield keys[index], reduce(keys[index], stack_pieces(list(map(pieces.pop, sorted(pieces)))))
