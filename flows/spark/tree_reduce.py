"""Reduction on the executors, in the same tree as the pandas backend and so with equal results."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched
from operator import itemgetter
from typing import Any

from foldwise.backends.spark.rdd import DistributedCollection
from foldwise.monoids.monoid import ReductionTree, combine_all

#: The index of a batch, and the summary of a subtree that starts at that batch.
type IndexedSummary = tuple[int, Any]
#: Maps a partition's index and items to their summaries, in batch order.
type Lift = Callable[[int, Iterator[Any]], Iterator[IndexedSummary]]
_FAN_IN = 16


def reduce_tree(
    rdd: DistributedCollection, batch_ranges: Sequence[range], lift: Lift
) -> DistributedCollection:
    """Return a collection whose only item is the total of the summaries that `lift` yields."""
    while True:
        rdd = rdd.map(partial(_reduce_partition, batch_ranges, lift))
        if len(batch_ranges) == 1:
            return rdd
        groups = batched(batch_ranges, _FAN_IN, strict=False)
        batch_ranges = [range(group[0].start, group[-1].stop) for group in groups]
        rdd, lift = rdd.shuffle(len(batch_ranges)), _sort_summaries


def combine_subtrees(
    batches: range, summaries: Iterable[IndexedSummary]
) -> Iterator[IndexedSummary]:
    """Combine the sorted `summaries` into the largest complete subtrees within `batches`."""
    summaries, start = iter(summaries), batches.start
    item = next(summaries, None)
    while start < batches.stop:
        size = 1 << (batches.stop - start).bit_length() - 1
        size, tree = min(size, start & -start or size), ReductionTree()
        for leaf in range(size):
            # The summary of a subtree takes its first leaf, and the other leaves are None.
            if item and item[0] == start + leaf:
                tree.add(leaf, item[1])
                item = next(summaries, None)
            else:
                tree.add(leaf, None)
        yield start, tree.pop_total()
        start += size


def _reduce_partition(
    batch_ranges: Sequence[range], lift: Lift, index: int, items: Iterator[Any]
) -> Iterator[Any]:
    subtrees = combine_subtrees(batch_ranges[index], lift(index, items))
    if len(batch_ranges) == 1:
        yield combine_all(summary for _, summary in subtrees)
    else:
        yield from ((index // _FAN_IN, subtree) for subtree in subtrees)


def _sort_summaries(_: int, summaries: Iterator[IndexedSummary]) -> Iterator[IndexedSummary]:
    return iter(sorted(summaries, key=itemgetter(0)))
