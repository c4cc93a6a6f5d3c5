"""Assembly of batch outputs into the array, frame or sparse matrix that scikit-learn returns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.columns import DictionaryColumn
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table


class OutputBuffer:
    """Preallocated dense output of `row_count` rows, into which threads write concurrently.

    Numbers are copied once, to their final position. Other columns are kept as chunks, keyed by
    their first row, and concatenated at the end.
    """

    def __init__(self, template: Features, row_count: int) -> None:
        self._dtypes = dtypes = _get_dtypes(template)
        self._template, self._matrix = None, None
        if isinstance(template, Table) and template.form != "array":
            self._template = replace(template, columns=(), row_count=row_count)
        if len(set(dtypes)) == 1 and dtypes[0] and getattr(template, "form", "") != "series":
            is_row_major = isinstance(template, np.ndarray) and template.flags.c_contiguous
            order: Any = "C" if is_row_major else "F"
            self._matrix = np.empty((row_count, template.shape[1]), dtypes[0], order)
        else:
            self._buffers: list[Any] = [np.empty(row_count, t) if t else {} for t in dtypes]

    def accepts(self, output: Features) -> bool:
        """Return whether `output` has the buffer's dtypes. A NaN can turn integers into floats."""
        return not features.is_sparse(output) and _get_dtypes(output) == self._dtypes

    def write(self, start: int, output: Features) -> None:
        rows = slice(start, start + output.shape[0])
        if self._matrix is not None:
            features.copy_into(self._matrix[rows], output)
            return
        for buffer, column in zip(self._buffers, features.to_table(output).columns, strict=True):
            if isinstance(buffer, np.ndarray):
                buffer[rows] = column
            else:
                is_text = isinstance(column, DictionaryColumn) and column.dtype == "str"
                buffer[start] = columns.to_pandas(column) if is_text else column

    def to_native(self, response: bool) -> Any:
        """Return the complete output. A `response`, such as predicted labels, is never a Series."""
        if self._template is None:
            return self._matrix
        if self._matrix is not None:
            names = pd.Index(self._template.names, tupleize_cols=False)
            return pd.DataFrame(self._matrix, columns=names, copy=False)
        arrays = tuple(
            columns.concatenate([b[start] for start in sorted(b)]) if isinstance(b, dict) else b
            for b in self._buffers
        )
        table = replace(self._template, columns=arrays)
        if table.form == "frame":
            return table.to_pandas(copy=False)
        return arrays[0] if response and self._dtypes[0] else _to_native(table, response)


def gather_outputs(parts: Sequence[Features], response: bool) -> Any:
    """Concatenate the in-memory batch outputs `parts`, in scikit-learn's format."""
    first: Any = parts[0]
    if features.is_sparse(first):
        matrices = [features.to_numeric_matrix(part, first.dtype) for part in parts]
        return sparse.vstack(matrices, format="csr")
    starts = np.cumsum([0, *(part.shape[0] for part in parts)])
    buffer = OutputBuffer(first, starts[-1])
    if not all(map(buffer.accepts, parts)):
        return _to_native(features.stack(parts), response)
    for start, part in zip(starts, parts, strict=False):
        buffer.write(start, part)
    return buffer.to_native(response)


def _get_dtypes(output: Features) -> tuple[str, ...]:
    """Return an array's dtype, or the dtype of each table column ("" if it is not in NumPy)."""
    if not isinstance(output, Table) or output.form == "array":
        return (np.dtype(output.dtype).str,)
    return tuple(c.dtype.str if isinstance(c, np.ndarray) else "" for c in output.columns)


def _to_native(output: Features, response: bool) -> Any:
    is_series = isinstance(output, Table) and output.form == "series"
    return features.to_numpy(output) if response and is_series else features.to_native(output)
