"""Unification of the dtypes of a column's batches, for typed inputs such as frames and Parquet."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.columns import Column, DictionaryColumn
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.storage.serialization.codec import register_dataclass
from foldwise.storage.sources.inference import alignment, column_statistics, converters
from foldwise.storage.sources.inference.arrow_tables import BIG_INTEGER
from foldwise.storage.sources.inference.categories import CategorySet
from foldwise.storage.sources.inference.column_spec import (
    ColumnSpec,
    ReadConfig,
    Specs,
    TypeMismatchError,
)
from foldwise.storage.sources.inference.numbers import EXACT_INTEGER_LIMIT, MARKS
from foldwise.storage.sources.inference.type_resolution import resolve_specs

_EMPTY = "empty "  # prefix for a batch of only missing values, which does not affect the type
_OBJECT_TEXT, _OTHER_CATEGORY = "text objects", "categories of values"
_LARGE_SIGNED, _LARGE_UNSIGNED = "large integers", "large unsigned integers"
_MAX_MERGED_CATEGORIES = 500_000
_TEXT = ColumnSpec("str", "text")
_get_dtype_name = cache(str)  # NumPy formats a dtype more slowly than a column is checked
_get_type = attrgetter("dtype", "deferred_error", "categories", "ordered")
_SPECIAL_SPECS = {
    _OBJECT_TEXT: ColumnSpec("object", "text"),
    _OTHER_CATEGORY: ColumnSpec("category", "other"),
    _LARGE_SIGNED: ColumnSpec("int64", "number"),
    _LARGE_UNSIGNED: ColumnSpec("uint64", "number"),
    str(BIG_INTEGER): replace(_TEXT, note="text, to keep every digit"),
}


@register_dataclass
@dataclass(frozen=True, eq=False)
class DtypeStats:
    """The dtypes observed in the batches of a column. `|` merges two of these.

    `locations` maps each dtype to the location of its first occurrence. `exceeds_nanoseconds` is
    True if a timestamp is outside the range of datetime64[ns].
    """

    locations: dict[str, str] = field(default_factory=dict)
    categories: CategorySet | None = None
    has_too_many_categories: bool = False
    exceeds_nanoseconds: bool = False

    def __or__(self, later: DtypeStats) -> DtypeStats:
        has_too_many = self.has_too_many_categories or later.has_too_many_categories
        merged = self.categories or later.categories
        if self.categories and later.categories:
            first, second = self.categories.values, later.categories.values
            merged = self.categories.merge(later.categories)
            # A dictionary-encoded ID would otherwise put the whole column in memory.
            is_large = len(merged.values) > _MAX_MERGED_CATEGORIES
            if is_large and not (first.empty or second.empty or first.equals(second)):
                has_too_many |= pd.api.types.is_string_dtype(merged.values)
        locations, categories = later.locations | self.locations, None if has_too_many else merged
        exceeds_nanoseconds = self.exceeds_nanoseconds or later.exceeds_nanoseconds
        return DtypeStats(locations, categories, has_too_many, exceeds_nanoseconds)

    def is_superset(self, other: DtypeStats) -> bool:
        """Return True if merging `other` cannot change the column's spec."""
        has_dtypes = other.locations.keys() <= self.locations.keys()
        if not has_dtypes or other.exceeds_nanoseconds > self.exceeds_nanoseconds:
            return False
        first, second = self.categories, other.categories
        return not (first and second) or first.is_superset(second)

    @property
    def nonempty_dtypes(self) -> set[str]:
        """The dtypes of the batches that have a value which is not missing."""
        return {dtype for dtype in self.locations if not dtype.startswith(_EMPTY)}


type TableStats = Mapping[Any, DtypeStats]  # by column name


def collect_stats(
    column: Column, location: str, requested: ColumnSpec | None = None, position: str = ""
) -> DtypeStats:
    """Return the statistics of one aligned batch, whose sort key is `position`."""
    dtype = _get_dtype(column)
    category_set = None
    if dtype == "category" or (requested and requested.dtype == "category"):
        category_set = CategorySet.from_dtype(_to_categorical(column, requested).dtype, position)
    exceeds_nanoseconds = False
    if _is_empty(column):
        dtype = _EMPTY + dtype
    elif isinstance(column, DictionaryColumn):
        dtype = _OBJECT_TEXT if dtype == "object" else dtype
    elif isinstance(column, pd.Series):
        is_timestamp = dtype.startswith("datetime64")
        exceeds_nanoseconds = is_timestamp and not is_in_nanosecond_range(pa.array(column))
        is_text = dtype != "category" or pd.api.types.is_string_dtype(column.cat.categories)
        dtype = dtype if is_text else _OTHER_CATEGORY
    elif dtype.endswith("int64") and _has_large_integers(column):
        dtype = _LARGE_SIGNED if dtype == "int64" else _LARGE_UNSIGNED
    return DtypeStats({dtype: location}, category_set, exceeds_nanoseconds=exceeds_nanoseconds)


def _has_large_integers(values: columns.Array) -> bool:
    return max(-int(values.min(initial=0)), int(values.max(initial=0))) >= EXACT_INTEGER_LIMIT


def is_in_nanosecond_range(timestamps: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether datetime64[ns] can represent every value of `timestamps`."""
    limit = np.iinfo(np.int64).max // pd.Timedelta(1, timestamps.type.unit).value
    return all(abs(end.value or 0) <= limit for end in pc.min_max(timestamps).values())


def _to_categorical(column: Column, spec: ColumnSpec | None) -> pd.Series:
    """Return a categorical `column` unchanged, and encode any other as values of `spec`."""
    if isinstance(column, pd.Series) and column.dtype == "category":
        return column
    if spec and spec.kind != "text" and not isinstance(column, DictionaryColumn):
        return columns.to_pandas(column).astype("category")
    text = column if isinstance(column, DictionaryColumn) else _cast(column, _TEXT, ())
    return columns.to_categorical(text, pd.CategoricalDtype(pd.Index([], dtype="str")))


def _get_dtype(column: Column) -> str:
    return _get_dtype_name(column.dtype) if isinstance(column, np.ndarray) else str(column.dtype)


def create_missing_stats(location: str) -> DtypeStats:
    """Return the statistics of a column that has missing values at `location`."""
    return DtypeStats({_EMPTY + "float64": location})


def collect_table_stats(
    table: Table, location: str, config: ReadConfig | None = None, position: str = ""
) -> dict[Any, DtypeStats]:
    """Return statistics by column, including the values of those that `config` makes categorical."""
    stats = {}
    for name, column in zip(table.names, table.columns, strict=True):
        spec = config.get_requested_spec(name) if config else None
        stats[name] = collect_stats(alignment.align_values(column, spec), location, spec, position)
    return stats


def _is_empty(column: Column) -> bool:
    """Return whether `column` has rows, and only missing values. The first row mostly decides."""
    if not len(column):
        return False
    if isinstance(column, DictionaryColumn):
        has_first_value = column.codes[0] >= 0
    elif isinstance(column, np.ndarray):
        has_first_value = column[0] == column[0]
    else:
        has_first_value = not pd.isna(column.array[:1])[0]
    return not has_first_value and bool(columns.get_missing_mask(column).all())


def merge_stats(first: TableStats, later: TableStats) -> dict[Any, DtypeStats]:
    empty = DtypeStats()
    return {name: first.get(name, empty) | later.get(name, empty) for name in {**first, **later}}


def add_table_stats(
    stats: TableStats, table: Table, location: str, config: ReadConfig
) -> TableStats:
    """Return `stats` merged with the statistics of `table`."""
    return merge_stats(stats, collect_table_stats(table, location, config))


def resolve_spec(name: Hashable, stats: DtypeStats, config: ReadConfig) -> ColumnSpec:
    """Return the spec of column `name` that represents all batches in `stats`."""
    spec, requested = _choose_dtype(name, stats, config), config.get_requested_spec(name)
    is_requested = requested and requested.dtype == "category" and spec.kind == requested.kind
    if spec.deferred_error or not (spec.dtype == "category" or is_requested):
        return spec
    if stats.has_too_many_categories:
        return replace(_TEXT, note=f"text, with over {_MAX_MERGED_CATEGORIES:,} categories")
    try:
        values, ordered = _list_categories(name, stats)
    except DataError as error:
        return replace(_TEXT, deferred_error=str(error))
    if (trained := config.trained_specs.get(str(name))) and trained.categories:
        values, ordered = list(dict.fromkeys([*trained.categories, *values])), trained.ordered
    return replace(spec, dtype="category", categories=tuple(values), ordered=ordered)


def _list_categories(name: Hashable, stats: DtypeStats) -> tuple[list[Any], bool]:
    """Return the categories and the ordered flag. Categories of non-categoricals are sorted."""
    if not stats.categories:
        return [], False
    if stats.nonempty_dtypes <= {"category", _OTHER_CATEGORY}:
        return stats.categories.sort(name).tolist(), bool(stats.categories.orders)
    return pd.Categorical(stats.categories.values).categories.tolist(), False


def _choose_dtype(name: Hashable, stats: DtypeStats, config: ReadConfig) -> ColumnSpec:
    stored, requested = _unify_dtypes(name, stats), config.get_requested_spec(name)
    if declared := config.get_declared_spec(name):
        options = config.options  # for parts that come as text
        formats = {"number": MARKS.get(options.decimal or ""), "date": options.date_format}
        return replace(declared, format=formats.get(declared.kind) or "")
    if not requested:
        return stored
    is_comparable = stats.nonempty_dtypes and not stored.deferred_error
    if is_comparable and (error := alignment.find_conflict(name, stored, requested)):
        return replace(stored, deferred_error=error)
    return alignment.align_spec(stored, requested)


def _unify_dtypes(name: Hashable, stats: DtypeStats) -> ColumnSpec:
    locations, observed = stats.locations, sorted(stats.nonempty_dtypes)
    has_missing = len(observed) < len(locations)
    observed = observed or [min(locations).removeprefix(_EMPTY)]
    specs = [_SPECIAL_SPECS.get(dtype) or ColumnSpec.from_dtype(dtype) for dtype in observed]
    kinds, dtypes = {spec.kind for spec in specs}, {spec.dtype for spec in specs}
    if str(BIG_INTEGER) in observed and kinds <= {"text", "number"}:
        return _SPECIAL_SPECS[str(BIG_INTEGER)]
    if stats.exceeds_nanoseconds:
        dtypes = {dtype.replace("[ns", "[us") for dtype in dtypes}
        specs = [ColumnSpec.from_dtype(dtype) for dtype in sorted(dtypes)]
    if kinds == {"text"}:
        return ColumnSpec(dtypes.pop() if len(dtypes) == 1 else min(dtypes - {"category"}), "text")
    if kinds == {"text", "number"} and not any("float" in dtype.lower() for dtype in dtypes):
        return ColumnSpec("str", "text", note="text, though some parts hold integers")
    if len(dtypes) == 1 and (not has_missing or dtypes == {"object"}):
        return specs[0]
    for large, nullable in ((_LARGE_SIGNED, "Int64"), (_LARGE_UNSIGNED, "UInt64")):
        if {large, nullable} & set(observed) and dtypes <= {nullable.lower(), nullable, "float64"}:
            return ColumnSpec(nullable, "number", note="nullable integers, to keep every digit")
    if len(kinds) == 1 or dtypes <= {"bool", "object"}:
        common = _get_common_dtype(frozenset(dtypes), has_missing)
        if common != "object" or kinds <= {"bool", "other"}:
            return ColumnSpec(common, min(kinds))
    first, last = (f"{dtype} in {locations[dtype]}" for dtype in (observed[0], observed[-1]))
    deferred_error = f"Column {name!r} is {first} but {last}; choose its type with dtypes."
    return ColumnSpec("str", "text", deferred_error=deferred_error)


@cache
def _get_common_dtype(dtypes: frozenset[str], has_missing: bool) -> str:
    """Return the dtype of a pandas concatenation of `dtypes`."""
    common = pd.concat([pd.Series([], dtype=dtype) for dtype in dtypes])
    return str((common.reindex([0]) if has_missing else common).dtype)


def cast_table(
    table: Table, specs: Specs, stats: TableStats, config: ReadConfig, location: str, position: str
) -> Table:
    """Cast `table` to `specs`, which were resolved from `stats`.

    Raise TypeMismatchError if `table` requires other specs.
    """
    parts: list[Column] = []
    for name, stored_column in zip(table.names, table.columns, strict=True):
        spec, requested = specs[name], config.get_requested_spec(name)
        column = alignment.align_values(stored_column, requested)
        is_final = spec.dtype == "float64" or spec.kind == "date"
        if is_final and _get_dtype(column) == spec.dtype:
            parts.append(column)  # no value can change this dtype; fast path for wide tables
            continue
        if not requested and _has_final_categories(column, spec):
            parts.append(column)
            continue
        batch_stats = collect_stats(column, location, requested, position)
        if not stats[name].is_superset(batch_stats):
            required = resolve_spec(name, stats[name] | batch_stats, config)
            if _get_type(required) != _get_type(spec):
                raise TypeMismatchError
        try:
            parts.append(_cast(column, spec, config.missing))
        except TypeMismatchError, ValueError, TypeError:
            raise DataError(_describe_cast_error(name, column, spec, config, location)) from None
    return replace(table, columns=tuple(parts))


def _has_final_categories(column: Column, spec: ColumnSpec) -> bool:
    """Return whether `column` has exactly the text categories of `spec`, in the same order."""
    dtype = column.dtype
    is_text_category = spec.dtype == "category" and spec.kind == "text"
    if not is_text_category or not isinstance(dtype, pd.CategoricalDtype):
        return False
    categories = spec.categorical_dtype.categories
    return bool(dtype.ordered == spec.ordered and dtype.categories.array.equals(categories.array))


def _cast(column: Column, spec: ColumnSpec, missing: Sequence[str]) -> Column:
    if spec.dtype == "category":
        return columns.to_categorical(_to_categorical(column, spec), spec.categorical_dtype)
    if _get_dtype(column) == spec.dtype:
        return column
    if _is_empty(column):
        return columns.from_pandas(pd.Series(np.nan, range(len(column))).astype(spec.dtype))
    if isinstance(column, DictionaryColumn) and spec.kind != "text":
        return converters.parse_column(columns.to_arrow(column), spec, missing)
    series = columns.to_pandas(column)
    if spec.kind == "text":
        if series.dtype.kind == "f":  # a code that missing values made a float: 2116.0 is "2116"
            is_integer = (series % 1 == 0) & (series.abs() < EXACT_INTEGER_LIMIT)
            integers = series[is_integer].astype("int64").astype("str")
            series = series.astype("str").mask(is_integer, integers)
        series = series.astype("str")
    elif spec.kind == "date" and series.dtype.kind != "M":
        if pd.api.types.infer_dtype(series) not in ("date", "datetime"):
            raise TypeMismatchError
    elif spec.dtype in ("int64", "bool") and (series.astype(spec.dtype) != series).any():
        raise TypeMismatchError
    return columns.from_pandas(series.astype(spec.dtype))


def _describe_cast_error(
    name: Hashable, column: Column, spec: ColumnSpec, config: ReadConfig, location: str
) -> str:
    if isinstance(column, DictionaryColumn):
        texts = columns.to_arrow(column)
        stats = column_statistics.collect_stats(texts, lambda _: location, config.options, None)
        if error := resolve_specs({str(name): stats}, config)[str(name)].deferred_error:
            return error
    return (
        f"{location}, column {name!r}: its {column.dtype} values cannot be read as {spec.dtype}; "
        "convert them first, or choose another type with dtypes."
    )
