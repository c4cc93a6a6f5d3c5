"""Sources for in-memory data: pandas frames, Arrow tables, arrays and `(X, y)` pairs."""

import copy
import uuid
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.schema import Schema
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.storage.hashing.keys import combine_keys, compute_fingerprint
from foldwise.storage.sources import limits
from foldwise.storage.sources.inference import arrow_tables, dtype_unification
from foldwise.storage.sources.inference.column_spec import ColumnSpec, ReadConfig, TypeMismatchError
from foldwise.storage.sources.inference.dtype_unification import TableStats, resolve_spec
from foldwise.storage.sources.source import Partition, SchemaChangedError, Source
from foldwise.storage.store.store import StoreNamespace

_TABLE_TYPES = (pd.DataFrame, pa.Table, pa.RecordBatch, np.ndarray)


def is_table(data: Any) -> bool:
    """Return whether `data` is one table or `(X, y)` pair, and not an iterable of them."""
    if isinstance(data, tuple) and len(data) == 2:
        return not isinstance(data[0], tuple) and is_table(data[0]) and not _are_batches(*data)
    return isinstance(data, _TABLE_TYPES) or sparse.issparse(data)


def _are_batches(first: Any, second: Any) -> bool:
    """Return whether two tables have the same columns, which an X and its y do not."""
    shape: tuple[int, ...] = getattr(second, "shape", ())
    if len(shape) != 2 or shape[1] < 2 or shape[1:] != first.shape[1:]:
        return False
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return bool(shape[0] != first.shape[0])
    names = (getattr(table, "column_names", table.columns) for table in (first, second))
    return len(set(map(frozenset, names))) == 1


class InMemoryTable:
    """A view of the user's table, which converts only the selected rows and columns."""

    def __init__(self, data: Any) -> None:
        features, labels = data if isinstance(data, tuple) else (data, None)
        if sparse.issparse(features):
            raise DataError("A sparse matrix cannot be read; pass a frame or a dense array.")
        if len(features.shape) != 2:
            raise DataError(f"X has the shape {features.shape}; it must have two dimensions.")
        self.row_count: int = features.shape[0]
        self.form: Literal["frame", "array"] = "frame"
        self.target: Any = None
        matrix = None
        limits.check_columns(features.shape[1], "The table")
        if isinstance(features, np.ndarray):
            self.form = "array"
            matrix = np.asarray(features)
            if isinstance(features, np.ma.MaskedArray):
                matrix = np.where(features.mask, np.nan, matrix)
            names, arrays = range(matrix.shape[1]), list(map(_from_numpy, matrix.T))
        elif isinstance(features, pd.DataFrame):
            names, matrix = features.columns, _get_matrix_view(features)
            converted = (_from_pandas(column) for _, column in features.items())
            arrays = list(converted if matrix is None else matrix.T)
        else:
            features = features.drop_columns(arrow_tables.get_index_names(features.schema))
            names, arrays = features.column_names, features.columns
        # A row-major matrix is much faster to hash by rows than by columns.
        self._matrix = None
        if matrix is not None and matrix.dtype.kind in "biuf" and matrix.flags.c_contiguous:
            self._matrix = matrix
        self.columns: dict[Hashable, Any] = dict(zip(names, arrays, strict=True))
        if len(self.columns) < len(arrays):
            duplicate = Counter(names).most_common(1)[0][0]
            raise DataError(f"The table has several columns named {duplicate!r}; rename them.")
        if labels is not None:
            self._add_target(labels)

    def _add_target(self, labels: Any) -> None:
        """Add the columns of `labels`, and set `target` to their name or list of names."""
        if not isinstance(labels, pd.Series | pd.DataFrame):
            labels = np.asarray(labels)
        if labels.shape[:1] != (self.row_count,) or labels.ndim > 2:
            raise DataError(
                f"y has the shape {labels.shape}; give a value for each of X's {self.row_count} rows."
            )
        if isinstance(labels, np.ndarray):
            arrays = list(map(_from_numpy, np.atleast_2d(labels.T)))
        else:
            arrays = [labels] if labels.ndim == 1 else [column for _, column in labels.items()]
        names = []
        for column in arrays:
            series_name = getattr(column, "name", None)
            name = series_name if isinstance(series_name, str) else "target"
            while name in self.columns:
                name += "_"
            self.columns[name] = _from_pandas(column) if isinstance(column, pd.Series) else column
            names.append(name)
        self.target = names if len(names) > 1 else names[0]

    def take(self, rows: slice, names: Sequence[Hashable]) -> Table:
        arrays = tuple(_to_column(self._slice(name, rows)) for name in names)
        return Table(arrays, tuple(names), len(range(self.row_count)[rows]))

    def compute_key(self, rows: slice) -> str:
        names = list(self.columns)
        matrix = None if self._matrix is None else self._matrix[rows]
        other_names = names if matrix is None else names[matrix.shape[1] :]
        values = [_get_hashable_values(self._slice(name, rows)) for name in other_names]
        return compute_fingerprint(names, matrix, values)

    @cached_property
    def row_bytes(self) -> float:
        """The estimated bytes per row.

        Text is dictionary-encoded, so only distinct values count.
        """
        head = self.take(slice(limits.HEAD_ROWS), tuple(self.columns))
        texts = (c.values for c in head.columns if isinstance(c, columns.DictionaryColumn))
        return 8.0 * len(self.columns) + sum(text.nbytes for text in texts) / max(head.row_count, 1)

    def get_slices(self, batch_rows: int | None) -> list[slice]:
        step = limits.get_partition_rows(0 if batch_rows else self.row_bytes, batch_rows)
        return [slice(start, start + step) for start in range(0, self.row_count, step)]

    def _slice(self, name: Hashable, rows: slice) -> Any:
        column = self.columns[name]
        return column.iloc[rows] if isinstance(column, pd.Series) else column[rows]


def _get_matrix_view(frame: pd.DataFrame) -> columns.Array | None:
    """Return a view of `frame` if it is backed by one numeric array, or else None."""
    # Any other frame returns a new copy on each call, even for one row.
    first_row = frame.iloc[:1]
    first_view, second_view = first_row.to_numpy(), first_row.to_numpy()
    is_numeric = frame.shape[1] > 1 and first_view.dtype.kind in "biuf"
    return frame.to_numpy() if is_numeric and np.may_share_memory(first_view, second_view) else None


def _from_pandas(column: pd.Series) -> Any:
    """Return a numeric `column` as an array, which is much faster to slice."""
    is_numeric = isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"
    return column.to_numpy() if is_numeric else column


def _from_numpy(values: columns.Array) -> Any:
    kind = values.dtype.kind
    return values if kind in "biuf" else pd.Series(values, dtype=object if kind in "OU" else None)


def _to_column(column: Any) -> columns.Column:
    if isinstance(column, pd.Series):
        return columns.from_pandas(column)
    if isinstance(column, np.ndarray):
        return np.ascontiguousarray(column)
    return arrow_tables.from_arrow_with_categories(pa.table([column], [""])).columns[0]


def _get_hashable_values(column: Any) -> Any:
    """Return the values of `column` for hashing, without its index."""
    if isinstance(column, pd.Series):
        if isinstance(column.dtype, np.dtype):
            return column.to_numpy()
        if isinstance(column.dtype, pd.CategoricalDtype):
            return column.cat.codes.to_numpy(), column.cat.categories.to_numpy(), column.cat.ordered
        is_arrow = hasattr(column.array, "__arrow_array__")
        values = _get_hashable_values(pa.array(column)) if is_arrow else column.array
        return str(column.dtype), values
    if isinstance(column, np.ndarray):
        return column
    # Copy, because a slice shares its buffers with other rows.
    return pa.concat_arrays(column.chunks if isinstance(column, pa.ChunkedArray) else [column])


class TypedSource(Source):
    """Base class of sources with typed columns, whose schema follows from the observed dtypes."""

    def __init__(self, config: ReadConfig) -> None:
        self._config = config
        self._types: TableStats = {}
        self._specs: dict[Hashable, ColumnSpec] = {}

    @property
    def schema(self) -> Schema:
        self.head()
        return self._config.build_schema(self._specs)

    def recipe(self) -> dict[str, Any]:
        self.head()
        return self._config.build_recipe(self._specs)

    def _set_types(self, types: TableStats) -> None:
        self._types = dict(types)
        self._specs = {name: resolve_spec(name, types[name], self._config) for name in types}

    def _compute_config_key(self) -> str:
        """Return the key of the settings that affect a partition's values, besides its dtypes."""
        categories = [(r.categories, r.ordered) for r in self._specs.values() if r.categories]
        return combine_keys(self._config.key, categories)

    def _cast_table(self, table: Table, location: str) -> Table:
        specs, types = self._specs, self._types
        return dtype_unification.cast_table(table, specs, types, self._config, location, "")

    def _raise_deferred_errors(self, names: Sequence[Hashable]) -> None:
        for name in names:
            if deferred_error := self._specs[name].deferred_error:
                raise DataError(deferred_error)

    def _convert_partition(self, table: Table, location: str) -> Table:
        self._raise_deferred_errors(table.names)
        try:
            return self._cast_table(table, location)
        except TypeMismatchError:
            raise SchemaChangedError from None


class FrameSource(TypedSource):
    """One in-memory table, whose dtypes are known without a scan."""

    def __init__(self, data: Any, config: ReadConfig) -> None:
        super().__init__(config)
        self._data, self._hashes_rows = data, True
        self._open()

    def __getstate__(self) -> dict[str, Any]:
        # `_frame` holds views of `_data`, which pickle would store a second time.
        return {name: value for name, value in vars(self).items() if name != "_frame"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _frame=InMemoryTable(state["_data"]))

    def _open(self) -> None:
        self._frame = frame = InMemoryTable(self._data)
        self.target, self.form = frame.target, frame.form
        head = frame.take(slice(limits.HEAD_ROWS), tuple(frame.columns))
        types = dtype_unification.collect_table_stats(head, "the table", self._config)
        for name, column in frame.columns.items():
            has_missing = isinstance(column, pa.Array | pa.ChunkedArray) and column.null_count
            if has_missing and (pa.types.is_integer(column.type) or column.type == pa.bool_()):
                extremes = pa.array([*pc.min_max(column).as_py().values(), None], column.type)
                types[name] |= dtype_unification.collect_stats(_to_column(extremes), "the table")
        self._set_types(types)
        self._head = self._cast_table(head, "The table")

    @property
    def name(self) -> str:
        return f"a table of {self._frame.row_count:,} rows"

    def attach(self, metadata: StoreNamespace, scratch: StoreNamespace) -> None:
        self._open()  # the user may have changed the table since the last job

    def with_recipe(self, recipe: Mapping[str, Any]) -> Source:
        return FrameSource(self._data, ReadConfig.from_recipe(self._config.options, recipe))

    def with_random_keys(self) -> Source:
        """Return a copy with random partition keys, which saves hashing if no result is reused."""
        source = copy.copy(self)
        source._hashes_rows = False
        return source

    def get_partition_offsets(self) -> list[int]:
        """Return the index of the first row of each partition."""
        return [rows.start for rows in self._frame.get_slices(self._config.options.batch_rows)]

    def head(self) -> Table:
        return self._head

    def estimate_rows(self) -> int:
        return self._frame.row_count

    def iter_partitions(self) -> Iterator[Partition]:
        frame, config_key = self._frame, self._compute_config_key()
        for rows in frame.get_slices(self._config.options.batch_rows):
            size = int(len(range(frame.row_count)[rows]) * frame.row_bytes)
            key = frame.compute_key(rows) if self._hashes_rows else uuid.uuid4().hex
            yield Partition(combine_keys(config_key, key), partial(self._read, rows), size)

    def _read(self, rows: slice, names: Sequence[Hashable]) -> Table:
        return self._convert_partition(self._frame.take(rows, names), "The table")

    def infer_full_schema(self) -> None:
        types = self._types
        for rows in self._frame.get_slices(self._config.options.batch_rows):
            table = self._frame.take(rows, tuple(types))
            types = dtype_unification.add_table_stats(types, table, "the table", self._config)
        self._set_types(types)
        self._head = self._cast_table(self._frame.take(slice(limits.HEAD_ROWS), tuple(types)), "")
