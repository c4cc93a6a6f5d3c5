"""Operations on the features of a batch: a table, an array, a CSR matrix or a block matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from foldwise.backends.columnar import columns, table
from foldwise.backends.columnar.columns import Array, RowIndexer
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError, FoldwiseError

_ROW_CHUNK_ELEMENTS, _MIN_CHUNK_ROWS = 1 << 19, 4096
_COLUMN_CHUNK_ELEMENTS = 1 << 16


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    """Horizontally stacked dense and sparse blocks, which are joined only on demand.

    A linear model multiplies block by block, so the zeros of a one-hot encoding are never stored.
    scikit-learn would receive one matrix of `dtype`, which is sparse if `is_sparse`.
    """

    blocks: tuple[Features, ...]
    is_sparse: bool
    dtype: str

    @property
    def shape(self) -> tuple[int, int]:
        return self.blocks[0].shape[0], sum(block.shape[1] for block in self.blocks)

    def to_native(self) -> Any:
        if self.is_sparse:
            return sparse.hstack(list(map(_to_csr, self.blocks)), format="csr", dtype=self.dtype)
        return copy_into(np.empty(self.shape, self.dtype, order="F"), self)


type Features = Table | Array | sparse.csr_matrix | BlockMatrix


def get_blocks(features: Features) -> tuple[Features, ...]:
    """Return the blocks of a block matrix. Any other representation is a single block."""
    return features.blocks if isinstance(features, BlockMatrix) else (features,)


def iter_blocks(features: Features) -> Iterator[tuple[slice, Features]]:
    """Yield the column slice and the features of each block."""
    start = 0
    for block in get_blocks(features):
        yield slice(start, start := start + block.shape[1]), block


def wrap(value: Any) -> Features:
    """Convert the return value of a scikit-learn method to `Features`."""
    if isinstance(value, Table | BlockMatrix):
        return value
    if isinstance(value, pd.DataFrame | pd.Series):
        return Table.from_pandas(value)
    if sparse.issparse(value):
        return value.tocsr()
    if type(value).__module__.startswith("polars"):
        raise FoldwiseError('A step returned a polars frame; use set_output(transform="pandas").')
    is_table_list = isinstance(value, list) and any(np.ndim(item) > 1 for item in value[:1])
    if is_table_list or (array := np.asarray(value)).ndim > 2:
        raise FoldwiseError(f"Expected one table, got one per target: {len(value)} tables.")
    if array.ndim == 1:
        dtype = object if array.dtype.kind in "OU" else None
        return Table.from_pandas(pd.Series(array, dtype=dtype))
    return array if array.dtype.kind in "biuf" else Table.from_array(array)


def to_native(features: Features) -> Any:
    """Return a copy of `features` in the format that scikit-learn would receive."""
    return features.to_native() if isinstance(features, Table | BlockMatrix) else features.copy()


def to_numpy(features: Features) -> Array:
    """Convert a response, such as predicted labels, to the array that scikit-learn returns."""
    if isinstance(features, Table) and features.form == "series":
        [column] = features.columns
        if isinstance(column, columns.DictionaryColumn) and (column.codes >= 0).all():
            return np.asarray(column.values.to_numpy(zero_copy_only=False)[column.codes])
    return np.asarray(to_native(features))


def is_sparse(features: Features) -> bool:
    return features.is_sparse if isinstance(features, BlockMatrix) else sparse.issparse(features)


def to_table(features: Features) -> Table:
    """Convert `features` to a table of dense columns."""
    if isinstance(features, Table):
        return features
    matrix = features.to_native() if isinstance(features, BlockMatrix) else features
    return Table.from_array(matrix.toarray(order="F") if sparse.issparse(matrix) else matrix)  # type: ignore[union-attr]


def to_numeric_matrix(features: Features, dtype: Any = np.float64) -> Any:
    """Return a dense or sparse matrix of `dtype`, which the caller must not modify."""
    if isinstance(features, Table):
        check_numeric(features)
        return features.to_numpy(dtype)
    matrix = features.to_native() if isinstance(features, BlockMatrix) else features
    return matrix.astype(dtype, copy=False)


def iter_numeric_columns(features: Features, dtype: Any = np.float64) -> Iterator[Array]:
    """Yield each column as `dtype`. Working on one column at a time keeps it in the CPU cache."""
    check_numeric(dense := to_table(features))
    return (columns.to_numpy(column, dtype) for column in dense.columns)


def iter_column_chunks(
    features: Features, dtype: Any = np.float64
) -> Iterator[tuple[slice, Array]]:
    """Yield column slices, each with a transposed matrix that the caller must not modify.

    Short columns share a chunk, which amortizes the overhead per call. A long column is not copied.
    """
    row_count, width = features.shape
    step, dense = max(_COLUMN_CHUNK_ELEMENTS // max(row_count, 1), 1), to_table(features)
    check_numeric(dense)
    for span in columns.split_range(width, step):
        chunk = [
            column if isinstance(column, np.ndarray) else columns.to_numpy(column, dtype)
            for column in dense.columns[span]
        ]
        yield span, np.asarray(chunk if len(chunk) > 1 else chunk[0][None], dtype)


def check_numeric(features: Table) -> None:
    """Raise `DataError` if a column of `features` cannot be converted to float64."""
    for name, column in zip(features.names, features.columns, strict=True):
        if isinstance(column, np.ndarray):
            continue
        try:
            if isinstance(column, columns.DictionaryColumn):
                column.get_dictionary().astype(np.float64)
            elif column.dtype.kind in "mM":
                raise TypeError(f"it holds {column.dtype}")
            else:
                columns.to_numpy(column, np.float64)
        except (TypeError, ValueError) as error:
            message = f"Column {name!r} is not numeric ({error}); encode it first or leave it out."
            raise DataError(message) from error


def multiply(features: Features, matrix: Array) -> Array:
    """Return `features @ matrix`."""
    if isinstance(features, BlockMatrix):
        first, *others = (multiply(block, matrix[span]) for span, block in iter_blocks(features))
        return sum(others, first)
    if not isinstance(features, Table):
        return np.asarray(to_numeric_matrix(features, matrix.dtype) @ matrix)
    product = np.empty((features.row_count, *matrix.shape[1:]), matrix.dtype, order="F")
    check_numeric(features)
    # The matrix of `step` rows is small enough for the CPU cache.
    step = max(_ROW_CHUNK_ELEMENTS // max(len(features.columns), 1), _MIN_CHUNK_ROWS)
    for rows in columns.split_range(features.row_count, step):
        np.matmul(matrix.T, features.take(rows).to_numpy(matrix.dtype).T, out=product[rows].T)
    return product


def compute_row_argmax(scores: Array) -> Array:
    """Return `scores.argmax(axis=1)`, faster for column-major `scores`, which must have no NaN."""
    width = scores.shape[1]
    if not scores.flags.f_contiguous:
        return np.asarray(scores.argmax(axis=1), np.int32)
    descending = np.arange(width, 0, -1, dtype=np.min_scalar_type(width))
    is_max = scores == scores.max(axis=1, keepdims=True)
    return np.asarray(width - (is_max * descending).max(axis=1), np.int32)


def multiply_transposed(features: Features, matrix: Array) -> Array:
    """Return `features.T @ matrix`."""
    if isinstance(features, BlockMatrix):
        return np.concatenate([multiply_transposed(block, matrix) for block in features.blocks])
    return np.asarray(to_numeric_matrix(features, matrix.dtype).T @ matrix)


def take(features: Features, rows: RowIndexer) -> Features:
    if isinstance(features, BlockMatrix):
        return replace(features, blocks=tuple(take(block, rows) for block in features.blocks))
    if isinstance(rows, slice) and rows.step is None and getattr(features, "format", None) == "csr":
        return _slice_csr(features, rows)
    return features.take(rows) if isinstance(features, Table) else features[rows]


def _slice_csr(matrix: Any, rows: slice) -> Any:
    """Return consecutive rows, several times faster than SciPy, which tests each value's column."""
    start, stop, _ = rows.indices(matrix.shape[0])
    offsets = matrix.indptr[start : max(start, stop) + 1]
    values = slice(offsets[0], offsets[-1])
    arrays = matrix.data[values].copy(), matrix.indices[values].copy(), offsets - offsets[0]
    return type(matrix)(arrays, (len(offsets) - 1, matrix.shape[1]))


def take_columns(features: Features, indices: Array) -> Features:
    """Return the columns at `indices`."""
    if isinstance(features, Table):
        return features.take_columns(indices)
    if (
        isinstance(features, BlockMatrix)
        and len(indices)
        and (np.diff(indices, prepend=-1) > 0).all()
    ):
        parts = (
            (block, indices[(span.start <= indices) & (indices < span.stop)] - span.start)
            for span, block in iter_blocks(features)
        )
        return replace(
            features, blocks=tuple(take_columns(*part) for part in parts if len(part[1]))
        )
    return (features.to_native() if isinstance(features, BlockMatrix) else features)[:, indices]


def stack(parts: Sequence[Any]) -> Features:
    """Concatenate the rows of `parts`, which must have the same representation."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Table):
        return table.concatenate(parts)
    if isinstance(first, BlockMatrix):
        blocks = zip(*(part.blocks for part in parts), strict=True)
        return replace(first, blocks=tuple(map(stack, blocks)))
    return sparse.vstack(parts, format="csr") if sparse.issparse(first) else np.concatenate(parts)


def copy_into(matrix: Array, features: Features) -> Array:
    """Copy `features` into the dense `matrix`, and return `matrix`."""
    if isinstance(features, BlockMatrix):
        for column_slice, block in iter_blocks(features):
            copy_into(matrix[:, column_slice], block)
    elif isinstance(features, Table):
        if matrix.dtype != object:
            check_numeric(features)
        features.copy_into(matrix)
    elif isinstance(features, np.ndarray):
        matrix[:] = features
    elif matrix.flags.f_contiguous:
        features.astype(matrix.dtype, copy=False).toarray(out=matrix)
    else:
        matrix[:] = features.toarray(order="F")
    return matrix


def join(parts: Sequence[Features]) -> Features:
    """Concatenate the columns of `parts`. `match_layout` then sets names, dtypes and sparsity."""
    if any(isinstance(part, BlockMatrix) or sparse.issparse(part) for part in parts):
        blocks = tuple(block for part in parts for block in get_blocks(part))
        return BlockMatrix(blocks, True, "<f8")
    joined = tuple(column for part in parts for column in to_table(part).columns)
    return Table(joined, tuple(range(len(joined))), parts[0].shape[0])


def match_layout(features: Features, template: Features) -> Features:
    """Give a kernel's output the format, names and dtypes of scikit-learn's output, `template`."""
    if not isinstance(template, Table):
        dtype = np.dtype(template.dtype)
        if isinstance(features, BlockMatrix):
            return replace(features, is_sparse=is_sparse(template), dtype=dtype.str)
        if is_sparse(template):
            return _to_csr(features).astype(dtype, copy=False)
        if sparse.issparse(features):
            return BlockMatrix((features,), False, dtype.str)
        if not isinstance(features, Table):
            return _match_dtype(features, template)
        width = template.shape[1]
        template = Table((np.empty(0, dtype),) * width, tuple(range(width)), 0, "array", dtype.str)
    parts = (column for block in get_blocks(features) for column in to_table(block).columns)
    typed = tuple(_match_dtype(*pair) for pair in zip(parts, template.columns, strict=True))
    if template.form != "array":  # an array gets its single dtype when it is materialized
        typed = tuple(map(_box_numbers, typed, template.columns, strict=True))
    return replace(template, columns=typed, row_count=features.shape[0])


def count_bytes(features: Features) -> int:
    """Return the memory size of `features` in bytes."""
    if isinstance(features, BlockMatrix):
        return sum(map(count_bytes, features.blocks))
    if isinstance(features, Table | np.ndarray):
        return features.nbytes
    return int(features.data.nbytes + features.indices.nbytes + features.indptr.nbytes)


def count_row_elements(features: Features) -> int:
    """Return the memory size of one row, in 8-byte elements."""
    if isinstance(features, BlockMatrix):
        return sum(map(count_row_elements, features.blocks))
    if isinstance(features, Table | np.ndarray):
        return int(features.shape[1])
    return int(1.5 * features.nnz / max(features.shape[0], 1)) + 1


def _box_numbers(values: Any, template: Any) -> Any:
    """Convert numbers to objects if `template` holds objects, which estimators distinguish."""
    holds_objects = isinstance(template, pd.Series) and template.dtype == object
    needs_boxing = holds_objects and columns.has_kind(values, "biuf")
    return pd.Series(values, dtype=object) if needs_boxing else values


def _match_dtype(values: Any, template: Any) -> Any:
    """Cast `values` to the dtype of `template`, unless that could truncate them."""
    if not isinstance(template, np.ndarray):
        return values
    if type(values) is np.ndarray and values.dtype is template.dtype:
        return values
    if template.dtype.kind == "f":
        return columns.to_numpy(values, template.dtype)
    castable = isinstance(values, np.ndarray) and np.can_cast(values.dtype, template.dtype)
    return values.astype(template.dtype, copy=False) if castable else values


def _to_csr(features: Features) -> sparse.csr_matrix:
    """Convert `features` to CSR, several times faster than SciPy does from a dense matrix."""
    if sparse.issparse(features):
        return features
    dense = np.array(to_numeric_matrix(features), order="C")
    row_count, width = dense.shape
    indices = np.tile(np.arange(width, dtype=np.int32), row_count)
    indptr = np.arange(row_count + 1) * width
    matrix = sparse.csr_matrix((dense.ravel(), indices, indptr), dense.shape)
    matrix.eliminate_zeros()
    return matrix
