"""Conversion of text values to typed columns according to a `ColumnSpec`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.columns import NAN, NONE, Array, Column, DictionaryColumn
from foldwise.storage.sources.inference import dates, labels, numbers
from foldwise.storage.sources.inference.column_spec import ColumnSpec, TypeMismatchError

# Text formats: unchanged, trimmed with the default missing tokens, or the same but keeping "NA".
VERBATIM, WORDS, CODES = "", "words", "codes"
UNTRIMMED = "untrimmed"  # as pandas.read_csv reads it
TRIMMED_FORMATS = (WORDS, CODES)
ANY_UNIT = "*"

_COMMON_MISSING = ("", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "#NA", "<NA>", "\\N")
_TEXT_MISSING = {VERBATIM: ("",), CODES: _COMMON_MISSING, WORDS: (*_COMMON_MISSING, "NA")}
_TEXT_MISSING[UNTRIMMED] = (*_TEXT_MISSING[WORDS], "None")
# The additional tokens are valid text, but mean "missing" in a column of numbers or dates.
_NON_TEXT_MISSING = ("na", "N/a", "n.a.", "NAN", "-nan", "-NaN", "NaT", "Null", "None", "none")
_MISSING_SYMBOLS = ("?", "-", "--", ".", "..", "\u2013", "\u2014")
MISSING_TOKENS = (*_TEXT_MISSING[WORDS], *_NON_TEXT_MISSING, *_MISSING_SYMBOLS)
_BOOLEANS = {"true": True, "false": False}
_DECLARED_BOOLEANS = _BOOLEANS | {"t": True, "yes": True, "y": True, "1": True}
_DECLARED_BOOLEANS |= {"f": False, "no": False, "n": False, "0": False}


def mask_missing(values: pa.Array, missing_tokens: Sequence[str]) -> pa.Array:
    """Trim `values`, and replace those in `missing_tokens` by null."""
    return _replace_by_null(pc.utf8_trim_whitespace(values), missing_tokens)


def _replace_by_null(values: pa.Array, tokens: Sequence[str]) -> pa.Array:
    is_token = pc.is_in(values, pa.array(tokens, pa.string()))
    return pc.if_else(is_token, None, values) if is_token.true_count else values


def parse_booleans(values: pa.Array, *, declared: bool) -> pa.Array:
    """Parse `values` as booleans, or null. A `declared` column also accepts yes/no and 1/0."""
    mapping = _DECLARED_BOOLEANS if declared else _BOOLEANS
    indices = pc.index_in(pc.utf8_lower(values), pa.array(list(mapping)))
    return pa.array(mapping.values()).take(indices)


def has_leading_zero(values: pa.Array) -> Array:
    """Return the mask of the `values` that start with 0 and then a digit or a hexadecimal x."""
    offsets = np.frombuffer(values.buffers()[1], np.int32)[values.offset :][: len(values) + 1]
    text = np.frombuffer(values.buffers()[2] or b"\0", np.uint8)
    first, second = (text.take(offsets[:-1] + step, mode="clip") for step in (0, 1))
    is_digit_or_x = (second - np.uint8(ord("0")) < 10) | (second | 32 == ord("x"))
    return np.asarray((first == ord("0")) & is_digit_or_x & (np.diff(offsets) > 1))


def parse_values(values: pa.Array, spec: ColumnSpec, missing: Sequence[str]) -> pa.Array:
    """Parse text as the Arrow type of `spec`. Raise TypeMismatchError rather than alter a value."""
    if spec.kind == "text":
        return values.dictionary_encode()
    may_be_simple = spec.kind == "number" and not missing and not spec.unit
    if may_be_simple and (parsed := _parse_simple_numbers(values, spec)) is not None:
        return parsed
    if spec.kind == "date" and (parsed := _parse_iso_dates(values, spec, missing)) is not None:
        return parsed
    encoded = values.dictionary_encode()
    distinct = mask_missing(encoded.dictionary, (*MISSING_TOKENS, *missing))
    if spec.kind == "number":
        parsed = _parse_formatted_numbers(distinct, spec)
    elif spec.kind == "date":
        parsed = dates.parse(distinct, dates.get_format(spec))
    else:
        parsed = parse_booleans(distinct, declared=not spec.format)
    if parsed.null_count > distinct.null_count and not spec.deferred_error:
        raise TypeMismatchError
    return parsed.take(encoded.indices)


def to_column(values: pa.Array, spec: ColumnSpec, missing: Sequence[str]) -> Column:
    """Convert the output of `parse_values` or a typed parser to a column of `spec.dtype`."""
    if spec.dtype == "category":
        column = _decode_values(values, spec, missing)
        categorical = columns.to_categorical(column, spec.categorical_dtype)
        if len(categorical.cat.categories) > len(spec.categories) and not spec.deferred_error:
            raise TypeMismatchError
        return categorical
    if spec.kind == "text":
        return restore_null(_decode_values(values, spec, missing), spec)
    if spec.dtype in ("int64", "bool") and values.null_count and not spec.deferred_error:
        raise TypeMismatchError
    if spec.dtype == "object":
        return restore_null(pd.Series(values.to_pandas(), dtype=object).fillna(np.nan), spec)
    column = columns.from_arrow(values)
    assert not isinstance(column, DictionaryColumn)
    if isinstance(column, np.ndarray) and not values.null_count:
        return column.astype(spec.dtype, copy=False)
    needs_cast = spec.dtype == "float32" or spec.kind == "date"
    return column.astype(spec.dtype) if needs_cast else column


def parse_column(values: pa.Array, spec: ColumnSpec, missing: Sequence[str]) -> Column:
    """Parse the text `values` as a column of `spec.dtype`."""
    return to_column(parse_values(values, spec, missing), spec, missing)


def parse_categories(values: Sequence[str], spec: ColumnSpec, missing: Sequence[str]) -> list[Any]:
    """Return the distinct categories that `values` denote, sorted."""
    converted = parse_values(pa.array(values, pa.string()), spec, missing)
    column = columns.to_pandas(_decode_values(converted, spec, missing))
    return sorted(set(column.dropna().tolist()))


def restore_null(column: Column, spec: ColumnSpec) -> Column:
    """Set the missing objects to `spec.null`. scikit-learn distinguishes None from NaN."""
    if not spec.null or not (missing_mask := columns.get_missing_mask(column)).any():
        return column
    is_none = spec.null == "None"
    if isinstance(column, DictionaryColumn):
        codes = np.where(missing_mask, NONE if is_none else NAN, column.codes)
        return DictionaryColumn(codes, column.values, column.dtype)
    if column.dtype != object:
        return column
    objects = np.array(column, dtype=object)
    objects[missing_mask] = None if is_none else np.nan
    return pd.Series(objects, dtype=object)


def replace_values(column: DictionaryColumn, values: pa.Array) -> DictionaryColumn:
    """Return `column` with the dictionary `values`, which may contain duplicates and nulls."""
    if values.equals(column.values):
        return column
    merged = values.dictionary_encode()
    indices = np.append(merged.indices.fill_null(NAN).to_numpy(), np.array([NONE, NAN], np.int32))
    return DictionaryColumn(indices[column.codes], merged.dictionary, column.dtype)


def clean_text(values: pa.Array, spec: ColumnSpec, missing: Sequence[str]) -> pa.Array:
    """Return the text that `values` denote under `spec`, or null where they are missing."""
    is_trimmed = spec.format in TRIMMED_FORMATS
    values = labels.normalize_text(values) if is_trimmed else values
    defaults = [token for token in _TEXT_MISSING[spec.format] if token or token not in spec.labels]
    values = _replace_by_null(values, (*defaults, *missing))
    if not spec.labels:
        return values
    # A frame that pandas read for training has NaN where the file has one of these.
    tokens = () if is_trimmed else (*_TEXT_MISSING[UNTRIMMED], *missing)
    return labels.match_labels(values, spec.label_array, tokens)


def get_number_type(spec: ColumnSpec) -> pa.DataType:
    return pa.int64() if spec.dtype == "int64" else pa.float64()


def is_natively_parsable(spec: ColumnSpec, mark: str = ".") -> bool:
    """Return whether Arrow parses numbers as `spec` requires, given the decimal `mark`."""
    is_same_format = spec.dtype == "int64" or (spec.format or numbers.POINT) == numbers.MARKS[mark]
    return spec.kind == "number" and is_same_format and not spec.unit


def is_exact(values: pa.Array | pa.ChunkedArray) -> bool:
    """Return whether all `values` are small enough for float64 to distinguish adjacent integers."""
    # Arrow's own min_max takes several times as long.
    floats = values.to_numpy(zero_copy_only=False)
    low, high = (float(ufunc.reduce(floats, initial=0)) for ufunc in (np.fmin, np.fmax))
    return max(-low, high) < numbers.EXACT_INTEGER_LIMIT


def _parse_simple_numbers(values: pa.Array, spec: ColumnSpec) -> pa.Array | None:
    """Fast path: parse numbers that need at most a decimal comma replaced, or return None."""
    if pc.equal(values, "").true_count:
        values = pc.if_else(pc.equal(values, ""), None, values)
    if not is_natively_parsable(spec):
        if spec.format == numbers.DIGITS or pc.match_substring(values, ".").true_count:
            return None
        values = pc.replace_substring(values, ",", ".")
    parsed = numbers.try_cast(values, get_number_type(spec))
    needs_check = spec.may_be_code or spec.dtype == "int64"
    return None if parsed is None or (needs_check and _has_codes(values, parsed)) else parsed


def _parse_iso_dates(values: pa.Array, spec: ColumnSpec, missing: Sequence[str]) -> pa.Array | None:
    """Fast path: parse ISO 8601 dates without hashing the distinct values, or return None."""
    if (value_format := dates.get_format(spec)) not in (dates.ISO, dates.ZONED):
        return None
    values = _replace_by_null(values, (*MISSING_TOKENS, *missing))
    return numbers.try_cast(values, dates.get_arrow_type(value_format))


def _parse_formatted_numbers(values: pa.Array, spec: ColumnSpec) -> pa.Array:
    parts = numbers.NumberParts(values)
    has_comma = spec.format in (numbers.COMMA, numbers.UNGROUPED_COMMA)
    normalized = parts.normalize(numbers.COMMA if has_comma else numbers.POINT)
    if spec.deferred_error:
        return normalized.cast(pa.float64())
    units = set(parts.units.drop_null().unique().to_pylist())
    ambiguous_marks = numbers.AMBIGUOUS_MARKS.get(spec.format)
    parsed = numbers.try_cast(normalized, get_number_type(spec))
    is_ambiguous = ambiguous_marks and pc.match_substring_regex(values, ambiguous_marks).true_count
    is_invalid = parsed is None or is_ambiguous or (spec.unit != ANY_UNIT and units - {spec.unit})
    if is_invalid or (spec.may_be_code and _has_codes(values, parsed)):
        raise TypeMismatchError
    return parsed


def _has_codes(values: pa.Array, parsed: pa.Array) -> bool:
    if has_leading_zero(values).any():
        return True
    return parsed.type != pa.int64() and (not is_exact(parsed) or _has_bare_exponent(values))


def _has_bare_exponent(values: pa.Array) -> bool:
    # The scan of the buffer is much faster than the regular expression, and nearly always decides.
    may_match = numbers.has_bare_exponent(bytes(values.buffers()[2] or b""))
    return may_match and bool(pc.match_substring_regex(values, numbers.BARE_EXPONENT).true_count)


def _decode_values(values: pa.Array, spec: ColumnSpec, missing: Sequence[str]) -> Column:
    """Convert `values` to a column, and clean them if they are text."""
    column = columns.from_arrow(values)
    if spec.kind != "text":
        return column
    assert isinstance(column, DictionaryColumn)
    column = replace_values(column, clean_text(column.values, spec, missing))
    return replace(column, dtype="object") if spec.dtype == "object" else column
