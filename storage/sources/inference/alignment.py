"""Alignment of typed columns, from frames or Parquet, with a model's training data."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.columns import Column, DictionaryColumn
from foldwise.storage.sources.inference import converters, numbers
from foldwise.storage.sources.inference.column_spec import ColumnSpec

_CONVERTED_DTYPES = {"text": "str", "number": "float64", "bool": "object"}


def align_values(column: Column, trained: ColumnSpec | None) -> Column:
    """Apply to `column` the normalization that the training data went through."""
    if trained is None:
        return column
    has_markers = trained.kind == "number" and trained.missing
    if has_markers and isinstance(column, np.ndarray) and column.dtype.kind in "iuf":
        markers = pd.to_numeric(pd.Series(trained.missing), errors="coerce").dropna()
        missing_mask = np.isin(column, markers)
        return np.where(missing_mask, np.nan, column) if missing_mask.any() else column
    if trained.kind == "text":
        column = _align_text(column, trained)
    elif trained.dtype in ("bool", "object") and isinstance(column, pd.Series):
        column = column.astype(object) if column.dtype.kind == "b" else column
    return converters.restore_null(column, trained)


def _align_text(column: Column, trained: ColumnSpec) -> Column:
    if _is_text(column):
        # Text that was not parsed in training reaches the model as scikit-learn would pass it.
        needs_cleaning = trained.format in converters.TRIMMED_FORMATS or bool(trained.missing)
    else:
        is_numeric = pd.api.types.is_any_real_numeric_dtype(column)
        needs_cleaning = is_numeric and bool(trained.padding_width)
    if not needs_cleaning:
        return column
    if not isinstance(column, DictionaryColumn):
        encoded = columns.dictionary_encode(column)
        is_float = pa.types.is_floating(encoded.values.type)
        integers = numbers.try_cast(encoded.values, pa.int64()) if is_float else None
        column = DictionaryColumn(encoded.codes, (integers or encoded.values).cast(pa.string()))
    values = converters.clean_text(column.values, trained, trained.missing)
    return converters.replace_values(column, values)


def _is_text(column: Column) -> bool:
    if isinstance(column, pd.Series) and column.dtype != object:
        values = column.cat.categories if column.dtype == "category" else column
        return bool(pd.api.types.is_string_dtype(values))
    return isinstance(column, DictionaryColumn)


def align_spec(stored: ColumnSpec, trained: ColumnSpec) -> ColumnSpec:
    """Return the spec that converts a column of type `stored` to its type in training."""
    if stored.dtype == "category" and trained.kind != "text":
        return stored
    if stored.kind != trained.kind or stored.deferred_error or stored.kind == "date":
        dtype = _CONVERTED_DTYPES.get(trained.kind, trained.dtype)
        has_comma = trained.format == numbers.COMMA
        value_format = numbers.UNGROUPED_COMMA if has_comma else trained.format
        stored = replace(trained, dtype=dtype, format=value_format)
    needs_objects = trained.null == "None" and stored.dtype != "category"
    return replace(stored, dtype="object") if needs_objects else stored


def find_conflict(name: Hashable, stored: ColumnSpec, trained: ColumnSpec) -> str:
    """Return the error for a column that lacks information that it had in training, if any."""
    if stored.kind == trained.kind == "date" and stored.has_time_zone != trained.has_time_zone:
        return (
            f"Column {name!r} is {stored.dtype}, but it was {trained.dtype} in training; "
            "add or remove its time zone first, as with Series.dt.tz_localize."
        )
    if stored.kind == "number" and trained.padding_width is None:
        return (
            f"Column {name!r} is {stored.dtype}, but in training it was text with leading zeros, which "
            f"numbers do not keep; load it as text, or pass dtypes={{{name!r}: 'str'}} if no zero "
            "was lost."
        )
    return ""
