"""Factorization in order of first appearance, with little memory beyond the input."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# Arrow's hash table takes up to 160 bytes per value, so it gets about this many values at a time.
_CHUNK_SIZE = 250_000
_MAX_BUCKETS = 64


def factorize_values(values: pa.Array) -> tuple[pa.Array, NDArray[Any]]:
    """Return the distinct `values` and the code of each value. `values` must have no nulls."""
    if len(values) <= _CHUNK_SIZE:
        encoded = values.dictionary_encode()
        return encoded.dictionary, encoded.indices.to_numpy()
    bucket_count = min(len(values) // _CHUNK_SIZE + 1, _MAX_BUCKETS)
    chunks = (values[start : start + _CHUNK_SIZE] for start in range(0, len(values), _CHUNK_SIZE))
    buckets = np.concatenate([_hash_values(chunk) % bucket_count for chunk in chunks])
    first_indices, is_first = np.empty(len(values), np.int32), np.zeros(len(values), bool)
    for bucket in range(bucket_count):
        rows = np.flatnonzero(buckets == bucket)
        codes = values.take(rows).dictionary_encode().indices.to_numpy()
        first_rows = rows[np.diff(np.maximum.accumulate(codes), prepend=-1) > 0]
        first_indices[rows], is_first[first_rows] = first_rows[codes], True
    ranks = np.cumsum(is_first, dtype=np.int32)[first_indices]
    return values.filter(is_first), np.subtract(ranks, 1, out=ranks)


def _hash_values(values: pa.Array) -> NDArray[Any]:
    """Hash each value as the sum of the bytes of its string form, which is weak but fast."""
    if values.type not in (pa.binary(), pa.large_binary()):
        values = values.cast(pa.large_string())
    _, offsets, data = values.cast(pa.large_binary()).buffers()
    ends: NDArray[Any] = np.frombuffer(offsets, np.int64)[values.offset :][: len(values) + 1]
    start, stop = int(ends[0]), int(ends[-1])
    text: NDArray[Any] = np.frombuffer(data, np.uint8)[start:stop]
    sums: NDArray[Any] = np.zeros(stop - start + 1, np.uint16)
    np.cumsum(text, out=sums[1:])
    offset_sums: NDArray[Any] = sums[ends - start]
    hashes: NDArray[Any] = np.diff(offset_sums)
    return hashes
