"""Column storage: numbers in NumPy, strings dictionary-encoded, other types in pandas."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeGuard

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from foldwise.backends.columnar import mixed_types
from foldwise.backends.columnar.factorize import factorize_values

type Array = NDArray[Any]
type RowIndexer = slice | Array

# scikit-learn distinguishes None from NaN. As negative codes they index the end of a lookup table.
NONE, NAN = -2, -1
MISSING = np.array([None, np.nan], dtype=object)
_NAN_SCALAR = pa.scalar(NAN, pa.int32())


@dataclass(frozen=True, eq=False)
class DictionaryColumn:
    """A dictionary-encoded column, so that work on strings is done once per distinct value.

    `values` has no nulls and may contain unused values. `dtype` is the column's pandas dtype.
    """

    codes: Array
    values: pa.Array
    dtype: Literal["str", "object", "category"] = "str"

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: RowIndexer) -> DictionaryColumn:
        return replace(self, codes=self.codes[rows])

    @property
    def nbytes(self) -> int:
        return int(self.codes.nbytes + self.values.nbytes)

    def get_dictionary(self) -> Array:
        """Return the object array that `codes` indexes: `values`, then None and NaN."""
        return np.concatenate([mixed_types.decode(self.values), MISSING], dtype=object)

    def get_dictionary_indices(self) -> Array:
        """Return `codes` as non-negative indices into `get_dictionary()`."""
        return np.where(self.codes < 0, self.codes + (len(self.values) + 2), self.codes)

    def count_values(self, weights: Array | None = None) -> Array:
        """Return the weighted number of rows for each entry of `get_dictionary()`."""
        return np.roll(np.bincount(self.codes + 2, weights, len(self.values) + 2), -2)

    def compact(self) -> DictionaryColumn:
        """Return the column without unused dictionary values."""
        used = self.count_values()[:-2] > 0
        if used.all():
            return self
        codes = self.map_codes(np.cumsum(used) - 1)
        return DictionaryColumn(codes, self.values.filter(used), self.dtype)

    def map_codes(self, index_map: Array) -> Array:
        """Return `index_map[codes]`, except that the codes of None and NaN are unchanged."""
        lookup_table: Array = np.append(index_map, (NONE, NAN))
        return lookup_table.astype(np.int32).take(self.codes)

    def to_arrow(self) -> pa.DictionaryArray:
        codes = pa.array(self.codes, pa.int32(), mask=self.codes < 0)
        return pa.DictionaryArray.from_arrays(codes, self.values, safe=False)

    def to_pandas(self) -> pd.Series:
        if self.dtype == "str":
            return pd.Series(pd.array(self.to_arrow().dictionary_decode(), dtype="str"))
        if self.dtype == "category":
            column = self.to_arrow().to_pandas()
            return column.cat.reorder_categories(column.cat.categories.sort_values())
        return pd.Series(self.get_dictionary()[self.codes], dtype=object)


type Column = Array | DictionaryColumn | pd.Series


def from_arrow(column: pa.Array | pa.ChunkedArray) -> Column:
    """Convert an Arrow column. A null in a numeric column becomes NaN, as in pandas."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    data_type = column.type
    is_numeric = pa.types.is_integer(data_type) or pa.types.is_floating(data_type)
    if is_numeric or (pa.types.is_boolean(data_type) and not column.null_count):
        return column.to_numpy(zero_copy_only=False)
    if is_text(data_type) or (pa.types.is_dictionary(data_type) and is_text(data_type.value_type)):
        if not pa.types.is_dictionary(data_type) or column.dictionary.null_count:
            column = pc.cast(column, pa.string()).dictionary_encode()
        codes = to_codes(_cast(column.indices, pa.int32()))
        return DictionaryColumn(codes, _cast(column.dictionary, pa.string()))
    return column.to_pandas()


def to_codes(indices: pa.Array) -> Array:
    """Convert the `indices` of an Arrow dictionary array to NumPy, with `NAN` for null."""
    if indices.null_count:
        indices = pc.coalesce(_cast(indices, pa.int32()), _NAN_SCALAR)
    codes: Array = indices.to_numpy()
    return codes


def _cast(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Cast `values`. Arrow's overhead per call is high, even if the type already matches."""
    return values if values.type == data_type else values.cast(data_type)


def from_pandas(column: pd.Series) -> Column:
    """Convert a pandas column so that `to_pandas` restores its dtype and values."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":
        return column.to_numpy()
    if column.dtype == "str":
        return from_arrow(pa.array(column))
    if column.dtype == object and pd.api.types.infer_dtype(column, skipna=True) == "string":
        return dictionary_encode(column)
    return column.reset_index(drop=True)


def to_pandas(column: Column) -> pd.Series:
    if isinstance(column, DictionaryColumn):
        return column.to_pandas()
    return pd.Series(column, copy=False)


def to_arrow(column: Column) -> pa.Array:
    """Convert `column` to Arrow, with None and NaN as null."""
    if isinstance(column, DictionaryColumn):
        return column.to_arrow().dictionary_decode()
    # NumPy checks for missing values several times faster than Arrow.
    is_primitive = isinstance(column, np.ndarray) and column.dtype != object
    return pa.array(column, from_pandas=not is_primitive or bool(get_missing_mask(column).any()))


def to_numpy(column: Column, dtype: Any = None) -> Array:
    """Return what `numpy.asarray` returns for the equivalent pandas column."""
    if isinstance(column, DictionaryColumn):
        column = column.get_dictionary()[column.codes]
    elif isinstance(column, pd.Series) and dtype is not None and np.dtype(dtype).kind == "f":
        column = column.to_numpy(dtype, na_value=np.nan)
    return np.asarray(column, dtype)


def dictionary_encode(column: Column, allow_mixed: bool = False) -> DictionaryColumn:
    """Dictionary-encode `column`. With `allow_mixed`, it may mix numbers and strings."""
    if isinstance(column, DictionaryColumn):
        return column
    if isinstance(column, np.ndarray) and column.dtype.kind == "f":
        column = column + column.dtype.type(0)  # Arrow distinguishes -0.0 from 0.0
    codes, values = pd.factorize(column)
    if column.dtype == object and (missing := np.flatnonzero(codes == NAN)).size:
        codes[missing[[value is None for value in np.asarray(column)[missing]]]] = NONE
    try:
        dictionary = pa.array(np.asarray(values), from_pandas=True)
    except pa.ArrowInvalid, pa.ArrowTypeError:
        if not (allow_mixed and mixed_types.can_encode(values)):
            raise mixed_types.make_mixed_type_error(values, getattr(column, "name", None)) from None
        dictionary = mixed_types.encode(values)
    if pa.types.is_null(dictionary.type):
        dictionary = dictionary.cast(pa.string())
    return DictionaryColumn(codes.astype(np.int32), dictionary, "object")


def to_categorical(column: Column, dtype: pd.CategoricalDtype) -> pd.Series:
    """Encode `column` with the categories of `dtype`. Values that `dtype` lacks are appended."""
    if isinstance(column, DictionaryColumn):
        column = column.compact()
        values = pd.Categorical.from_codes(column.codes.clip(NAN), column.values.to_pandas())
    else:
        values = pd.Categorical(column, copy=False)
    if is_equal_index(values.categories, dtype.categories):
        values = values.as_ordered() if dtype.ordered else values.as_unordered()
        return pd.Series(values, copy=False)
    indices = find_indices(values.categories, dtype.categories)
    if (is_unknown := indices < 0).any():
        categories = dtype.categories.append(values.categories[is_unknown])
        dtype = pd.CategoricalDtype(categories, dtype.ordered)
        indices = find_indices(values.categories, categories)
    return from_codes(np.append(indices, NAN)[values.codes], dtype)


def is_equal_index(first: pd.Index, second: pd.Index) -> bool:
    """Return `first.equals(second)`, which is slow even if the lengths differ."""
    return len(first) == len(second) and bool(first.equals(second))


def find_indices(values: pd.Index, categories: pd.Index) -> Array:
    """Return the index of each of `values` in `categories`, or -1 if it is absent."""
    if values.dtype == "str" and categories.dtype == "str":  # pandas would convert to objects
        indices = pc.index_in(pa.array(values.array), pa.array(categories.array))
        return to_codes(indices).astype(np.intp)
    return np.asarray(categories.get_indexer(values))


def from_codes(codes: Array, dtype: pd.CategoricalDtype) -> pd.Series:
    """Return a categorical column without validating its `codes`."""
    return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype, validate=False), copy=False)


def get_missing_mask(column: Column) -> Array:
    return column.codes < 0 if isinstance(column, DictionaryColumn) else np.asarray(pd.isna(column))


def take(column: Column, rows: RowIndexer) -> Column:
    if isinstance(column, pd.Series):
        return column.iloc[rows].reset_index(drop=True)
    return column[rows]


def concatenate(columns: Sequence[Column]) -> Column:
    """Concatenate the rows of `columns`."""
    if all(isinstance(column, np.ndarray) for column in columns):
        return np.concatenate([np.asarray(column) for column in columns])
    dtype, series = columns[0].dtype, [part for part in columns if isinstance(part, pd.Series)]
    if isinstance(dtype, pd.CategoricalDtype) and all(part.dtype is dtype for part in columns):
        # `pandas.concat` would recode each part.
        return from_codes(np.concatenate([part.array.codes for part in series]), dtype)
    encoded = [column for column in columns if isinstance(column, DictionaryColumn)]
    if len(encoded) < len(columns):
        return pd.concat(map(to_pandas, columns), ignore_index=True)
    values, index_maps = unify_dictionaries([column.values for column in encoded])
    codes = list(map(DictionaryColumn.map_codes, encoded, index_maps, strict=True))
    return DictionaryColumn(np.concatenate(codes), values, encoded[0].dtype)


def unify_dictionaries(
    dictionaries: Sequence[pa.Array], allow_mixed: bool = False
) -> tuple[pa.Array, list[Array]]:
    """Return the union of `dictionaries` in order of appearance, and each one's indices in it."""
    arrays = [array for array in dictionaries if len(array)] or dictionaries[:1]
    if len({array.type for array in arrays}) > 1:
        if any(is_text(array.type) or mixed_types.is_mixed(array) for array in arrays):
            objects = np.concatenate(list(map(mixed_types.decode, arrays)), dtype=object)
            if not (allow_mixed and mixed_types.can_encode(objects)):
                raise mixed_types.make_mixed_type_error(objects)
            arrays = [mixed_types.encode(objects)]
        else:
            arrays = [array.cast(pa.float64()) for array in arrays]
    union, indices = factorize_values(pa.concat_arrays(arrays))
    return union, np.split(indices, np.cumsum([len(array) for array in dictionaries])[:-1])


def is_text(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def has_kind(column: Column, kinds: str) -> TypeGuard[Array]:
    """Return whether `column` is a NumPy array whose `dtype.kind` is one of `kinds`."""
    return isinstance(column, np.ndarray) and column.dtype.kind in kinds


def split_range(length: int, step: int) -> Iterator[slice]:
    """Yield the consecutive slices of `step` indices that cover `range(length)`."""
    return (slice(start, start + step) for start in range(0, length, step))
