"""Blocks in local files, whose passes run on a pool of threads."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.runtime import allocator
from foldwise.backends.runtime.cancellation import check_cancelled
from foldwise.backends.runtime.isolation import run_isolated
from foldwise.backends.runtime.thread_pool import create_thread_pool
from foldwise.flows.runtime.block_files import BlockFile, KeyedFile
from foldwise.monoids.blocks import Block, BlockEncoder, BlockFunction, Blocks, Piece, stack_pieces
from foldwise.monoids.monoid import ReductionTree, combine_all
from foldwise.monoids.summaries.counts import ListMonoid
from foldwise.storage.store.runs import open_scratch_directory
from foldwise.storage.store.store import StoreNamespace

# A smaller shuffle does not repay a fork. A resume repeats all keys of an unfinished child.
_MIN_FORKED_BYTES, _MAX_KEYS_PER_CHILD = 16_000_000, 10


class LocalBlocks(Blocks):
    """The blocks of each of `groups` of batches, until `resources` is closed.

    `count_threads` returns how many threads the budget allows at the start of a pass.
    """

    def __init__(
        self,
        encoder: BlockEncoder,
        groups: Sequence[Iterable[Batch]],
        scratch: StoreNamespace,
        resources: ExitStack,
        count_threads: Callable[[], int],
    ) -> None:
        super().__init__()
        self._directory = resources.enter_context(open_scratch_directory(scratch))
        self._count_threads, self._resources = count_threads, resources
        self._pools: dict[int, ThreadPoolExecutor] = {}

        def write_group(group: int) -> list[BlockFile]:
            blocks = encoder.iter_blocks(group, encoder.iter_pieces(groups[group]))
            return list(map(self._write_block, blocks))

        self._groups = list(self._map(write_group, range(len(groups))))
        allocator.release_free_memory()

    def aggregate(self, lift: BlockFunction[Any]) -> Any:
        updates, tree = self.pop_updates(), ReductionTree()

        def lift_group(group: int) -> None:
            tree.add(
                group,
                combine_all(
                    file.apply(updates, lift, self.resident_parts) for file in self._groups[group]
                ),
            )

        for _ in self._map(lift_group, range(len(self._groups))):
            pass
        return tree.pop_total()

    def shuffle[T](
        self,
        partition: BlockFunction[Iterable[tuple[int, Piece]]],
        reduce: Callable[[int, Piece], T],
        keys: Sequence[int],
    ) -> Iterator[tuple[int, T]]:
        key_limit = max(keys, default=0) + 1

        def write_pieces(block: Block) -> ListMonoid:
            path = self._directory / "pieces-{}-{}".format(*block["index"])
            return ListMonoid((KeyedFile(path, partition(block), key_limit),))

        def reduce_key(key: int) -> tuple[int, T]:
            return key, reduce(key, stack_pieces([file[key] for file in files if key in file]))

        files = self.aggregate(write_pieces).items
        process_count = min(self._count_threads(), len(keys))
        if process_count <= 1 or sum(file.size for file in files) < _MIN_FORKED_BYTES:
            return self._map(reduce_key, keys)
        return self._reduce_in_children(reduce_key, keys, key_limit, process_count)

    def _reduce_in_children[T](
        self,
        reduce_key: Callable[[int], tuple[int, T]],
        keys: Sequence[int],
        key_limit: int,
        process_count: int,
    ) -> Iterator[tuple[int, T]]:
        """A reduction makes many short NumPy calls, for which threads would contend for the GIL."""
        share_count = process_count * math.ceil(len(keys) / (process_count * _MAX_KEYS_PER_CHILD))

        def reduce_share(share: int) -> KeyedFile:
            results = map(reduce_key, keys[share::share_count])
            return KeyedFile(self._directory / f"results-{share}", results, key_limit)

        files = self._map(partial(run_isolated, reduce_share), range(share_count))
        for share, file in enumerate(files):
            yield from ((key, file[key]) for key in keys[share::share_count])

    def _write_block(self, block: Block) -> BlockFile:
        return BlockFile(self._directory / "block-{}-{}".format(*block["index"]), block)

    def _map[T](self, function: Callable[[int], T], items: Sequence[int]) -> Iterator[T]:
        def run(item: int) -> T:
            check_cancelled()
            return function(item)

        if (thread_count := min(self._count_threads(), len(items))) <= 1:
            yield from map(run, items)
            return
        if thread_count not in self._pools:
            self._pools[thread_count] = create_thread_pool(thread_count)
            self._resources.callback(self._pools[thread_count].shutdown, cancel_futures=True)
        try:
            yield from self._pools[thread_count].map(run, items)
        except BaseException:  # the next fit must not meet threads that still use the files
            self._pools.pop(thread_count).shutdown(cancel_futures=True)
            raise
