"""Detection of the title rows and the header of a delimited file."""

import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from statistics import multimode

from foldwise.backends.errors import DataError
from foldwise.storage.sources import limits
from foldwise.storage.sources.formats.dialect import SAMPLE_ROWS, iter_rows
from foldwise.storage.sources.formats.records import Block, CsvDialect, find_records
from foldwise.storage.sources.inference import converters
from foldwise.storage.sources.options import ReadOptions

type Row = list[str]
type Rows = Sequence[Row]
_MISSING = frozenset(converters.MISSING_TOKENS)
_DIGITS = re.compile(r"\d+")
_VALUE = re.compile(r"[-+(−$€£]*[.,]?\d[-+\d.,:/ eETZ%)]*|(?i:true|false|[-+]?inf)")  # noqa: RUF001


@dataclass(frozen=True)
class CsvHeader:
    """The column `names` of a file, whose data starts after `line_count` lines.

    `widths` are the valid field counts of a row. There are several if the first rows differ in
    their trailing empty fields.
    """

    names: tuple[str, ...]
    fields: tuple[str, ...] | None  # the header row as written, or None without one
    line_count: int
    title_count: int  # rows above the header, including blank ones
    width: int
    widths: Collection[int]
    starts_with_value: bool  # if so, a row with only a word is a title


def is_value(field: str) -> bool:
    """Return whether `field` resembles a number, a date or a boolean."""
    return _VALUE.fullmatch(field) is not None


def is_title(field: str) -> bool:
    """Return whether `field` resembles a title, and not a value or a code such as C536379."""
    return not (field[:1].isdigit() or is_value(field) or re.fullmatch(r"\S*\d\S*", field))


def detect_header(
    text: str, dialect: CsvDialect, options: ReadOptions, label: str, trained_names: Collection[str]
) -> CsvHeader | None:
    """Return the header of a file that starts with `text`, or None if `text` is blank."""
    sample = islice(iter_rows(text, dialect), SAMPLE_ROWS)
    numbered = [(line, [field.strip() for field in row]) for line, row in sample]
    non_blank = [index for index, (_, row) in enumerate(numbered) if any(row)]
    if not non_blank:
        return None
    table = [numbered[index][1] for index in non_blank]
    limits.check_columns(max(map(len, table)), label)
    has_no_titles = options.skip_lines is not None or options.header is False
    top_index = 0 if has_no_titles else _count_titles(table)
    is_below_one_field = non_blank[top_index] == 1 == len(numbered[0][1])
    if is_below_one_field and not any(map(is_value, chain(*table[:30]))):
        top_index = 0  # a single field directly above text can be the header of one column
    start = 1 + (options.skip_lines or 0)
    body_line = next((line for line, _ in numbered[non_blank[top_index] + 1 :]), None)
    # Later rows are checked when they are read, but an unclosed quote here would hide them.
    header_text = "".join(islice(io.StringIO(text, newline=""), body_line))
    find_records(Block(header_text.encode(), 0, start), dialect, label)
    first_row, line = table[top_index], numbered[non_blank[top_index]][0] + start
    has_header = options.header
    if has_header is None:
        has_header = _is_header(first_row, table[top_index + 1 :], options.names or trained_names)
    if has_header is None:
        raise DataError(
            f"{label}, line {line}: this row could be names or data; pass header=True, "
            f"or header=False{f' with skip_lines={line - 1}' * bool(top_index)}."
        )
    body = [row for row in table[top_index:] if not has_header or row != first_row]
    if has_header and not options.names:
        _check_header_width(first_row, body, label, line)
        if _get_used_width(first_row) > 1 and {*map(len, body)} == {1} and options.ragged != "pad":
            raise DataError(
                f"{label}, line {line}: the header has {len(first_row)} fields and every row has 1; pass "
                "a delimiter= that no row has if there is one column, or ragged='pad' if there are more."
            )
    title_count = non_blank[top_index] if has_header or top_index else 0
    data_index = title_count + has_header
    line_count = numbered[data_index][0] if data_index < len(numbered) else len(text)
    used_widths = (_get_used_width(row) for row in body if len(row) <= len(first_row))
    used_width = max(used_widths, default=len(first_row))
    first_width = _get_used_width(first_row) if has_header or first_row[-1] else len(first_row) - 1
    column_count = max(first_width, used_width)
    if options.names and len(options.names) != column_count:
        max_width = max(map(len, body or [first_row]))
        column_count = len(first_row) if len(options.names) == len(first_row) else max_width
        if len(options.names) != column_count:
            raise DataError(
                f"{label} has {column_count} columns, but names has {len(options.names)}; "
                "give as many names as columns."
            )
    default_names = first_row[:column_count] if has_header else map(str, range(column_count))
    fitting_rows = (row for row in body if _get_used_width(row) <= column_count)
    width_counts = Counter(len(row) for row in fitting_rows if len(row) >= used_width)
    width = max([column_count, *(width for width, _ in width_counts.most_common(1))])
    widths = {column_count, width, max(column_count, len(first_row))}
    widths.update(length for length, count in width_counts.items() if count > len(body) / 50)
    names = _deduplicate_names(list(options.names or default_names))
    fields = tuple(first_row[:first_width]) if has_header else None
    starts_with_value = _has_mostly_values(body, 0)
    return CsvHeader(names, fields, line_count, title_count, width, widths, starts_with_value)


def _check_header_width(header: Row, body: Rows, label: str, line: int) -> None:
    """Raise DataError if most rows have more values than `header` has fields."""
    widths = [width for width in map(_get_used_width, body) if width > len(header)]
    if len(widths) > len(body) / 2:
        single_column = ", or a delimiter= that no row has if there is one column"
        raise DataError(
            f"{label}, line {line}: the header has {len(header)} fields and the rows have {max(widths)}; "
            f"pass header=True and names= with {max(widths)} names if it lacks one, as for R's row "
            f"names, or skip_lines={line} if it is a title{single_column * (len(header) == 1)}."
        )


def _get_used_width(row: Row) -> int:
    """Return the number of fields of `row` up to its last non-empty one."""
    return next((index for index in range(len(row), 0, -1) if row[index - 1]), 0)


def _count_titles(table: Rows) -> int:
    """Count the title rows above the header. A title fills few of the columns of `table`."""
    counts = [len(row) - row.count("") for row in table]
    typical_count = sorted(counts)[len(counts) * 3 // 4]
    width = max(multimode(map(len, table)))
    top_index = next((index for index, row in enumerate(table) if not row[0].startswith("#")), 0)
    body = [row for row in table if row != table[top_index]][top_index:]
    if top_index and _has_only_names(table[top_index], body):  # otherwise `#` starts the header
        return top_index
    for top_index, row in enumerate(table[:-1]):
        only_index_unnamed = len(row) == width and all(row[1:])
        has_few_fields = counts[top_index] < typical_count - 1
        is_sparse = counts[top_index] <= typical_count / 2 or (len(row) < width and has_few_fields)
        if only_index_unnamed or not is_sparse:
            # Rows are skipped only above a header, or above an ambiguous row, which raises an error.
            is_data = not top_index or _is_header(row, table[top_index + 1 :], ()) is False
            return 0 if is_data or has_few_fields else top_index
    return 0


def _has_mostly_values(body: Rows, index: int) -> bool:
    column = [row[index] for row in body[:30] if index < len(row) and row[index] not in _MISSING]
    return sum(map(is_value, column)) > len(column) / 2


def _is_word(field: str) -> bool:
    return field not in _MISSING and not is_value(field)


def _is_recurring(first_row: Row, body: Rows, index: int, *, any_digits: bool = False) -> bool:
    """Return whether `first_row[index]` recurs in `body`.

    With `any_digits`, user7 equals user12.
    """
    field = first_row[index]
    column = [row[index] for row in body if index < len(row)]
    if any_digits and len(parts := _DIGITS.split(field)) > 1:
        return any(_DIGITS.split(other) == parts for other in column)
    return field in column


def _is_name_over_values(first_row: Row, body: Rows, index: int) -> bool:
    is_name = _is_word(first_row[index])
    return is_name and _has_mostly_values(body, index) and not _is_recurring(first_row, body, index)


def _has_only_names(first_row: Row, body: Rows) -> bool:
    """Return whether `first_row` has no value, and a word above a column of values."""
    is_name = (_is_name_over_values(first_row, body, index) for index in range(len(first_row)))
    return not any(map(is_value, first_row)) and any(is_name)


def _is_header(first_row: Row, rows: Rows, expected_names: Collection[str]) -> bool | None:
    """Return whether `first_row` names the columns of `rows`, or None if that is ambiguous."""
    body = [row for row in rows if row != first_row]
    words = [index for index, field in enumerate(first_row) if _is_word(field)]
    expected = set(map(str.casefold, expected_names))
    is_expected = [field.casefold() in expected for field in first_row if field]
    if _has_only_names(first_row, body) or (words and all(is_expected)):
        return True
    if any(map(is_value, first_row)):
        return _is_header_with_values(first_row, body, words)
    if sum(_is_recurring(first_row, body, index) for index in words) > max(len(words) / 2, 1):
        return False
    is_similar = (_is_recurring(first_row, body, index, any_digits=True) for index in words)
    resembles_data = len(body) < len(rows) or any(is_similar)
    is_unexpected = bool(expected) and not any(is_expected)
    return None if resembles_data or is_unexpected or not words else True


def _is_header_with_values(first_row: Row, body: Rows, words: Sequence[int]) -> bool | None:
    """Decide `_is_header` for a row with numbers or dates. `words` are the indices of its text."""
    indices = [index for index, field in enumerate(first_row) if is_value(field)]
    values = [first_row[index] for index in indices]
    if values == list(map(str, range(len(values)))) and (len(values) > 2 or not words):
        # pandas names the columns of an array so, but a short row of integers can look the same.
        below = (row[index] for row in body for index in indices if index < len(row))
        has_integers = any(field.lstrip("-").isdigit() for field in below)
        return True if len(values) > 4 or not has_integers else None
    keys = [[float(digits) for digits in _DIGITS.findall(value)] for value in values[:10]]
    is_series = len(keys) > 2 and all(left < right for left, right in pairwise(keys))
    are_years = all(re.fullmatch(r"(19|20)\d\d([-/]\d\d){0,2}", value) for value in values)
    if name_count := sum(_is_name_over_values(first_row, body, index) for index in words):
        return True if name_count > len(values) or is_series or are_years else None
    if any(_is_recurring(first_row, body, index) for index in words):
        return False
    below = (field for row in body[:1] for field in row if is_value(field))
    if are_years and not all(re.match(r"(19|20)\d\d\b", field) for field in below):
        return True if is_series else None
    is_numbering = len(values) > 2 and values == list(map(str, range(1, len(values) + 1)))
    distinct_counts = (len({tuple(row[index : index + 1]) for row in body}) for index in words)
    has_categories = len(words) > len(values) and min(distinct_counts) < len(body) / 4
    return None if words and (is_numbering or has_categories) else False


def _deduplicate_names(names: list[str]) -> tuple[str, ...]:
    """Replace blank and duplicate `names` as `pandas.read_csv` does."""
    unique_names: dict[str, None] = {}
    duplicate_counts: Counter[str] = Counter()
    for position, original in enumerate(names):
        name = stem = original or f"Unnamed: {position}"
        while name in unique_names:
            duplicate_counts[stem] += 1
            name = f"{stem}.{duplicate_counts[stem]}"
        unique_names[name] = None
    return tuple(unique_names)
