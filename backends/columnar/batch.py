"""Batches of rows: features with their target, weights and fold assignment."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.columns import Array, DictionaryColumn, RowIndexer
from foldwise.backends.columnar.features import BlockMatrix, Features
from foldwise.backends.columnar.table import Table

# Constants, because a slice size that depended on the budget would change floating-point results.
MAX_MATERIALIZED_ELEMENTS = 6_000_000
SLICE_ELEMENTS = 2_000_000
PARTITION_SHIFT = 32


@dataclass(frozen=True, eq=False)
class Batch:
    """Some rows of the data set, at one point of a pipeline.

    Operators receive batches from foldwise and must not modify them. `len(batch)` is the number
    of rows, and `batch.native()` returns X and y in scikit-learn's formats.

    Attributes
    ----------
    X : Table, ndarray, sparse matrix or BlockMatrix
        The features, in their internal representation.
    row_ids : ndarray of int64
        The partition index shifted left by `PARTITION_SHIFT`, plus the row's index in the
        partition. Ascending, unless the rows were shuffled.
    y : Table or None
        The target columns.
    weights : ndarray or None
        The sample weight of each row.
    fold : ndarray or None
        The cross-validation fold assignment of each row.
    extras : Table or None
        Input columns that are needed after the pipeline has transformed X, such as groups or
        protected attributes.
    """

    X: Features
    row_ids: Array
    y: Table | None = None
    weights: Array | None = None
    fold: Array | None = None
    extras: Table | None = None

    def __len__(self) -> int:
        return len(self.row_ids)

    @property
    def nbytes(self) -> int:
        return sum(map(features.count_bytes, self._get_fields().values()))

    @cached_property
    def labels(self) -> DictionaryColumn:
        """The first target column, dictionary-encoded."""
        return columns.dictionary_encode(self.target.columns[0])

    @property
    def target(self) -> Table:
        """`y`, or a `ValueError` if it is None."""
        if self.y is None:
            raise ValueError("this step needs a target; name one with target=")
        return self.y

    def native(self) -> tuple[Any, Any]:
        """Convert the batch to the formats that scikit-learn would receive.

        Returns
        -------
        X : DataFrame, Series, ndarray or sparse matrix
            A copy of the features.
        y : DataFrame, Series, ndarray or None
            A copy of the target, or None if there is no target.
        """
        return features.to_native(self.X), None if self.y is None else self.y.to_native()

    def take(self, rows: RowIndexer) -> Batch:
        """Return the rows that a slice or an index array selects."""
        values = self._get_fields()
        return Batch(**{name: features.take(value, rows) for name, value in values.items()})  # type: ignore[arg-type]

    def iter_slices(self) -> Iterator[Batch]:
        """Yield row slices that are small enough to convert to dense matrices."""
        slices = _split_rows(len(self), self.width)
        return (self if rows is None else self.take(rows) for rows in slices)

    @property
    def width(self) -> int:
        """The number of elements per row that materializing `X` allocates."""
        return self.X.shape[1] if isinstance(self.X, BlockMatrix) and not self.X.is_sparse else 0

    def _get_fields(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, eq=False)
class LazyBatch:
    """A batch that is too large to keep in memory. Each access recomputes it in slices."""

    kernel: Callable[..., Features]
    inputs: tuple[Batch | LazyBatch, ...]
    width: int

    def __len__(self) -> int:
        return len(self.inputs[0])

    @property
    def nbytes(self) -> int:
        return sum(batch.nbytes for batch in self.inputs)

    def take(self, rows: RowIndexer | None) -> Batch:
        batches = [materialize(b) if rows is None else b.take(rows) for b in self.inputs]
        return replace(batches[0], X=self.kernel(*batches))

    def iter_slices(self) -> Iterator[Batch]:
        return map(self.take, _split_rows(len(self), self.width))


def apply_kernel(
    kernel: Callable[..., Features], inputs: Sequence[Batch | LazyBatch], template: Features
) -> Batch | LazyBatch:
    """Apply `kernel` to `inputs`, lazily if the output is large. `template` is a sample output."""
    stored_width = features.count_row_elements(template)
    input_width = max(batch.width for batch in inputs)
    if len(inputs[0]) * stored_width <= MAX_MATERIALIZED_ELEMENTS:
        return stack(list(LazyBatch(kernel, tuple(inputs), input_width).iter_slices()))
    is_dense_blocks = isinstance(template, BlockMatrix) and not template.is_sparse
    output_width = template.shape[1] if is_dense_blocks else stored_width
    return LazyBatch(kernel, tuple(inputs), max(output_width, input_width))


def materialize(batch: Batch | LazyBatch) -> Batch:
    return batch if isinstance(batch, Batch) else batch.take(None)


def stack(batches: Sequence[Batch]) -> Batch:
    """Concatenate the rows of `batches`."""
    if len(batches) == 1:
        return batches[0]
    names = batches[0]._get_fields()
    values: list[Any] = [[getattr(batch, name) for batch in batches] for name in names]
    return Batch(**dict(zip(names, map(features.stack, values), strict=True)))  # type: ignore[arg-type]


def make_row_ids(partition: int, row_count: int) -> Array:
    return np.arange(row_count, dtype=np.int64) + (partition << PARTITION_SHIFT)


def _split_rows(row_count: int, width: int) -> Sequence[slice | None]:
    """Return the row slices to materialize in turn, or `[None]` if all rows fit at once."""
    if row_count * width <= MAX_MATERIALIZED_ELEMENTS:
        return [None]
    return list(columns.split_range(row_count, max(1, SLICE_ELEMENTS // width)))
