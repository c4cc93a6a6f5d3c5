"""One ordered set of categories for all batches of a categorical column."""

import heapq
from dataclasses import dataclass
from functools import lru_cache, reduce
from graphlib import CycleError, TopologicalSorter
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.columns import NAN, Array
from foldwise.backends.errors import DataError
from foldwise.storage.serialization.codec import register_dataclass

_MAX_CACHED_BYTES = 8192  # of a dictionary


@register_dataclass
@dataclass(frozen=True, eq=False)
class CategorySet:
    """The union of the categories of several batches, by first appearance as in pandas.

    `positions` has the sort key of the first batch with each value, so that the union does not
    depend on the order of merging. `orders` has the distinct category lists of ordered batches.
    """

    values: pd.Index
    positions: Array
    orders: tuple[tuple[Any, ...], ...]

    @classmethod
    def from_dtype(cls, dtype: pd.CategoricalDtype, position: str = "") -> CategorySet:
        values = dtype.categories
        positions = np.array([position], object).repeat(len(values))
        return cls(values, positions, (tuple(values.tolist()),) if dtype.ordered else ())

    def is_superset(self, other: CategorySet) -> bool:
        """Return whether merging `other` leaves the categories and their order unchanged."""
        if any(order not in self.orders for order in other.orders):
            return False
        return columns.is_equal_index(self.values, other.values) or self._has_all_earlier(other)

    def _has_all_earlier(self, other: CategorySet) -> bool:
        """Return whether this set has each value of `other`, at the same or an earlier position."""
        if self.values.dtype != other.values.dtype:
            return False
        indices = columns.find_indices(self.values, other.values)
        is_shared = indices >= 0
        is_earlier = self.positions[is_shared] <= other.positions[indices[is_shared]]
        return int(is_earlier.sum()) == len(other.values)

    def merge(self, other: CategorySet) -> CategorySet:
        orders = tuple(dict.fromkeys(self.orders + other.orders))
        if columns.is_equal_index(self.values, other.values):
            return CategorySet(self.values, np.minimum(self.positions, other.positions), orders)
        if self._has_all_earlier(other):
            return CategorySet(self.values, self.positions, orders)
        positions = np.concatenate([self.positions, other.positions])
        indices = np.argsort(positions, kind="stable")
        values = self.values.append(other.values)[indices]
        is_first = ~values.duplicated()
        return CategorySet(values[is_first], positions[indices][is_first], orders)

    def sort(self, name: Any) -> pd.Index:
        """Return `values` in an order that satisfies all `orders`, or raise `DataError`."""
        if not self.orders or self.orders == (tuple(self.values.tolist()),):
            return self.values
        sorter = TopologicalSorter[int](dict.fromkeys(range(len(self.values)), ()))
        for order in self.orders:
            for lower, higher in pairwise(self.values.get_indexer(order).tolist()):
                sorter.add(higher, lower)
        try:
            sorter.prepare()
        except CycleError as error:
            cycle = " < ".join(map(repr, self.values[error.args[1]].tolist()))
            raise DataError(
                f"The ordered categories of column {name!r} conflict between files or row groups "
                f"({cycle}); write the data again with one order."
            ) from None
        ready: list[int] = []
        indices = []
        while sorter.is_active():
            for index in sorter.get_ready():
                heapq.heappush(ready, index)
            indices.append(heapq.heappop(ready))
            sorter.done(indices[-1])
        return self.values[indices]


def convert_dictionary(name: str, values: pa.ChunkedArray) -> pd.Series:
    """Convert a dictionary column, whose chunks may have different dictionaries, to a categorical."""
    parts = []
    chunks = [chunk for chunk in values.chunks if len(chunk) or len(chunk.dictionary)]
    chunks = chunks or [pa.array([], values.type)]
    for dictionary, equal_chunks in groupby(chunks, lambda chunk: chunk.dictionary):
        index_map, dtype = _factorize_dictionary(dictionary, values.type.ordered)
        codes = columns.to_codes(pa.concat_arrays([chunk.indices for chunk in equal_chunks]))
        if len(codes) and (codes.min() < NAN or codes.max() >= len(dictionary)):
            raise pa.ArrowInvalid(f"an index is outside the {len(dictionary)} dictionary values")
        codes = codes if index_map is None else np.append(index_map, NAN)[codes]
        parts.append(columns.from_codes(codes, dtype))
    if len(parts) == 1:
        return parts[0]
    union = reduce(CategorySet.merge, (CategorySet.from_dtype(part.dtype) for part in parts))
    dtype = pd.CategoricalDtype(union.sort(name), values.type.ordered)
    return pd.concat([columns.to_categorical(part, dtype) for part in parts], ignore_index=True)


def _factorize_dictionary(
    dictionary: pa.Array, ordered: bool
) -> tuple[Array | None, pd.CategoricalDtype]:
    """Return the code of each value of `dictionary`, or None if that is its index, and the dtype."""
    dictionary.validate(full=True)
    is_cacheable = columns.is_text(dictionary.type) and dictionary.nbytes <= _MAX_CACHED_BYTES
    if is_cacheable and (dtype := _get_text_dtype(tuple(dictionary.to_pylist()), ordered)):
        return None, dtype
    codes, unique_values = pd.factorize(dictionary.to_pandas())
    dtype = pd.CategoricalDtype(unique_values, ordered)
    # A dictionary may hold duplicates and nulls.
    return (codes if len(unique_values) < len(dictionary) else None), dtype


@lru_cache(maxsize=256)
def _get_text_dtype(values: tuple[str | None, ...], ordered: bool) -> pd.CategoricalDtype | None:
    """Return the dtype with the categories `values`, or None if they have a duplicate or a null.

    Batches mostly repeat one dictionary, and the dtype costs more to create than their codes.
    """
    if None in values or len(set(values)) < len(values):
        return None
    return pd.CategoricalDtype(pd.Index(values, dtype="str"), ordered)
