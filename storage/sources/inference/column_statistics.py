"""Per-column statistics for type inference from text, mergeable across any split of the rows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from foldwise.backends.columnar.columns import Array
from foldwise.storage.serialization.codec import register_dataclass
from foldwise.storage.sources.inference import converters, dates, numbers
from foldwise.storage.sources.inference.column_spec import ColumnSpec
from foldwise.storage.sources.inference.numbers import COMMA, POINT
from foldwise.storage.sources.options import ReadOptions

_SCAN_ROWS = 1 << 16  # per chunk: hashing the distinct values takes many times their size
MAX_DISTINCT = 20  # counting stops above this number
_MAX_EXAMPLES = MAX_DISTINCT + 1
BOOL, LENIENT_BOOL = "true or false", "yes or no"
# Keys of `ColumnTypeStats.occurrences`, besides those of the two functions below.
FIRST, MISSING, LEADING_ZERO = "first", "missing", "leading zero"
LARGE_INTEGER, OVERFLOW = "large integer", "overflow"
NOT_A_CODE, UNIT = "no code", "unit "
BARE_EXPONENT, NOT_A_LIST = "bare exponent", "decimal comma that is no list"
HAS_MARK = {POINT: "has point", COMMA: "has comma"}

type Occurrence = tuple[str, str]  # a value and its location
type Locator = Callable[[int], str]  # returns the location of a row index


def get_mismatch_key(value_format: str) -> str:
    return f"not {value_format}"


def get_fraction_key(value_format: str) -> str:
    return f"fraction with {value_format}"


@register_dataclass
@dataclass(frozen=True)
class ColumnTypeStats:
    """Statistics of a column of text. `+` merges two of these.

    `value_count` counts the non-missing values, and `match_counts` those that parse in each format.
    `occurrences` maps each observed property to its first value and location. `categories` holds
    every distinct value, but only for a column that is read as "category".
    """

    value_count: int = 0
    match_counts: dict[str, int] = field(default_factory=dict)
    occurrences: dict[str, Occurrence] = field(default_factory=dict)
    distinct_numbers: tuple[str, ...] = ()
    distinct_words: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()

    def __add__(self, other: ColumnTypeStats) -> ColumnTypeStats:
        return ColumnTypeStats(
            self.value_count + other.value_count,
            dict(Counter(self.match_counts) + Counter(other.match_counts)),
            other._extend_occurrences(self) | self._extend_occurrences(other),
            tuple(dict.fromkeys(self.distinct_numbers + other.distinct_numbers))[:_MAX_EXAMPLES],
            tuple(dict.fromkeys(self.distinct_words + other.distinct_words))[:_MAX_EXAMPLES],
            tuple(dict.fromkeys(self.categories + other.categories)),
        )

    def _extend_occurrences(self, other: ColumnTypeStats) -> dict[str, Occurrence]:
        """Add the first value as the mismatch of each format that only `other` matched."""
        untried = other.match_counts.keys() - self.match_counts.keys() if self.value_count else ()
        mismatches = {get_mismatch_key(name): self.occurrences[FIRST] for name in untried}
        return mismatches | self.occurrences

    def matches_all(self, value_format: str) -> bool:
        return self.count_matches(value_format) == self.value_count

    def count_matches(self, value_format: str) -> int:
        return self.match_counts.get(value_format, 0)

    def choose_format(self, formats: Sequence[str], preferred: str | None) -> str:
        """Return the one of `formats` with the most matches; `preferred` wins a tie."""
        return max(formats, key=lambda name: (self.count_matches(name), name == preferred))

    def find_key(self, *keys: str) -> str | None:
        """Return the first of `keys` that is in `occurrences`, or None."""
        return next((key for key in keys if key in self.occurrences), None)

    @property
    def units(self) -> list[str]:
        return [key.removeprefix(UNIT) for key in self.occurrences if key.startswith(UNIT)]


type TextStats = Mapping[str, ColumnTypeStats]  # by column name


def collect_stats(
    column: pa.Array, get_location: Locator, options: ReadOptions, requested: ColumnSpec | None
) -> ColumnTypeStats:
    """Return the statistics of a text `column`, whose declared or trained spec is `requested`."""
    missing = options.missing or ()
    trained_format = requested.format if requested and requested.kind == "date" else None

    def scan_chunk(start: int) -> ColumnTypeStats:
        chunk = column[start : start + _SCAN_ROWS]
        scanner = _ValueScanner(chunk, lambda row: get_location(start + row), missing)
        return scanner.compute_stats(options.date_format or trained_format)

    total = reduce(add, map(scan_chunk, range(0, max(len(column), 1), _SCAN_ROWS)))
    if requested and requested.dtype == "category":
        distinct = column.unique().drop_null().to_pylist()
        return replace(total, categories=tuple(value for value in distinct if value not in missing))
    return total


class _ValueScanner:
    """Collects statistics by examining each distinct value of a column once."""

    def __init__(self, column: pa.Array, get_location: Locator, missing: Sequence[str]) -> None:
        self.column, self.get_location = column, get_location
        self.match_counts: dict[str, int] = {}
        self.occurrences: dict[str, Occurrence] = {}
        raw_values, counts = column.value_counts().flatten()
        values = converters.mask_missing(raw_values, (*converters.MISSING_TOKENS, *missing))
        self.raw_values, self.values, self.counts = raw_values, values, counts.to_numpy()
        if values.null_count:
            is_present = _to_mask(values.is_valid())
            self.record_first(MISSING, ~is_present)
            self.raw_values, self.values = raw_values.filter(is_present), values.drop_null()
            self.counts = self.counts[is_present]

    def compute_stats(self, date_format: str | None) -> ColumnTypeStats:
        is_numeric = np.ones(len(self.values), bool)
        if not is_numeric.size:
            return ColumnTypeStats(occurrences=self.occurrences)
        self.record_first(FIRST, is_numeric)
        if not self.scan_simple_numbers():
            is_numeric = self.scan_formatted_numbers() | self.scan_booleans_and_dates()
        if date_format and date_format not in dates.FORMATS:
            self.record_matches(date_format, dates.parse(self.values, date_format))
        examples = map(self.get_examples, (is_numeric, ~is_numeric))
        value_count = int(self.counts.sum())
        return ColumnTypeStats(value_count, self.match_counts, self.occurrences, *examples)

    def get_examples(self, mask: Array) -> tuple[str, ...]:
        """Return the first few of the distinct values that `mask` selects."""
        indices = np.flatnonzero(mask)[:_MAX_EXAMPLES].tolist()
        return tuple(self.values[index].as_py() for index in indices)

    def record_first(self, key: str, mask: Array) -> None:
        """Record under `key` the first of the distinct values that `mask` selects."""
        if mask.any():
            value = self.raw_values[int(mask.argmax())]
            location = self.get_location(self.find_row(value))
            self.occurrences.setdefault(key, ((value.as_py() or "")[:60], location))

    def find_row(self, value: pa.Scalar) -> int:
        """Return the index of the first row with `value`."""
        if value == self.column[0]:
            return 0
        is_equal = pc.equal(self.column, value) if value.is_valid else self.column.is_null()
        return int(_to_mask(is_equal).argmax())

    def record_matches(self, value_format: str, parsed: pa.Array) -> Array:
        """Count the non-null values of `parsed` as matches of `value_format`; return their mask."""
        is_match = _to_mask(parsed.is_valid())
        if is_match.any():
            self.match_counts[value_format] = int(self.counts[is_match].sum())
            self.record_first(get_mismatch_key(value_format), ~is_match)
        return is_match

    def match_pattern(self, pattern: str) -> Array:
        return _to_mask(pc.match_substring_regex(self.values, pattern))

    def scan_simple_numbers(self) -> bool:
        """Fast path: record the values and return True if all are unambiguous numbers."""
        floats = numbers.try_cast(self.values, pa.float64())
        if floats is None or not converters.is_exact(floats):
            return False
        total, first_values = int(self.counts.sum()), self.values[:MAX_DISTINCT].to_pylist()
        if numbers.try_cast(self.values, pa.int64()) is not None:
            self.match_counts |= {POINT: total, COMMA: total}
            self.record_first(get_mismatch_key(LENIENT_BOOL), ~np.isin(floats.to_numpy(), (0, 1)))
            if get_mismatch_key(LENIENT_BOOL) not in self.occurrences:
                self.match_counts[LENIENT_BOOL] = total
        elif (is_decimal := np.array(list(map(_has_unambiguous_point, first_values)))).any():
            self.match_counts[POINT] = total
            self.record_first(get_fraction_key(POINT), is_decimal)
            fraction = self.occurrences[get_fraction_key(POINT)]
            self.occurrences[get_mismatch_key(COMMA)] = self.occurrences[HAS_MARK[POINT]] = fraction
        else:
            return False
        self.record_first(LEADING_ZERO, converters.has_leading_zero(self.values))
        self.occurrences[UNIT] = self.occurrences[NOT_A_CODE] = self.occurrences[FIRST]
        return True

    def scan_formatted_numbers(self) -> Array:
        """Record numbers with separators, signs or units, and return their mask."""
        is_numeric = np.zeros(len(self.values), bool)
        if not pc.match_substring_regex(self.values, r"^[^A-Za-z]*(?:\d|(?i:inf))").true_count:
            return is_numeric
        parts = numbers.NumberParts(self.values)
        if parts.digits.null_count == len(self.values):
            return is_numeric
        is_exponent = self.match_pattern(numbers.BARE_EXPONENT)
        self.record_first(BARE_EXPONENT, is_exponent)
        matches = {}
        for value_format in (POINT, COMMA):
            normalized = parts.normalize(value_format)
            matches[value_format] = self.record_matches(value_format, normalized)
            is_numeric |= matches[value_format]
            is_fraction = _to_mask(pc.match_substring_regex(normalized, r"[^-\d]"))
            self.record_first(get_fraction_key(value_format), is_fraction & ~is_exponent)
            magnitudes = np.abs(normalized.cast(pa.float64()).to_numpy(zero_copy_only=False))
            is_large = magnitudes >= numbers.EXACT_INTEGER_LIMIT
            self.record_first(LARGE_INTEGER, ~is_fraction & is_large)
            if numbers.try_cast(normalized.filter(~is_fraction), pa.int64()) is None:
                self.record_first(OVERFLOW, ~is_fraction & (magnitudes >= 2**63))
        is_pair = self.match_pattern(numbers.INTEGER_PAIR)
        self.record_first(NOT_A_LIST, matches[COMMA] & ~matches[POINT] & ~is_pair)
        self.record_first(LEADING_ZERO, is_numeric & converters.has_leading_zero(self.values))
        for mark, value_format in numbers.MARKS.items():
            has_mark = _to_mask(pc.match_substring(self.values, mark))
            self.record_first(HAS_MARK[value_format], is_numeric & has_mark)
        for unit in parts.units.filter(is_numeric).unique()[:MAX_DISTINCT].to_pylist():
            self.record_first(UNIT + unit, is_numeric & _to_mask(pc.equal(parts.units, unit)))
        return is_numeric

    def scan_booleans_and_dates(self) -> Array:
        """Record booleans and dates, and return the mask of the dates."""
        self.record_matches(BOOL, converters.parse_booleans(self.values, declared=False))
        self.record_matches(LENIENT_BOOL, converters.parse_booleans(self.values, declared=True))
        self.record_first(NOT_A_CODE, ~self.match_pattern("^[A-Z]{2,5}$"))
        is_date = np.zeros(len(self.values), bool)
        if pc.match_substring_regex(self.values, dates.DATE_PREFIX_PATTERN).true_count:
            for value_format in dates.FORMATS:
                is_date |= self.record_matches(value_format, dates.parse(self.values, value_format))
                if value_format in (dates.ISO, dates.ZONED) and is_date.all():
                    break
        return is_date


def _has_unambiguous_point(number: str) -> bool:
    integer, point, decimals = number.lstrip("+-").partition(".")
    return bool(point) and (len(decimals) != 3 or integer in ("", "0") or len(integer) > 3)


def _to_mask(booleans: pa.Array) -> Array:
    non_null = booleans.fill_null(False) if booleans.null_count else booleans
    return np.asarray(non_null.to_numpy(zero_copy_only=False))
