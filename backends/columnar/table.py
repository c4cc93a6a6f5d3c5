"""Tables of separate columns, with the format in which scikit-learn would receive them."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.columns import Array, Column, DictionaryColumn, RowIndexer
from foldwise.backends.errors import DataError


@dataclass(frozen=True, eq=False)
class Table:
    """Columns of equal length.

    `form` says whether scikit-learn receives a DataFrame, a Series, or a 2D array of `dtype`.
    Separate columns can be selected and joined without copying, and strings stay dictionary-encoded
    between steps.
    """

    columns: tuple[Column, ...]
    names: tuple[Hashable, ...]
    row_count: int
    form: Literal["frame", "series", "array"] = "frame"
    dtype: str | None = None
    #: The number of rows of a text file that the reader skipped in this partition.
    skipped_rows: int = 0

    @classmethod
    def from_pandas(cls, data: pd.DataFrame | pd.Series) -> Table:
        if isinstance(data, pd.Series):
            return cls((columns.from_pandas(data),), (data.name,), len(data), "series")
        arrays = tuple(columns.from_pandas(column) for _, column in data.items())
        return cls(arrays, tuple(data.columns), len(data))

    @classmethod
    def from_array(cls, array: Array) -> Table:
        """Return a view of a 2D array. Its column names are the column indices."""
        arrays: Iterable[Column] = array.T
        if array.dtype.kind not in "biuf":
            arrays = (columns.from_pandas(pd.Series(column, dtype=object)) for column in array.T)
        names = tuple(range(array.shape[1]))
        return cls(tuple(arrays), names, len(array), "array", array.dtype.str)

    @property
    def shape(self) -> tuple[int, int]:
        return self.row_count, len(self.columns)

    @cached_property
    def nbytes(self) -> int:
        return sum(int(column.nbytes) for column in self.columns)

    @cached_property
    def _indices(self) -> dict[Hashable, int]:
        return {name: index for index, name in enumerate(self.names)}

    def __getitem__(self, name: Hashable) -> Column:
        return self.columns[self._indices[name]]

    def select(self, names: Iterable[Hashable]) -> Table:
        return self.take_columns([self._indices[name] for name in names])

    def take_columns(self, indices: Sequence[int] | Array) -> Table:
        selected = tuple(self.columns[index] for index in indices)
        return replace(self, columns=selected, names=tuple(self.names[index] for index in indices))

    def take(self, rows: RowIndexer) -> Table:
        """Return the rows that a slice or an index array selects."""
        row_count = len(range(self.row_count)[rows]) if isinstance(rows, slice) else len(rows)
        arrays = tuple(columns.take(column, rows) for column in self.columns)
        return replace(self, columns=arrays, row_count=row_count)

    def compact(self) -> Table:
        """Return the table without unused dictionary values."""
        arrays = (c.compact() if isinstance(c, DictionaryColumn) else c for c in self.columns)
        return replace(self, columns=tuple(arrays))

    def to_numpy(self, dtype: Any) -> Array:
        """Return a new column-major 2D array of `dtype`."""
        return self.copy_into(np.empty(self.shape, dtype, order="F"))

    def copy_into(self, array: Array) -> Array:
        for index, column in enumerate(self.columns):
            is_array = isinstance(column, np.ndarray)
            array[:, index] = column if is_array else columns.to_numpy(column, array.dtype)
        return array

    def to_pandas(self, copy: bool = True) -> pd.DataFrame:
        """Return a new DataFrame, which may share memory with the table unless `copy`."""
        dtypes = {getattr(column, "dtype", None) for column in self.columns}
        if len(dtypes) == 1 and isinstance(self.columns[0], np.ndarray):
            frame = pd.DataFrame(self.to_numpy(dtypes.pop()), copy=False)
        else:
            # pandas builds a frame from arrays several times faster than from Series.
            arrays = {
                index: column if isinstance(column, np.ndarray) else columns.to_pandas(column)
                for index, column in enumerate(self.columns)
            }
            frame = pd.DataFrame(arrays, index=pd.RangeIndex(self.row_count), copy=copy)
        frame.columns = pd.Index(self.names, tupleize_cols=False)
        return frame

    def to_arrow(self) -> pa.Table:
        arrays = []
        for name, column in zip(self.names, self.columns, strict=True):
            try:
                arrays.append(columns.to_arrow(column))
            except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError) as error:
                message = f"No Arrow type holds all values of column {name!r} ({error})"
                raise DataError(f"{message}; convert it to one type, such as str.") from None
        return pa.table(arrays, list(map(str, self.names)))

    def to_native(self) -> Any:
        """Return a copy in the format that scikit-learn would receive."""
        if self.form == "array":
            return self.to_numpy(self.dtype)
        if self.form == "series":
            return columns.to_pandas(self.columns[0]).copy().rename(self.names[0])
        return self.to_pandas()


def concatenate(tables: Sequence[Table]) -> Table:
    """Concatenate the rows of `tables`, which must have the same columns."""
    if len(tables) == 1:
        return tables[0]
    chunks = zip(*(table.columns for table in tables), strict=True)
    arrays = tuple(map(columns.concatenate, chunks))
    row_count = sum(table.row_count for table in tables)
    skipped_rows = sum(table.skipped_rows for table in tables)
    return replace(tables[0], columns=arrays, row_count=row_count, skipped_rows=skipped_rows)
