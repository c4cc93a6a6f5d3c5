"""The delimiter, quote and escape characters of a delimited file."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile, islice

from foldwise.backends.errors import DataError
from foldwise.storage.sources import limits
from foldwise.storage.sources.formats.records import Block, CsvDialect, count_lines
from foldwise.storage.sources.options import ReadOptions

DELIMITERS = "\t;|,"
SAMPLE_ROWS = 200

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_BYTES))


def iter_rows(text: str, dialect: CsvDialect) -> Iterator[tuple[int, list[str]]]:
    """Yield each row of `text`, including blank ones, with the number of lines before it."""
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=dialect.delimiter,
        quotechar=dialect.quote or None,  # None implies QUOTE_NONE
        escapechar=dialect.escape or None,
        skipinitialspace=dialect.has_padding,
    )
    line_offset = 0
    for row in reader:
        yield line_offset, row
        line_offset = reader.line_num


def double_literal_escapes(data: bytes, dialect: CsvDialect) -> bytes:
    r"""Double each escape character that precedes an ordinary one, so that parsers keep `C:\temp`."""
    if not dialect.escape or dialect.escape.encode() not in data:
        return data
    pattern = f"({_build_escape_pattern(dialect)})|({re.escape(dialect.escape)})"
    return re.sub(pattern.encode(), rb"\1\2\2", data)


def detect_dialect(text: str, extension: str, options: ReadOptions, label: str) -> CsvDialect:
    """Infer the characters that `options` does not set from `text`, the start of a file."""
    declaration = re.match(r"sep=([\t -~])[\r\n]", text)  # Excel's way to name the delimiter
    delimiter = options.delimiter or (declaration[1] if declaration else "")
    delimiters = delimiter or DELIMITERS
    quote = _infer_quote(text, delimiters) if options.quote is None else options.quote
    lines = _sample_lines(text, quote, delimiters)
    delimiter = delimiter or _infer_delimiter(lines, extension, label)
    dialect = CsvDialect(delimiter, quote, options.escape or "", _has_padding(lines, delimiter))
    if options.escape is None and _has_escaped_field(text.encode(), dialect):
        return replace(dialect, escape="\\")
    return dialect


def check_block(block: Block, dialect: CsvDialect, options: ReadOptions, label: str) -> None:
    """Raise DataError if `block` contradicts a quote or escape character that was inferred."""

    def reject_unquoted(pattern: str, message: str) -> None:
        if (offset := _find_unquoted(block.text, dialect, pattern)) is not None:
            line = block.line + count_lines(block.text[:offset])
            raise DataError(f"{label}, line {line}: {message}")

    if options.quote is None and dialect.quote == "'" and b'"' in block.text:
        reject_unquoted(
            _build_start_pattern(dialect) + '"',
            "a field starts with \", but the first rows quote with '; pass quote='\"' or quote=\"'\".",
        )
    if options.escape is not None or b"\\" not in block.text:
        return
    if dialect.escape:
        reject_unquoted(
            _build_escape_pattern(dialect),
            "a backslash outside quotes can be text or an escape character; "
            r"pass escape='\\' if it escapes, or else write the file with doubled quotes.",
        )
    elif dialect.quote and (sequence := f"\\{dialect.quote}").encode() in block.text:
        reject_unquoted(
            re.escape(sequence),
            r"a backslash precedes a quote; pass escape='\\' if it escapes it, or escape='' if it is text.",
        )


def _build_start_pattern(dialect: CsvDialect) -> str:
    return rf"(?<![^{re.escape(dialect.delimiter)}\r\n{' ' * dialect.has_padding}])"


def _build_escape_pattern(dialect: CsvDialect) -> str:
    special = re.escape(dialect.delimiter + dialect.quote + dialect.escape)
    return rf"{re.escape(dialect.escape)}[{special}\r\n]"


def _build_field_pattern(dialect: CsvDialect) -> str:
    """Return a regular expression for a quoted field. `dialect.delimiter` may list several."""
    if not dialect.quote:
        return "(?!)"
    delimiter, quote, escape = map(re.escape, (dialect.delimiter, dialect.quote, dialect.escape))
    content = f"[^{quote}{escape}]++|{quote}{quote}" + f"|{escape}(?s:.)" * bool(escape)
    start, end = _build_start_pattern(dialect), rf"(?= *(?![^{delimiter}\r\n]))"
    return f"{start}{quote}(?:{content})*+{quote}{end}"


def _find_unquoted(data: bytes, dialect: CsvDialect, pattern: str) -> int | None:
    """Return the offset of `pattern`, which starts with a quote or backslash, outside quoted fields."""
    quoted_field = _build_field_pattern(dialect)
    prefix = re.match(rf"""(?s:[^"'\\]++|{quoted_field}|(?!{pattern}).)*+""".encode(), data)
    return prefix.end() if prefix and prefix.end() < len(data) else None


def _has_escaped_field(data: bytes, dialect: CsvDialect) -> bool:
    """Return whether a quoted field is well-formed only if backslashes escape."""
    if f"\\{dialect.quote}".encode() not in data:
        return False
    escaped_field = _build_field_pattern(replace(dialect, escape="\\"))
    return _find_unquoted(data, dialect, escaped_field) is not None


def _infer_quote(text: str, delimiters: str) -> str:
    """Return the apostrophe if it encloses many fields, and no other field starts with a quote."""
    if "'" not in text:
        return '"'
    dialect = CsvDialect(delimiters, "'", "\\", has_padding=True)
    unquoted_text, field_count = re.subn(_build_field_pattern(dialect), "_", text)
    has_other_quotes = re.search(rf"(?<![^{re.escape(delimiters)}\r\n]) *['\"]", unquoted_text)
    is_frequent = field_count > max(count_lines(text.encode()) / 4, 2)
    return "'" if is_frequent and not has_other_quotes else '"'


def _sample_lines(text: str, quote: str, delimiters: str) -> list[str]:
    """Return the first rows that are not blank or comments, with `_` for each quoted field."""
    dialect = CsvDialect(delimiters, quote, "\\", has_padding=True)
    text = re.sub(_build_field_pattern(dialect), "_", text)
    lines = (line.rstrip("\r\n") for line in io.StringIO(text, newline=""))
    sample = list(islice(filter(str.strip, lines), SAMPLE_ROWS))
    return [line for line in sample if not line.startswith("# ")] or sample


def _infer_delimiter(lines: Sequence[str], extension: str, label: str) -> str:
    """Return the delimiter that splits the most `lines` into the same number of fields."""
    scores = {char: score for char in DELIMITERS if (score := _score_delimiter(lines, char))}
    default = "\t" if extension in (".tsv", ".tab") else ","
    if default == "\t" and "\t" in scores:
        scores = {"\t": scores["\t"]}
    elif default == "\t":  # another delimiter must fit every line to overrule the extension
        scores = {candidate: score for candidate, score in scores.items() if score == len(lines)}
    best_delimiters = [char for char, score in scores.items() if score == max(scores.values())]
    if best_delimiters[1:] == [","] and _has_only_decimal_commas(lines, best_delimiters[0]):
        best_delimiters.pop()
    if len(best_delimiters) > 1:
        choices = " or ".join(f"delimiter={candidate!r}" for candidate in best_delimiters)
        raise DataError(f"{label}: several delimiters fit the first rows equally; pass {choices}.")
    delimiter = best_delimiters[0] if best_delimiters else default
    if _is_space_delimited([line.partition(delimiter)[0] for line in lines], bool(best_delimiters)):
        raise DataError(
            f"{label}: the columns seem to be separated by spaces; pass delimiter=' ', "
            f"or delimiter={delimiter!r} if the spaces are part of the values."
        )
    return delimiter


def _score_delimiter(lines: Sequence[str], delimiter: str) -> int:
    """Count the lines of the commonest width; 0 unless `delimiter` splits most lines below titles."""
    counts = list(dropwhile(lambda count: not count, (line.count(delimiter) for line in lines)))
    frequencies = Counter(filter(None, counts))
    is_table = frequencies.total() > len(counts) / 2 and len(counts) >= min(len(lines), 2)
    return max(frequencies.values()) if is_table else 0


def _has_only_decimal_commas(lines: Sequence[str], delimiter: str) -> bool:
    fields = (field for line in lines if delimiter in line for field in line.split(delimiter))
    return all(re.fullmatch(r"[^,]*(\d,\d[^,]*)?", field) for field in fields)


def _is_space_delimited(first_fields: Sequence[str], has_more_fields: bool) -> bool:
    """Return whether most of `first_fields` look like several columns with spaces between them."""
    majority = len(first_fields) / 2
    padding = r"[\d.] {2,}[-.]?\d" if has_more_fields else r"\S {2,}\S"
    if sum(bool(re.search(padding, field)) for field in first_fields) > majority:
        return True
    widths = [len(field.split()) for field in first_fields]
    [(width, line_count)] = Counter(widths).most_common(1)
    return not has_more_fields and widths[0] > 1 and width > 1 and line_count > majority


def _has_padding(lines: Sequence[str], delimiter: str) -> bool:
    """Return whether spaces after `delimiter` are padding, and not text or further delimiters."""
    if delimiter == " ":
        is_ragged = len({line.count(" ") for line in lines}) > 1
        return is_ragged or all(line.startswith(" ") or "  " in line for line in lines)
    fields = next((line.split(delimiter) for line in lines if delimiter in line), [])
    return bool(fields) and all(field.startswith(" ") for field in fields[1:])
