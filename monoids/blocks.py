"""Blocks: a step's input, encoded once and kept with per-row state for many short passes.

Trees make thousands of passes over compact codes. They are too short to be tasks of their own, and
each one updates state such as a row's node or score. The blocks live in the store's scratch space
or on Spark's executors, so the memory of a pass does not depend on the number of rows.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import SLICE_ELEMENTS, Batch

#: Named parts. The part "index" identifies the block. To change a part, assign a new array,
#: which must not be a view of a part, or the same one if it is writeable.
type Block = MutableMapping[str, Any]
#: Arrays or CSR matrices, each with one row per row of a batch.
type Piece = dict[str, Any]
type BlockFunction[T] = Callable[[Block], T]

MAX_BLOCK_ROWS, MAX_BLOCK_BYTES = 1 << 18, 32_000_000


def get_row_limit(row_size: float) -> int:
    """Return the rows of a block if each takes `row_size` bytes, with its state."""
    return max(min(MAX_BLOCK_ROWS, int(MAX_BLOCK_BYTES / row_size)), 1)


@dataclass(frozen=True)
class BlockEncoder:
    """The conversion of a step's input to blocks, whose boundaries depend only on the data.

    `encode` maps a batch to a piece. Consecutive pieces are concatenated, and `finish` may then
    replace the parts. `row_count` is that of the input, and `row_limit` the most of one block.
    """

    encode: Callable[[Batch], Piece]
    row_count: int
    row_limit: int
    finish: BlockFunction[object] | None = None

    def group_batches(self, batch_count: int) -> list[range]:
        """Return the ranges of batches whose rows may share a block."""
        step = max(self.row_limit * batch_count // self.row_count, 1)
        return [range(batch_count)[start : start + step] for start in range(0, batch_count, step)]

    def iter_pieces(self, batches: Iterable[Batch]) -> Iterator[tuple[int, Piece]]:
        """Yield the row count and the piece of each slice of at most `row_limit` rows."""
        for batch in batches:
            limit = min(self.row_limit, SLICE_ELEMENTS / features.count_row_elements(batch.X))
            step = math.ceil(len(batch) / math.ceil(len(batch) / limit))
            for start in range(0, len(batch), step):
                rows = batch if step == len(batch) else batch.take(slice(start, start + step))
                yield len(rows), self.encode(rows)

    def iter_blocks(self, group: int, pieces: Iterable[tuple[int, Piece]]) -> Iterator[Block]:
        """Yield the blocks of the group of batches with the index `group`."""
        pending: list[Piece] = []
        pending_rows, indices = 0, count()
        for row_count, piece in pieces:
            if pending_rows + row_count > self.row_limit:
                pending_rows = 0
                yield self._pop_block(pending, (group, next(indices)))
            pending.append(piece)
            pending_rows += row_count
        if pending:
            yield self._pop_block(pending, (group, next(indices)))

    def _pop_block(self, pieces: list[Piece], index: tuple[int, int]) -> Block:
        block: Block = {**stack_pieces(pieces), "index": index}
        pieces.clear()
        if self.finish:
            self.finish(block)
        return block


def stack_pieces(pieces: Sequence[Piece]) -> Piece:
    return {name: features.stack([piece[name] for piece in pieces]) for name in pieces[0]}


class Blocks(ABC):
    """A collection of blocks. Functions may run in other threads or processes.

    Fits may share blocks, so a fit must assign each part of its state before it reads that part.
    """

    def __init__(self) -> None:
        self._updates: list[BlockFunction[object]] = []
        #: The parts that local blocks keep in memory when they are assigned. The fit budgets them.
        self.resident_parts: Container[str] = ()

    def update(self, function: BlockFunction[object]) -> None:
        """Call `function`, which assigns parts, on each block at the start of the next pass."""
        self._updates.append(function)

    @abstractmethod
    def aggregate(self, lift: BlockFunction[Any]) -> Any:
        """Return the summaries `lift(block)`, combined in a fixed tree.

        `lift` must not assign parts, nor return views of them.
        """

    def shuffle[T](
        self,
        partition: BlockFunction[Iterable[tuple[int, Piece]]],
        reduce: Callable[[int, Piece], T],
        keys: Sequence[int],
    ) -> Iterator[tuple[int, T]]:
        """Yield `key, reduce(key, rows)` for each of `keys`.

        `partition` yields a block's piece for each key, and `rows` are those pieces in block order.
        """
        raise NotImplementedError

    def pop_updates(self) -> list[BlockFunction[object]]:
        updates, self._updates = self._updates, []
        return updates
