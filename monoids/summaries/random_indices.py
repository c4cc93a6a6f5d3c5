"""Reproduces the rows that NumPy would sample from the full data set, without loading it.

One pass sums the weights of each chunk of rows. With those totals, the next pass can locate any
position in the cumulative weights.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from foldwise.backends.columnar import batch as batches
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import ListMonoid

type WeightFunction = Callable[[Batch], Array]
type View = Callable[[Batch], Any] | None

_MAX_PERMUTATION_SIZE = 1 << 21
_SWAP_CHUNK_SIZE = 1 << 16


class ChunkTotals(Monoid):
    """The first row ID and the totals of each chunk of rows that was lifted."""

    first: Array
    totals: Array

    @classmethod
    def from_batch(cls, batch: Batch, totals: Any) -> Self:
        return cls(batch.row_ids[:1].copy(), np.array([totals]))

    def combine(self, other: Self) -> Self:
        first = np.append(self.first, other.first)
        return type(self)(first, np.concatenate([self.totals, other.totals]))

    def __getitem__(self, column: int) -> Self:
        return type(self)(self.first, self.totals[:, column])

    @property
    def total(self) -> Any:
        return np.cumsum(self.totals, axis=0)[-1]

    def get_batch_offsets(self, batch: Batch, positions: Array) -> Array:
        """Return the ascending `positions` that fall in `batch`, relative to its start."""
        bounds = np.append(0, np.cumsum(self.totals))
        chunk = np.searchsorted(self.first, batch.row_ids[0])
        start, end = np.searchsorted(positions, bounds[chunk : chunk + 2])
        return np.asarray(positions[start:end] - bounds[chunk])


def request_chunk_totals(weigh: WeightFunction) -> AggregateRequest:
    return AggregateRequest(_sum_weights, {"weigh": weigh}, ordered=True)


def find_rows(
    positions: Array, chunks: ChunkTotals, weigh: WeightFunction, view: View = None
) -> FitGenerator[Batch]:
    """Return the row at which the cumulative sum of `weigh` exceeds each of `positions`.

    If `view` is not None, it computes the X that is returned for these rows.
    """
    positions = np.minimum(positions, np.nextafter(chunks.total, 0))
    order = np.argsort(positions, kind="stable")
    options = {"positions": positions[order], "chunks": chunks, "weigh": weigh, "view": view}
    selected = yield AggregateRequest(_select_rows, options, ordered=True)
    rows = batches.stack(selected.items)
    return rows if (np.diff(order) == 1).all() else rows.take(np.argsort(order))


def draw_permutation_prefix(rng: np.random.RandomState, count: int, size: int) -> Array:
    """Return `rng.permutation(count)[:size]`, using memory that is independent of `count`.

    The shuffle is replayed backwards, tracking only the positions that end in the prefix.
    """
    if count <= _MAX_PERMUTATION_SIZE:
        return rng.permutation(count)[:size].copy()
    tracked = {position: position for position in range(size)}
    for positions, partners in _iter_reversed_swaps(rng, count):
        is_tracked = np.isin(partners, np.fromiter(tracked, np.int64, size))
        is_tracked |= (partners >= positions[0]) | (positions < size)
        for pair in zip(positions[is_tracked].tolist(), partners[is_tracked].tolist(), strict=True):
            swaps = pair, pair[::-1]
            moves = [(new, tracked.pop(old)) for old, new in swaps if old in tracked]
            tracked.update(moves)
    return np.array(sorted(tracked, key=tracked.__getitem__))


def _iter_reversed_swaps(rng: np.random.RandomState, count: int) -> Iterator[tuple[Array, Array]]:
    """Yield the swaps of a shuffle in reverse. `rng` ends in the state that follows the shuffle."""

    def draw_swaps(end: int) -> tuple[Array, Array]:
        positions = np.arange(end - 1, max(end - 1 - _SWAP_CHUNK_SIZE, 0), -1)
        return positions[::-1], rng.randint(positions + 1)[::-1]

    states = {}
    for end in range(count, 1, -_SWAP_CHUNK_SIZE):
        states[end] = rng.get_state()
        draw_swaps(end)
    final = rng.get_state()
    for end, state in reversed(states.items()):
        rng.set_state(state)
        yield draw_swaps(end)
    rng.set_state(final)


def _sum_weights(batch: Batch, weigh: WeightFunction) -> ChunkTotals:
    return ChunkTotals.from_batch(batch, weigh(batch).sum())


def _select_rows(
    batch: Batch, positions: Array, chunks: ChunkTotals, weigh: WeightFunction, view: View
) -> ListMonoid | None:
    if not len(positions := chunks.get_batch_offsets(batch, positions)):
        return None
    rows = np.searchsorted(np.cumsum(weigh(batch)), positions, "right")
    selected = batch.take(np.minimum(rows, len(batch) - 1))
    X = selected.X if view is None else view(selected)
    return ListMonoid((replace(selected, X=X, y=None, fold=None, extras=None),))
