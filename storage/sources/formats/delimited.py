"""Reader for delimited text. Arrow parses each block; an irregular one is normalized first."""

import codecs
import csv
import io
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from foldwise.backends.errors import DataError
from foldwise.storage.sources import limits
from foldwise.storage.sources.formats import csv_header, text
from foldwise.storage.sources.formats import dialect as dialects
from foldwise.storage.sources.formats.csv_header import CsvHeader
from foldwise.storage.sources.formats.listing import File
from foldwise.storage.sources.formats.records import Block, CsvDialect, suggest_escape
from foldwise.storage.sources.formats.text import ParsedBlock, TextLayout, TextReader
from foldwise.storage.sources.inference import converters, numbers
from foldwise.storage.sources.inference.column_spec import Specs
from foldwise.storage.sources.masks import allocate_mask
from foldwise.storage.sources.options import ReadOptions

type _ColumnsAndRowCount = tuple[dict[str, pa.Array], int]
type _Types = Mapping[str, pa.DataType]
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|$)")
_DICTIONARY = pa.dictionary(pa.int32(), pa.string())
# Arrow would compare every negative number with a token that starts with a minus.
_NATIVE_MISSING = tuple(token for token in converters.MISSING_TOKENS if not token.startswith("-"))
_LONG_MARKER_BYTES = 200  # a search for so long a substring skips most of the data
_NORMALIZED_DIALECT = CsvDialect(",", '"')


@dataclass(frozen=True)
class CsvLayout(TextLayout):
    header: CsvHeader
    preamble: bytes
    options: ReadOptions

    @property
    def is_aligned(self) -> bool:
        """Whether consecutive spaces are one delimiter."""
        return self.dialect.delimiter == " " and self.dialect.has_padding

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.header.names)}

    @cached_property
    def irregular_row_filter(self) -> tuple[list[bytes], str]:
        """Substrings and a regular expression that detect blank, title or header rows in a block.

        The substrings are a fast necessary condition for the regular expression.
        """
        delimiter, quote = self.dialect.delimiter, self.dialect.quote
        has_padding = self.dialect.has_padding
        mark, padding = re.escape(delimiter), f"[ {re.escape(quote)}]*"
        title = rf"[^\d\r\n{mark}][^\r\n{mark}]*|" * self.header.starts_with_value
        patterns, markers = [" +"], [" "]
        if self.width > 1:
            patterns = [f"(?:{title}{padding})(?:{mark}{padding})+"]
            fillers = {"", " " * has_padding, quote * 2}
            markers = [(delimiter + filler) * (self.width - 2) + delimiter for filler in fillers]
        if header_fields := self.header.fields:
            names = (padding + mark + padding).join(map(re.escape, header_fields[:20]))
            patterns.append(f"\ufeff?{padding}{names}(?:{padding}{mark}[^\r\n]*|{padding})")
            markers.append(self.preamble.decode(errors="ignore").splitlines()[-1].strip("\ufeff"))
        if has_padding and quote:
            patterns.append(f"[^\r\n]*{mark} +{re.escape(quote)}[^\r\n]*")
            markers.append(f" {quote}")
        for value in self.options.skip_rows_with or ():
            patterns.append(f"[^\r\n]*{re.escape(value)}[^\r\n]*")
            markers.append(value)
        pattern = f"(?:^|[\r\n])(?:{'|'.join(patterns)})(?:[\r\n]|$)"
        return [marker.encode() for marker in markers], pattern


class CsvReader(TextReader[CsvLayout]):
    _first_layout: CsvLayout | None = None

    def detect_layout(self, file: File, prefix: bytes, is_complete: bool) -> CsvLayout | None:
        first_layout, options = self._first_layout, self.config.options
        if first_layout and first_layout.header.fields and prefix.startswith(first_layout.preamble):
            return first_layout
        if first_layout and not first_layout.header.fields:
            options = replace(options, header=options.header or False)
        offset = len(codecs.BOM_UTF8) * prefix.startswith(codecs.BOM_UTF8)
        offset = _skip_lines(prefix, offset, options.skip_lines or 0)
        first_line = next(_LINE.finditer(prefix, offset))[0]
        delimiter_count = max(map(first_line.count, dialects.DELIMITERS.encode()))
        limits.check_columns(delimiter_count + 1, file.label)
        end = len(prefix) if is_complete else max(prefix.rfind(b"\n"), prefix.rfind(b"\r")) + 1
        sample = text.decode(Block(prefix[offset:end], 0, 1), file.label)
        if not sample.strip():
            return None
        dialect = dialects.detect_dialect(sample, file.extension, options, file.label)
        sample = dialects.double_literal_escapes(sample.encode(), dialect).decode()
        trained = self.config.trained_specs
        if not (header := csv_header.detect_header(sample, dialect, options, file.label, trained)):
            return None
        if trained and not (header.fields or options.names) and set(trained) != set(header.names):
            raise DataError(
                f"{file.label} has no header, so its {len(header.names)} columns cannot be matched "
                f"with the {len(trained)} of the training data; pass names=[...]."
            )
        header = replace(header, names=self.config.match_names(header.names))
        offset = _skip_lines(prefix, offset, header.line_count)
        line = 1 + (options.skip_lines or 0) + header.line_count
        # Without a line end, the header could be a prefix of another file's header.
        preamble = prefix[:offset] + b"\n" * (not prefix[:offset].endswith((b"\n", b"\r")))
        title_count = (options.skip_lines or 0) + header.title_count
        start = Block(b"", offset, line)
        layout = CsvLayout(start, dialect, header.width, title_count, header, preamble, options)
        if not first_layout:
            self._first_layout, self.delimiter = layout, dialect.delimiter
        return layout

    def parse(
        self, file: File, layout: CsvLayout, block: Block, specs: Specs | None
    ) -> ParsedBlock:
        self.check_names(file, layout.positions, specs or ())
        dialects.check_block(block, layout.dialect, layout.options, file.label)
        data = dialects.double_literal_escapes(block.text, layout.dialect)
        if not layout.is_aligned and not _has_irregular_rows(data, layout):
            with suppress(pa.ArrowInvalid):  # normalization fixes the block or reports the line
                columns, row_count = self._parse(data, layout, specs)
                if layout.width > 1 or row_count == block.row_count:  # Arrow drops blank lines
                    get_line_numbers = text.make_line_number_getter(block, layout)
                    return ParsedBlock(columns, row_count, get_line_numbers)
        normalized, lines = _normalize_rows(file, layout, replace(block, text=data))
        normalized_layout = replace(layout, dialect=_NORMALIZED_DIALECT)
        return ParsedBlock(*self._parse(normalized, normalized_layout, specs), lambda: lines)

    def _parse(self, data: bytes, layout: CsvLayout, specs: Specs | None) -> _ColumnsAndRowCount:
        if specs is None:
            return _read_csv(data, layout, dict.fromkeys(layout.positions, pa.string()))
        text_types = {n: _DICTIONARY if specs[n].kind == "text" else pa.string() for n in specs}
        mark = "," if any(spec.format == numbers.COMMA for spec in specs.values()) else "."
        native = {name for name in specs if converters.is_natively_parsable(specs[name], mark)}
        # Arrow would silently parse codes such as 02116 and 0x1F as integers.
        integers = {name for name in native if specs[name].dtype == "int64"}
        floats = {name for name in native - integers if specs[name].may_be_code}
        has_zeros = (integers or floats) and _has_leading_zero(data, layout.dialect.delimiter)
        if has_zeros or (floats and numbers.has_bare_exponent(data)):
            native, floats = native - integers - floats, set()
        if native and not any(map(csv_header.is_value, self.config.missing)):
            types = text_types | {name: converters.get_number_type(specs[name]) for name in native}
            tokens = (*_NATIVE_MISSING, *self.config.missing)
            with suppress(pa.ArrowInvalid):  # a number has a format that Arrow does not support
                columns, row_count = _read_csv(data, layout, types, tokens, mark)
                arrays = [columns[name] for name in floats]
                if not arrays or converters.is_exact(pa.concat_arrays(arrays)):
                    return columns, row_count
        return _read_csv(data, layout, text_types)


def _normalize_rows(file: File, layout: CsvLayout, block: Block) -> tuple[bytes, list[int]]:
    """Return the data rows of `block` as standard CSV of one width, and their line numbers."""
    column_count, ragged = len(layout.header.names), layout.options.ragged
    output, lines, after_blank = io.StringIO(), [], False
    writer = csv.writer(output)
    for line_offset, row in dialects.iter_rows(text.decode(block, file.label), layout.dialect):
        is_note, after_blank = after_blank and len(row) == 1 < layout.width, not row
        if is_note or not _is_data(row, layout):
            continue
        if _is_ragged(row, layout) and not (ragged == "pad" and len(row) < column_count):
            if ragged == "skip":
                continue
            problem = _describe_ragged_row(row, layout, block)
            raise DataError(f"{file.label}, line {block.line + line_offset}: {problem}")
        row = row[:column_count]
        writer.writerow(row + [""] * (layout.width - len(row)))
        lines.append(block.line + line_offset)
    return output.getvalue().encode(), lines


def _is_data(row: Sequence[str], layout: CsvLayout) -> bool:
    header, first_field = layout.header, row[0].strip(" \ufeff") if row else ""
    if (values := layout.options.skip_rows_with) and any(field.strip() in values for field in row):
        return False
    # One field that equals its column name is not enough to identify a repeated header.
    if header.fields and layout.width > 1 and first_field == header.fields[0]:
        names = (first_field, *(field.strip() for field in row[1 : len(header.fields)]))
        if names == header.fields:
            return False
    if any(map(str.strip, islice(row, 1, None))):
        return True
    if not first_field:
        if layout.width == 1:  # an empty row is how a missing value is written
            return layout.options.empty_rows != "skip"
        return layout.options.empty_rows == "keep" and len(row) > 1 and not layout.is_aligned
    missing = layout.options.missing or ()
    is_missing = first_field in converters.MISSING_TOKENS or first_field in missing
    is_title = header.starts_with_value and len(row) > 2 and csv_header.is_title(first_field)
    return is_missing or not is_title


def _is_ragged(row: Sequence[str], layout: CsvLayout) -> bool:
    """Return whether `row` has a value beyond the last column, or an unexpected number of fields."""
    column_count = len(layout.header.names)
    if any(map(str.strip, row[column_count:])):
        return True
    has_trailing_spaces = layout.is_aligned and len(row) > column_count
    is_valid_width = len(row) in layout.header.widths or has_trailing_spaces
    return not is_valid_width and any(map(str.strip, row))


def _describe_ragged_row(row: Sequence[str], layout: CsvLayout, block: Block) -> str:
    column_count = len(layout.header.names)
    remedies = "ragged='skip'" + " or ragged='pad'" * (len(row) < column_count)
    if column_count < len(row) == layout.width:
        remedies += f", or names= with {len(row)} names"
    return (
        f"the row has {len(row)} fields, not {column_count}; correct it, or pass {remedies}"
        f"{suggest_escape(block.text, layout.dialect)}."
    )


def _has_irregular_rows(data: bytes, layout: CsvLayout) -> bool:
    markers, pattern = layout.irregular_row_filter
    if not any(_contains_marker(data, marker) for marker in markers):
        return False
    block_text = pa.array([data], pa.binary()).view(pa.string())
    return bool(pc.match_substring_regex(block_text, pattern)[0].as_py())


def _contains_marker(data: bytes, marker: bytes) -> bool:
    """Return `marker in data`. That is slow and holds the GIL, so faster filters run first."""
    if marker[1:2] not in data:
        return False
    size = next((size for size in (8, 4, 2) if 2 * size - 1 <= len(marker)), 0)
    if not size or len(marker) >= _LONG_MARKER_BYTES:
        return marker in data
    # At any offset of `marker`, one of its first `size` substrings is an aligned word.
    words = np.frombuffer(data, f"<u{size}", len(data) // size)
    marker_words = {int.from_bytes(marker[start : start + size], "little") for start in range(size)}
    return any((words == word).any() for word in marker_words) and marker in data


def _has_leading_zero(data: bytes, delimiter: str) -> bool:
    """Return whether a field of `data` may start with a zero and then a digit or a letter."""
    codes, zero, mark = np.frombuffer(data, np.uint8), ord("0"), ord(delimiter)
    before, after = codes[:-2], codes[2:]
    matches, mask = allocate_mask(len(before)), allocate_mask(len(before))
    np.equal(codes[1:-1], zero, out=matches)
    matches &= np.greater_equal(after, zero, out=mask)
    np.less_equal(before, ord(","), out=mask)  # line ends, tabs, spaces and quotes too
    if mark > ord(","):
        mask |= before == mark
        matches &= after != mark
    matches &= mask
    return bool(matches.any()) or (data[:1] == b"0" and data[1:2].isalnum())


def _read_csv(
    data: bytes, layout: CsvLayout, types: _Types, missing: Sequence[str] = ("",), mark: str = "."
) -> _ColumnsAndRowCount:
    if not data:
        return {name: pa.array([], arrow_type) for name, arrow_type in types.items()}, 0
    labels = {str(layout.positions[name]): types[name] for name in types} or {"0": _DICTIONARY}
    # The fields after a trailing delimiter were empty in the sample; the null type rejects any value.
    labels |= {str(index): pa.null() for index in range(len(layout.positions), layout.width)}
    dialect, names = layout.dialect, list(map(str, range(layout.width)))
    table = arrow_csv.read_csv(
        pa.BufferReader(data),
        arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=dialect.delimiter,
            quote_char=dialect.quote.encode() in data and (dialect.quote or False),
            escape_char=dialect.escape or False,
            newlines_in_values=not data.endswith(b"\n"),
        ),
        arrow_csv.ConvertOptions(
            column_types=labels, include_columns=[*labels], null_values=missing, decimal_point=mark
        ),
    )
    parts = (c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns)
    return dict(zip(types, parts, strict=False)), len(table)


def _skip_lines(data: bytes, offset: int, line_count: int) -> int:
    for line in islice(_LINE.finditer(data, offset), line_count):
        offset = line.end()
    return offset
