"""Sums, lists, and counts of rows and of distinct values."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from foldwise.backends.columnar import columns, features, mixed_types
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import MISSING, Array, Column
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.requests import AggregateRequest


class Sum(Monoid):
    """A number or array under addition."""

    value: Any

    def combine(self, other: Self) -> Self:
        return type(self)(self.value + other.value)


class ListMonoid(Monoid):
    """A tuple under concatenation, in row order."""

    items: tuple[Any, ...]

    def combine(self, other: Self) -> Self:
        return type(self)(self.items + other.items)


class ValueCounts(Monoid):
    """The count of each value of a column. The last two `counts` are those of None and NaN."""

    values: pa.Array
    counts: Array

    @classmethod
    def from_column(
        cls, column: Column, weights: Array | None = None, ordered: bool = False
    ) -> Self:
        """Count the values of `column`, summing `weights` if they are not None.

        With `ordered`, and if batches are combined in row order, `values` is in order of first
        appearance.
        """
        encoded = columns.dictionary_encode(column, allow_mixed=True)
        counts = encoded.count_values()
        codes = encoded.codes
        used = pd.unique(codes[codes >= 0]) if ordered else np.flatnonzero(counts[:-2])
        if weights is not None:
            counts = encoded.count_values(weights)
        return cls(encoded.values.take(used), counts[np.append(used, (-2, -1))])

    def combine(self, other: Self) -> Self:
        values, (left, right) = merge_slots([self.values, other.values], allow_mixed=True)
        counts = np.zeros(len(values) + 2, np.result_type(self.counts, other.counts))
        counts[left] = self.counts
        counts[right] += other.counts
        return type(self)(values, counts)

    def to_sorted(self, dtype: Any = None, name: Hashable = None) -> tuple[Array, Array]:
        """Return the sorted values and their counts, None and NaN last. Errors cite column `name`."""
        if mixed_types.is_mixed(self.values):
            raise mixed_types.make_mixed_type_error(mixed_types.decode(self.values), name)
        values, order = sort_values(self.values)
        missing = self.counts[-2:] > 0
        if missing.any():
            is_float = values.dtype.kind == "f" and not missing[0]
            values = np.append(values, [np.nan] if is_float else MISSING[missing])
        counts = np.append(self.counts[order], self.counts[-2:][missing])
        return np.require(values, dtype, "W"), counts


def sort_values(values: pa.Array) -> tuple[Array, Array]:
    """Return `values` in ascending order as a NumPy array, and the indices that sort them."""
    order = pc.sort_indices(values).to_numpy()
    return values.take(order).to_numpy(zero_copy_only=False), order


def merge_slots(values: Sequence[pa.Array], allow_mixed: bool) -> tuple[pa.Array, list[Array]]:
    """Return the union of `values` and each array's indices into it, followed by None's and NaN's."""
    union, mappings = columns.unify_dictionaries(values, allow_mixed)
    missing = np.arange(len(union), len(union) + 2, dtype=np.int32)
    return union, [np.append(mapping, missing) for mapping in mappings]


def count_rows(batch: Batch) -> Sum:
    return Sum(len(batch))


def count_weighted_rows(batch: Batch) -> Sum:
    return Sum(len(batch) if batch.weights is None else np.count_nonzero(batch.weights))


def count_labels(batch: Batch, weighted: bool = False) -> ValueCounts:
    return ValueCounts.from_column(batch.labels, batch.weights if weighted else None)


def count_values(batch: Batch) -> tuple[ValueCounts, ...]:
    return tuple(map(ValueCounts.from_column, features.to_table(batch.X).columns))


def count_nnz(batch: Batch) -> Sum:
    """Return the number of stored values (all, in a dense matrix) and the number of elements."""
    element_count = len(batch) * batch.X.shape[1]
    nnz = features.to_numeric_matrix(batch.X).nnz if features.is_sparse(batch.X) else element_count
    return Sum(np.array([nnz, element_count]))


ROW_COUNT = AggregateRequest(count_rows, view="source")
WEIGHTED_ROW_COUNT = AggregateRequest(count_weighted_rows, view="source")
LABEL_COUNTS = AggregateRequest(count_labels, view="source")
WEIGHTED_LABEL_COUNTS = AggregateRequest(count_labels, {"weighted": True}, view="source")
VALUE_COUNTS = AggregateRequest(count_values)
NNZ_COUNT = AggregateRequest(count_nnz)
