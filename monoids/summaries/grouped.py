"""A summary for each distinct value of a column."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.summaries.counts import merge_slots

# Slots are merged in chunks of this size, so that no temporary array is as large as the inputs.
_CHUNK_SLOTS = 1 << 14


class FirstRow(Monoid):
    """The smallest row ID. Unlike a list in order of appearance, it is commutative."""

    NO_ROW: ClassVar[int] = np.iinfo(np.int64).max

    row: Array

    def combine(self, other: Self) -> Self:
        return type(self)(np.minimum(self.row, other.row))


class GroupedSummary(Monoid):
    """Summaries whose arrays have one slot per entry of `values`, then for None and for NaN.

    The last two slots always exist. If they have no rows, they hold zeros or `FirstRow.NO_ROW`.
    """

    values: pa.Array
    parts: tuple[Any, ...]

    def combine(self, other: Self) -> Self:
        """Combine only the slots of shared values and copy the rest, which avoids temporaries."""
        values, (left, right) = merge_slots([self.values, other.values], allow_mixed=True)
        left_slots = np.full(len(values) + 2, -1, np.int32)
        left_slots[left] = np.arange(len(left))
        is_shared = left_slots[right] >= 0
        shared, new = np.flatnonzero(is_shared), np.flatnonzero(~is_shared)

        parts = []
        for left_part, right_part in zip(self.parts, other.parts, strict=True):
            arrays = [array.take(left_slots, axis=0) for array in _get_arrays(left_part)]
            for slots in _iter_chunks(new):
                _put_slots(arrays, right[slots], _take_slots(right_part, slots))
            for slots in _iter_chunks(shared):
                overlap = _take_slots(left_part, left_slots[right[slots]])
                _put_slots(arrays, right[slots], overlap.combine(_take_slots(right_part, slots)))
            parts.append(type(left_part)(*arrays))
        return type(self)(values, tuple(parts))


def _iter_chunks(slots: Array) -> Iterator[Array]:
    return (slots[start : start + _CHUNK_SLOTS] for start in range(0, len(slots), _CHUNK_SLOTS))


def _put_slots(arrays: list[Array], slots: Array, part: Any) -> None:
    for array, values in zip(arrays, _get_arrays(part), strict=True):
        array[slots] = values


def _get_arrays(part: Any) -> list[Array]:
    return [getattr(part, field.name) for field in fields(part)]


def _take_slots(part: Any, slots: Array) -> Any:
    return type(part)(*(array.take(slots, axis=0) for array in _get_arrays(part)))
