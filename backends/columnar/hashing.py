"""Hashes of rows, which depend only on their values."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.columns import Array, Column


def hash_rows(parts: Sequence[Column], seed: int) -> Array:
    """Return a uint64 for each row of the columns `parts`."""
    state: Array = pd.util.hash_array(np.full(len(parts[0]), seed, np.int64))
    for part in parts:
        state = pd.util.hash_array(state ^ _to_bits(part))
    return state


def _to_bits(column: Column) -> Array:
    """Return 64 bits per row. Numbers convert by value, so a wider dtype gives the same hash."""
    if isinstance(column, np.ndarray):
        floats = np.where(np.isnan(column), np.nan, column + np.float64(0))
        return np.asarray(floats.view(np.uint64))
    encoded = columns.dictionary_encode(column)
    values = encoded.values.to_numpy(zero_copy_only=False)
    is_numeric = values.dtype.kind in "biuf"
    hashes = _to_bits(values) if is_numeric else pd.util.hash_array(values, categorize=False)
    return np.asarray(np.append(hashes, _to_bits(np.full(2, np.nan)))[encoded.codes])
