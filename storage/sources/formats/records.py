"""Detection of row boundaries in a text stream, without parsing the fields."""

import re
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import IO

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import DataError
from foldwise.storage.sources import limits
from foldwise.storage.sources.masks import allocate_mask

_LINE_FEED, _RETURN = b"\n\r"


@dataclass(frozen=True)
class CsvDialect:
    """The characters that determine where a row ends.

    A quote opens only at the start of a field.
    """

    delimiter: str = ","
    quote: str = ""
    escape: str = ""
    has_padding: bool = False  # whether spaces may separate a delimiter from a quote


@dataclass(frozen=True)
class Block:
    """Complete rows, which start at byte `offset` and on line `line` of their stream.

    `row_count` includes blank lines, also those that are omitted from `text`.
    """

    text: bytes
    offset: int
    line: int
    row_count: int = 0


EMPTY_BLOCK = Block(b"", 0, 1)


@dataclass(frozen=True)
class RowBoundaries:
    """For each non-blank row: its end offset, its first line number, and the next line number.

    `row_counts` is the cumulative number of rows, including blank ones.
    """

    ends: Array
    first_lines: Array
    next_lines: Array
    row_counts: Array


type ScannedBlocks = Iterator[tuple[Block, RowBoundaries]]


def find_records(
    block: Block, dialect: CsvDialect, label: str, *, is_last: bool = True
) -> RowBoundaries:
    """Return the row boundaries of `block`. Unless `is_last`, omit an incomplete final row."""
    text = block.text
    data = np.frombuffer(text, np.uint8)
    breaks = np.flatnonzero(np.equal(data, _LINE_FEED, out=allocate_mask(len(data))))
    if _RETURN in text:
        returns = np.flatnonzero(data[:-1] == _RETURN)
        if (lone_returns := returns[data[returns + 1] != _LINE_FEED]).size:
            breaks = np.sort(np.concatenate([breaks, lone_returns]), kind="stable")
    if is_last and text and text[-1] != _LINE_FEED:
        breaks = np.append(breaks, len(text) - 1)
    if any(char and char.encode() in text for char in (dialect.quote, dialect.escape)):
        bounds, unclosed = _find_quoted_ranges(text, data, dialect)
        if unclosed is None and is_last and len(bounds) % 2:
            unclosed = bounds[-1]
        if unclosed is not None:
            raise DataError(
                f"{label}, line {block.line + np.searchsorted(breaks, unclosed)}: "
                "a quote is opened and not closed; correct the line, or pass quote=''"
                f"{suggest_escape(text, dialect)}."
            )
        breaks = breaks[: np.searchsorted(breaks, bounds[-1])] if len(bounds) % 2 else breaks
        is_row_end = np.searchsorted(bounds, breaks, "right") % 2 == 0
        is_row_end[-1:] |= is_last  # the last row ends even if its line end is escaped
        line_indices = np.flatnonzero(is_row_end)
    else:
        line_indices = np.arange(len(breaks))
    ends = breaks[line_indices] + 1
    starts = np.append(0, ends)[:-1]
    has_data = (data[starts] != _LINE_FEED) & (data[starts] != _RETURN)
    lines = np.append(0, line_indices + 1) + block.line
    row_counts = np.flatnonzero(has_data) + 1
    return RowBoundaries(ends[has_data], lines[:-1][has_data], lines[1:][has_data], row_counts)


def suggest_escape(text: bytes, dialect: CsvDialect) -> str:
    """Return the end of an error message about `text`, if an escape character would explain it."""
    sequences = (f"\\{char}".encode() for char in (*dialect.delimiter, *dialect.quote, "\n", "\r"))
    is_plausible = not dialect.escape and any(sequence in text for sequence in sequences)
    return r", or escape='\\' if backslashes escape" * is_plausible


def _find_quoted_ranges(text: bytes, data: Array, dialect: CsvDialect) -> tuple[Array, int | None]:
    """Return the alternating start and end offsets of the quoted ranges of `text`.

    The second result is the offset of an unclosed quote that spans rows, or None.
    """
    separators = (dialect.delimiter + "\r\n").encode()
    if dialect.quote and not dialect.escape:
        quotes = np.flatnonzero(data == ord(dialect.quote))
        allowed = np.zeros(256, bool)
        allowed[list(separators + dialect.quote.encode())] = True
        opening = quotes[::2]
        if allowed[data[opening[opening > 0] - 1]].all():
            return quotes, None
    # A quote is inside a field, as in 5" disk, so the parity of the quotes is not reliable.
    quote, escape = (re.escape(char.encode()) for char in (dialect.quote, dialect.escape))
    start = b"(?<![^%s])%s" % (re.escape(separators), b" *" * dialect.has_padding)
    escaped = [escape + b"(.?)"] * bool(escape)
    inside = b"[^%s%s]++|%s" % (quote, escape, quote * 2) + b"|%s.?" % escape * bool(escape)
    quoted = [b"%s%s(?:%s)*+(%s?)" % (start, quote, inside, quote)] * bool(quote)
    bounds: list[int] = []
    for match in re.finditer(b"|".join(quoted + escaped), text, re.DOTALL):
        if not match[match.lastindex or 0]:
            return np.array([*bounds, match.start()]), None
        if _LINE_FEED in match[0] or _RETURN in match[0]:
            is_quoted = bool(quote) and match.lastindex == 1
            if is_quoted and text[match.end() : match.end() + 1] not in separators + b" ":
                return np.array(bounds), match.start()
            bounds += match.start(), match.end() - is_quoted
    return np.array(bounds), None


def iter_blocks(
    stream: IO[bytes], start: Block, dialect: CsvDialect, label: str, size: int
) -> ScannedBlocks:
    """Yield `stream`, positioned at `start`, in blocks of complete rows and about `size` bytes.

    Blank lines belong to the following row. At the end of the stream, or if they fill a block, they
    are counted in a block without text.
    """
    remainder, is_last = start, False
    while not is_last:
        data = stream.read(max(size, min(len(remainder.text), limits.MAX_LINE_BYTES // 4)))
        # An incomplete last line stays out of the block, which then needs no second copy.
        split = data.rfind(b"\n") + 1 or len(data)
        text = remainder.text + memoryview(data)[:split]
        block, is_last = Block(text, remainder.offset, remainder.line), not data
        # `find_records` allocates several integers per line, which blank lines do not need.
        is_blank = _is_blank(block.text)
        records = find_records(EMPTY_BLOCK if is_blank else block, dialect, label, is_last=is_last)
        has_rows = len(records.ends) > 0
        row_size = records.ends[0] if has_rows else len(block.text)
        limits.check_line(row_size, label, block.line, has_quotes=bool(dialect.quote))
        end, line = 0, block.line
        if has_rows:
            end, line = int(records.ends[-1]), int(records.next_lines[-1])
            row_count = int(records.row_counts[-1])
            yield replace(block, text=block.text[:end], row_count=row_count), records
        elif is_blank:  # drop all but the last line ends, so that the buffer stays small
            end = max(block.text.rfind(b"\n", -5, -2), block.text.rfind(b"\r\r", -5, -2)) + 1
            if blank_count := count_lines(block.text if is_last else block.text[:end]):
                yield replace(block, text=b"", row_count=blank_count), records
            line += blank_count
        remainder = Block(block.text[end:] + data[split:], block.offset + end, line)


def merge_blocks(blocks: Iterable[Block], size: int) -> Iterator[Block]:
    """Merge adjacent `blocks` until each has at least `size` bytes."""
    block = None
    for next_block in blocks:
        if block and len(block.text) < size and next_block.offset == block.offset + len(block.text):
            row_count = block.row_count + next_block.row_count
            block = replace(block, text=block.text + next_block.text, row_count=row_count)
            continue
        if block:
            yield block
        block = next_block
    if block:
        yield block


def count_lines(text: bytes) -> int:
    """Count the line ends: LF, CR and CRLF. `bytes.count` takes ten times as long."""
    data = np.frombuffer(text, np.uint8)
    is_line_feed, is_return = data == _LINE_FEED, data == _RETURN
    is_return[:-1] &= ~is_line_feed[1:]
    return int(np.count_nonzero(is_line_feed | is_return))


def _is_blank(text: bytes) -> bool:
    data = np.frombuffer(text, np.uint8)
    return text[:1] in b"\r\n" and bool(((data == _LINE_FEED) | (data == _RETURN)).all())


@dataclass
class RowGroup:
    """The rows of a partition: each block's `(offset, length, line, row_count)`, and optional text."""

    spans: list[tuple[int, int, int, int]] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    row_count: int = 0
    size: int = 0


def iter_row_groups(
    blocks: ScannedBlocks, max_rows: int, max_bytes: float, keep_text: bool
) -> Generator[RowGroup]:
    """Regroup `blocks` into groups that end at `max_rows` rows or `max_bytes` bytes."""
    group = RowGroup()
    for block, records in blocks:
        if not block.text:
            group.spans.append((block.offset, 0, block.line, block.row_count))
            group.blocks += [block] * keep_text
        row_index, start, line, rows_before = 0, 0, block.line, 0
        while row_index < len(records.ends):
            size_stop = int(np.searchsorted(records.ends, start + max_bytes - group.size)) + 1
            group_stop = min(row_index + max_rows - group.row_count, size_stop)
            stop = min(group_stop, len(records.ends))
            end = int(records.ends[stop - 1])
            row_count = int(records.row_counts[stop - 1]) - rows_before
            rows_before += row_count
            offset = block.offset + start
            group.spans.append((offset, end - start, line, row_count))
            if keep_text:
                group.blocks.append(Block(block.text[start:end], offset, line, row_count))
            group.row_count += stop - row_index
            group.size += end - start
            row_index, start, line = stop, end, int(records.next_lines[stop - 1])
            if stop == group_stop:
                yield group
                group = RowGroup()
    if group.spans:
        yield group
