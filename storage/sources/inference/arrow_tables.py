"""Conversion of Arrow tables to batches' tables, without loss of digits."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pandas as pd
import pandas.core.arrays.arrow.extension_types  # registers periods and intervals with Arrow
import pyarrow as pa

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.columns import Column
from foldwise.backends.columnar.table import Table
from foldwise.storage.sources.inference import converters
from foldwise.storage.sources.inference.categories import convert_dictionary

UNNAMED_INDEX_PREFIX = "__index_level_"
BIG_INTEGER = pd.ArrowDtype(pa.decimal256(76))


def from_arrow(table: pa.Table, categories: Iterable[str] = ()) -> Table:
    """Convert `table`. Of its dictionary-encoded text, only `categories` become categorical."""
    parts, categories = [], set(categories)
    for name, values in zip(table.column_names, table.columns, strict=True):
        try:
            is_categorical = name in categories
            parts.append(convert_dictionary(name, values) if is_categorical else _to_column(values))
        except pa.ArrowInvalid as error:
            raise pa.ArrowInvalid(f"column {name!r}: {error}") from error
    return Table(tuple(parts), tuple(table.column_names), len(table))


def _to_column(values: pa.ChunkedArray) -> Column:
    """Convert `values` with numeric dtypes for decimals and dates, instead of Python objects."""
    arrow_type = values.type  # each access creates an object
    if pa.types.is_decimal(arrow_type):
        return _convert_decimals(values)
    if pa.types.is_date(arrow_type):
        values = values.cast(pa.timestamp("us"))
    elif pa.types.is_null(arrow_type):
        values = values.cast(pa.float64())
    elif isinstance(arrow_type, pa.JsonType):
        values = values.cast(arrow_type.storage_type)
    elif pa.types.is_integer(arrow_type) and values.null_count and not converters.is_exact(values):
        return values.to_pandas(types_mapper=_get_nullable_dtype)
    return columns.from_arrow(values)


def _convert_decimals(values: pa.ChunkedArray) -> Column:
    """Return integers if the scale is 0 or if float64 would round whole numbers, else floats."""
    floats = None
    if pa.types.is_decimal32(values.type):  # Arrow fails to cast this type to int64
        values = values.cast(pa.decimal64(values.type.precision, values.type.scale))
    if values.type.scale > 0:
        floats = values.cast(pa.string()).cast(pa.float64())  # the direct cast rounds twice
        if converters.is_exact(floats):
            return columns.from_arrow(floats)
    with suppress(pa.ArrowInvalid):
        integers = values.cast(pa.int64())
        if floats is None:
            return _to_column(integers)
        # Nullable, as it is when other batches hold floats.
        return integers.to_pandas(types_mapper=_get_nullable_dtype)
    try:
        return values.cast(BIG_INTEGER.pyarrow_dtype).to_pandas(types_mapper=pd.ArrowDtype)
    except pa.ArrowInvalid:
        return columns.from_arrow(values.cast(pa.string()).cast(pa.float64()))


def _get_nullable_dtype(arrow_type: pa.DataType) -> Any:
    return pd.UInt64Dtype() if pa.types.is_unsigned_integer(arrow_type) else pd.Int64Dtype()


def from_arrow_with_categories(table: pa.Table) -> Table:
    """Convert `table`, with every dictionary-encoded column as a categorical."""
    return from_arrow(table, get_dictionary_names(table.schema))


def get_dictionary_names(schema: pa.Schema) -> list[str]:
    return [column.name for column in schema if pa.types.is_dictionary(column.type)]


def get_index_names(schema: pa.Schema) -> list[str]:
    """Return the fields of `schema` that store the index of a pandas frame."""
    entries = (schema.pandas_metadata or {}).get("index_columns", ())
    return [n for n in schema.names if n in entries or n.startswith(UNNAMED_INDEX_PREFIX)]
