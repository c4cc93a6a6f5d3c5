"""Features as integer codes, so that a histogram needs no sorting.

A column with few distinct values has one code per value. In any other column a code stands for a
range of values, and the values are kept too. As in scikit-learn's trees, values are float32.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block, Piece
from foldwise.monoids.monoid import Monoid

MISSING_KEY = 0xFFFFFFFF
#: scikit-learn never splits between values that are this close.
MIN_GAP = np.float32(1e-7)
_SIGN_BIT = _ZERO_KEY = 0x80000000
_MIN_KEY, _MAX_KEY = 0x00800000, 0xFF7FFFFF  # of finite values
_MAX_VALUES, _MAX_TOTAL_VALUES, _MIN_VALUES = 4096, 1 << 19, 4
_MAX_RANGES, _MAX_HISTOGRAM_SUMS = 256, 1 << 21
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15


def to_keys(values: Array) -> Array:
    """Map float32 `values` to uint32 keys with the same order. NaN has `MISSING_KEY`."""
    bits = (values + 0).view(np.int32)  # the addition turns -0.0 into 0.0
    keys: Array = (bits ^ (bits >> 31 | -_SIGN_BIT)).view(np.uint32)
    keys[np.isnan(values)] = MISSING_KEY
    return keys


def to_values(keys: Array) -> Array:
    """Invert `to_keys`. The upper half of 64-bit `keys` is ignored."""
    bits = keys.astype(np.uint32).view(np.int32)
    values: Array = (bits ^ (~bits >> 31 | -_SIGN_BIT)).view(np.float32)
    return values


def pack_keys(groups: Any, keys: Any) -> Array:
    """Return int64 keys that are ordered by group, and then by key."""
    packed: Array = np.asarray(groups, np.int64) << 32 | keys
    return packed


def find_run_starts(values: Array) -> Array:
    """Return the index at which each run of equal `values` starts."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return np.flatnonzero(is_start)


def split_by_size(sizes: Array, limit: int) -> Iterator[slice]:
    """Yield slices of consecutive items whose `sizes` add up to about `limit`."""
    groups = (np.cumsum(sizes) - sizes) // limit
    for start, stop in pairwise(np.flatnonzero(np.diff(groups, prepend=-1, append=-1))):
        yield slice(start, stop)


def take_rows(matrix: Any, rows: Array) -> Any:
    """Return `rows` of a sparse `matrix`, or of a dense one in column-major order."""
    return matrix[rows] if sparse.issparse(matrix) else matrix.T.take(rows, axis=-1).T


def _sort_unique(*arrays: Array) -> Array:
    values: Array = np.sort(np.concatenate(arrays))
    return values[find_run_starts(values)]


class DistinctValues(Monoid):
    """The distinct values of each column as packed `keys`, or a sample if there are too many.

    A column at level L keeps the values whose hash starts with L zero bits.
    """

    keys: Array
    levels: Array
    #: The most values of one column.
    capacity: int

    @classmethod
    def from_matrix(cls, X: Any, channel_count: int) -> Self:
        """With many channels, each code makes a histogram larger, so fewer values are kept."""
        total = min(_MAX_TOTAL_VALUES, _MAX_HISTOGRAM_SUMS // channel_count)
        capacity = max(min(total // X.shape[1], _MAX_VALUES), _MIN_VALUES)
        if sparse.issparse(X):
            columns, values = X.indices, X.data
        else:
            ordered = np.sort(X.T, axis=1)
            is_first = np.ones(ordered.shape, bool)
            is_first[:, 1:] = ordered[:, 1:] > ordered[:, :-1]
            indices = np.flatnonzero(is_first)
            columns, values = indices // len(X), ordered.reshape(-1).take(indices)
        keys = _sort_unique(pack_keys(columns, to_keys(values)))
        return cls(keys, np.zeros(X.shape[1], np.uint8), capacity).limit_values()

    def combine(self, other: Self) -> Self:
        levels = np.maximum(self.levels, other.levels)
        return type(self)(_sort_unique(self.keys, other.keys), levels, self.capacity).limit_values()

    def limit_values(self, sample_size: int = _MAX_VALUES) -> Self:
        """Raise the levels until each column fits. A sampled one keeps at most `sample_size`."""
        keys, levels, width = self.keys, self.levels, len(self.levels)
        hashes = keys.view(np.uint64) * np.uint64(_HASH_MULTIPLIER)
        hashes = (hashes ^ hashes >> 29) * np.uint64(_HASH_MULTIPLIER) >> 1
        while True:
            is_sampled = hashes >> (63 - levels).take(keys >> 32) == 0
            keys, hashes = keys[is_sampled], hashes[is_sampled]
            counts = np.bincount(keys >> 32, minlength=width)
            is_full = (counts > self.capacity) | ((levels > 0) & (counts > sample_size))
            if not is_full.any():
                return type(self)(keys, levels, self.capacity)
            levels = levels + is_full


@dataclass(frozen=True)
class Codebook:
    """The code of a value is the index of the first of the packed `keys` that is not below it.

    The last code of each column is for missing values, and zero has a code of its own if it can
    occur. `is_ranged` marks the columns whose codes are ranges.
    """

    keys: Array
    is_ranged: Array
    is_sparse: bool

    @classmethod
    def from_values(cls, distinct: DistinctValues, is_sparse: bool) -> Self:
        columns, is_ranged = np.arange(len(distinct.levels)), distinct.levels > 0
        keys = _sort_unique(
            distinct.limit_values(_MAX_RANGES).keys,
            pack_keys(columns, MISSING_KEY),
            pack_keys(columns[is_ranged | is_sparse], _ZERO_KEY),
            pack_keys(columns[is_ranged], _ZERO_KEY - 1),
            pack_keys(columns[is_ranged], _MAX_KEY),
        )
        return cls(keys, is_ranged, is_sparse)

    @property
    def width(self) -> int:
        return len(self.is_ranged)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(len(self.keys))

    @cached_property
    def starts(self) -> Array:
        """The first code of each column, followed by the number of codes."""
        return self.keys.searchsorted(pack_keys(np.arange(self.width + 1), 0))

    @cached_property
    def zero_codes(self) -> Array:
        return self.keys.searchsorted(pack_keys(np.arange(self.width), _ZERO_KEY))

    @cached_property
    def high_keys(self) -> Array:
        return self.keys.astype(np.uint32)

    @cached_property
    def low_keys(self) -> Array:
        following = np.roll(self.high_keys, 1) + 1
        following[self.starts[:-1]] = _MIN_KEY
        is_range = self.is_ranged[self.keys >> 32] & (self.high_keys != MISSING_KEY)
        return np.where(is_range, following, self.high_keys)

    @cached_property
    def has_close_values(self) -> Array:
        """Whether each column may have two values between which scikit-learn does not split."""
        close_keys = self.keys[1:][self._values[1:] <= self._values[:-1] + MIN_GAP]
        return self.is_ranged | np.isin(np.arange(self.width), close_keys >> 32)

    @cached_property
    def _values(self) -> Array:
        return to_values(self.keys)

    def encode(self, X: Any) -> Piece:
        """Return the "codes" of `X`, and as "values" all of a sparse `X` or its ranged columns.

        Dense parts are column-major, because a node reads few columns of many rows.
        """
        if sparse.issparse(X):
            data = self._find_codes(pack_keys(X.indices, to_keys(X.data)))
            return {"codes": sparse.csr_matrix((data, X.indices, X.indptr), X.shape), "values": X}
        codes = np.empty(X.shape, self.dtype, order="F")
        for index, column in enumerate(X.T):
            indices, bits = pd.factorize(np.ascontiguousarray(column).view(np.int32))
            keys = pack_keys(index, to_keys(bits.view(np.float32)))
            self._find_codes(keys).take(indices, out=codes[:, index], mode="clip")
        return {"codes": codes, "values": np.asfortranarray(X[:, self.is_ranged])}

    def decode(self, block: Block, rows: Array) -> Any:
        """Return `rows` of `block` as the float32 matrix that scikit-learn's trees take."""
        if sparse.issparse(values := block["values"]):
            return values[rows]
        X = self._values.take(take_rows(block["codes"], rows).T).T
        if values.shape[1]:
            X[:, self.is_ranged] = take_rows(values, rows)
        return X

    def get_values(self, block: Block, rows: Array, columns: Array) -> Array:
        """Return the value of each pair of `rows` and `columns`."""
        if sparse.issparse(stored := block["values"]):
            return np.asarray(stored[rows, columns]).ravel() if len(rows) else np.empty(0, "f4")
        values: Array = self._values.take(block["codes"].T.take(columns * len(stored) + rows))
        if stored.shape[1]:
            indices = np.flatnonzero(self.is_ranged.take(columns))
            stored_columns = (np.cumsum(self.is_ranged) - 1).take(columns.take(indices))
            values[indices] = stored.T.take(stored_columns * len(stored) + rows.take(indices))
        return values

    def _find_codes(self, keys: Array) -> Array:
        # A binary search is several times faster on sorted keys.
        codes, order = np.empty(len(keys), self.dtype), keys.argsort()
        codes[order] = self.keys.searchsorted(keys.take(order))
        return codes
