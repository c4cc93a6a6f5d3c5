"""Lookup of a batch's values in the categories of a fitted step."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from foldwise.backends.columnar import mixed_types
from foldwise.backends.columnar.columns import NAN, NONE, Array, DictionaryColumn, is_text

UNKNOWN = -1


class CategoryLookup:
    """An index that is built once, so that a lookup's cost barely depends on the category count."""

    def __init__(self, categories: Array) -> None:
        missing_mask = pd.isna(categories)
        self._missing = np.full(2, UNKNOWN)
        for index in np.flatnonzero(missing_mask):
            self._missing[NONE if categories[index] is None else NAN] = index
        is_strings = pd.api.types.infer_dtype(categories) == "string" and not missing_mask.all()
        self._index = (_SortedIndex if is_strings else _HashIndex)(categories, missing_mask)

    def __call__(self, column: DictionaryColumn) -> Array:
        """Return the category index of each entry of `column.get_dictionary()`, or `UNKNOWN`."""
        return np.concatenate([self._index.find(column.values), self._missing])


class _SortedIndex:
    """Binary search on strings. Arrow needs less memory than pandas, and releases the GIL."""

    def __init__(self, categories: Array, missing_mask: Array) -> None:
        strings = pa.array(categories, pa.large_string(), mask=missing_mask)
        order = pc.sort_indices(strings)[: len(strings) - strings.null_count].cast(pa.int32())
        self._strings, self._indices = strings.take(order), order.to_numpy()

    def find(self, values: pa.Array) -> Array:
        if not is_text(values.type):
            decoded = mixed_types.decode(values)
            values = pa.array([value if isinstance(value, str) else None for value in decoded])
        values = values.cast(pa.large_string())
        # Consecutive searches for sorted queries touch the same memory, which is in the CPU cache.
        order = pc.sort_indices(values).to_numpy()[: len(values) - values.null_count]
        queries = values.take(order)
        positions = np.minimum(pc.search_sorted(self._strings, queries), len(self._strings) - 1)
        is_match = np.asarray(pc.equal(self._strings.take(positions), queries))
        indices = np.full(len(values), UNKNOWN)
        indices[order[is_match]] = self._indices[positions[is_match]]
        return indices


class _HashIndex:
    def __init__(self, categories: Array, missing_mask: Array) -> None:
        self._indices = np.append(np.flatnonzero(~missing_mask), UNKNOWN)
        keys = categories[~missing_mask]
        if pd.api.types.infer_dtype(keys) == "boolean":  # only pandas distinguishes True from 1
            keys = keys.astype(np.int8)
        self._index = pd.Index(keys, dtype=keys.dtype, tupleize_cols=False)
        self._index.get_indexer(self._index[:1])  # builds the hash table before threads share it

    def find(self, values: pa.Array) -> Array:
        decoded = mixed_types.decode(values)
        decoded = decoded.astype(self._index.dtype) if decoded.dtype == bool else decoded
        positions = self._index.get_indexer(pd.Index(decoded, dtype=decoded.dtype))
        return np.asarray(self._indices[positions])
