"""Base reader for CSV and JSON Lines: splits at row boundaries and infers types from text."""

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, groupby, islice

import pyarrow as pa

from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.backends.runtime import allocator
from foldwise.storage.sources import limits
from foldwise.storage.sources.formats import records
from foldwise.storage.sources.formats.cursor import CursorCache
from foldwise.storage.sources.formats.encoding import detect_encoding, open_as_utf8
from foldwise.storage.sources.formats.format import SAMPLE_INDEX, Chunks, FileSplit, FormatReader
from foldwise.storage.sources.formats.listing import File
from foldwise.storage.sources.formats.records import Block, CsvDialect, RowGroup, count_lines
from foldwise.storage.sources.inference import column_statistics, converters, type_resolution
from foldwise.storage.sources.inference.column_spec import ReadConfig, Specs
from foldwise.storage.sources.inference.column_statistics import TextStats, collect_stats

_LAYOUT_LINES = 20
_MIN_BLOCK_BYTES_PER_COLUMN = 4096
#: The key in `ColumnTypeStats.occurrences` of a column that is among the `string_columns`.
TYPED_STRING = "typed string"
_FILE_OVERHEAD_BYTES = 16 * 1024  # opening a file costs as much as parsing this many bytes


@dataclass(frozen=True)
class TextLayout:
    """The `start` of a file's rows in UTF-8, their `dialect`, and their approximate field count.

    `title_count` is the number of rows above the table.
    """

    start: Block
    dialect: CsvDialect
    width: int
    title_count: int


@dataclass(frozen=True)
class ParsedBlock:
    """The columns of a block, as text or as the requested numeric types.

    `string_columns` have values that the format itself marks as text.
    """

    columns: dict[str, pa.Array]
    row_count: int
    get_line_numbers: Callable[[], Array | Sequence[int]]
    string_columns: Collection[str] = ()
    skipped_rows: int = 0


class TextReader[L: TextLayout](FormatReader[TextStats]):
    """A split's `span` has each block's `(offset, length, line, row_count)`.

    It is empty for a small file.
    """

    _cursors: CursorCache[RowGroup]

    def __init__(self, config: ReadConfig) -> None:
        super().__init__(config)
        self._layouts: dict[str, tuple[str, L | None]] = {}
        self._buffered: dict[tuple[str, int], list[Block]] = {}
        self.delimiter = ""

    @abstractmethod
    def detect_layout(self, file: File, prefix: bytes, is_complete: bool) -> L | None:
        """Return the layout of a file that starts with `prefix`, or None if the file is empty."""

    @abstractmethod
    def parse(self, file: File, layout: L, block: Block, specs: Specs | None) -> ParsedBlock:
        """Parse the columns of `specs`, or all columns as text if `specs` is None."""

    def sample_file(self, file: File) -> tuple[FileSplit, float] | None:
        if not (layout := self._get_layout(file)):
            return None
        blocks = list(self._scan_sample(file, layout, 3))
        row_counts = [len(boundaries.ends) for _, boundaries in blocks]
        if len(blocks) < 3:  # the second block is the rest of a file that ends without a line end
            return FileSplit(SAMPLE_INDEX, sum(row_counts), 0, 0, (2,)), sum(row_counts)
        compression_ratio = 5 if file.is_compressed and not file.member else 1
        block_count = file.size * compression_ratio / len(blocks[0][0].text)
        total_rows = max(block_count * row_counts[0], sum(row_counts))
        return FileSplit(SAMPLE_INDEX, row_counts[0], 0, 0, (1,)), total_rows

    def split_file(self, file: File) -> Iterator[FileSplit]:
        batch_rows = self.config.options.batch_rows
        if 0 < file.size <= limits.MEGABYTE and not file.is_compressed and not batch_rows:
            # The file is not opened, so assume the worst case: a 2-byte field decodes to 8 bytes.
            size = max(file.size * 2, _FILE_OVERHEAD_BYTES)
            yield FileSplit(0, 0, file.size * 3, size / limits.PARTITION_TEXT_BYTES)
        elif layout := self._get_layout(file):
            max_rows = limits.get_partition_rows(8 * layout.width, batch_rows)
            is_expensive = not file.is_local or not self._is_seekable(file)
            groups = self._iter_row_groups(file, layout, keep_text=is_expensive)
            for index, group in enumerate(groups):
                if is_expensive:
                    self._buffer_blocks(file, index, group.blocks)
                text_ratio = max(group.size, _FILE_OVERHEAD_BYTES) / limits.PARTITION_TEXT_BYTES
                fill_ratio = max(group.row_count / max_rows, text_ratio)
                size = max(group.size, 8 * layout.width * group.row_count)
                yield FileSplit(index, group.row_count, size, fill_ratio, tuple(group.spans))

    def use_single_reader(self) -> AbstractContextManager[None]:
        self._buffered.clear()  # their reads were canceled
        allocator.release_free_memory()
        return super().use_single_reader()

    def get_buffered_bytes(self, file: File, split: FileSplit) -> int:
        return sum(len(block.text) for block in self._buffered.get((file.key, split.index), ()))

    def collect_stats(self, chunks: Chunks, excluded: Collection[str]) -> TextStats:
        parts = [(chunk[0], part) for chunk in chunks for part in self._parse_chunk(*chunk, None)]
        starts = [0, *accumulate(part.row_count for _, part in parts)]
        lines = [cache(part.get_line_numbers) for _, part in parts]

        def get_location(row: int) -> str:
            index = bisect_right(starts, row) - 1
            return f"{parts[index][0].label}, line {lines[index]()[row - starts[index]]}"

        stats = {}
        for name in dict.fromkeys(name for _, part in parts for name in part.columns):
            if name not in excluded:
                column = pa.concat_arrays([_get_column(part, name) for _, part in parts])
                requested = self.config.get_requested_spec(name)
                stats[name] = collect_stats(column, get_location, self.config.options, requested)
                if any(name in part.string_columns for _, part in parts):
                    stats[name].occurrences[TYPED_STRING] = ("", "a string")
        return stats

    def merge_stats(self, first: TextStats, later: TextStats) -> TextStats:
        if not first or not later:
            return first or later
        occurrences = {column_statistics.MISSING: ("", "a record without the key")}
        absent = column_statistics.ColumnTypeStats(occurrences=occurrences)
        names = {**first, **later}
        return {name: first.get(name, absent) + later.get(name, absent) for name in names}

    def resolve_specs(self, stats: TextStats) -> Specs:
        return type_resolution.resolve_specs(stats, self.config, self.delimiter)

    def get_final_columns(self, specs: Specs) -> list[str]:
        text_names = (name for name, spec in specs.items() if spec.kind == "text")
        return [name for name in text_names if specs[name].dtype != "category"]

    def read(self, chunks: Chunks, specs: Specs, stats: TextStats) -> tuple[Table, list[int]]:
        pending: dict[str, list[pa.Array]] = {name: [] for name in specs}
        row_counts, skipped_rows = [0] * len(chunks), 0
        for index, chunk in enumerate(chunks):
            for part in self._parse_chunk(*chunk, specs):
                row_counts[index] += part.row_count
                skipped_rows += part.skipped_rows
                for name, arrays in pending.items():
                    arrays.append(_get_column(part, name))
        columns, missing = [], self.config.missing
        for name, spec in specs.items():
            # Column by column, so that the rows are never in memory twice.
            runs = groupby(pending.pop(name) or [pa.array([], pa.string())], lambda a: a.type)
            merged = (_concatenate(list(arrays)) for _, arrays in runs)
            typed = [
                converters.parse_values(part, spec, missing) if part.type == pa.string() else part
                for part in merged
            ]
            columns.append(converters.to_column(_concatenate(typed), spec, missing))
        table = Table(tuple(columns), tuple(specs), sum(row_counts), skipped_rows=skipped_rows)
        return table, row_counts

    def _parse_chunk(
        self, file: File, split: FileSplit, specs: Specs | None
    ) -> Iterator[ParsedBlock]:
        if layout := self._get_layout(file):
            # Each parse has a per-column overhead, which a wide table must amortize over many rows.
            min_bytes = _MIN_BLOCK_BYTES_PER_COLUMN * layout.width
            blocks = records.merge_blocks(self._read_blocks(file, layout, split), min_bytes)
            title_count = layout.title_count if split.index == 0 else 0
            # A header alone still names the columns.
            block: Block | None = next(blocks, records.EMPTY_BLOCK)
            while block:
                parsed = self.parse(file, layout, block, specs)
                skipped_rows = max(block.row_count - parsed.row_count, 0) + title_count
                yield replace(parsed, skipped_rows=skipped_rows)
                block, title_count = next(blocks, None), 0

    def _read_blocks(self, file: File, layout: L, split: FileSplit) -> Iterator[Block]:
        if split.index == SAMPLE_INDEX:
            yield from (block for block, _ in self._scan_sample(file, layout, *split.span))
        elif not split.span:
            yield from (block for block, _ in self._scan(file, layout))
        elif buffered := self._buffered.pop((file.key, split.index), None):
            yield from buffered
        elif self._is_seekable(file):
            with file.open() as stream:
                for offset, length, line, row_count in split.span:
                    stream.seek(offset)
                    yield Block(stream.read(length), offset, line, row_count)
        else:
            generate = partial(self._iter_row_groups, file, layout, keep_text=True)
            yield from self._cursors.get(file.key, generate, split.index).blocks

    def _buffer_blocks(self, file: File, index: int, blocks: list[Block]) -> None:
        """Buffer `blocks`, which are expensive to read again, until their first read or eviction."""
        self._buffered[file.key, index] = blocks
        for key in list(self._buffered)[: -self._cursors.window_size]:
            self._buffered.pop(key, None)

    def _iter_row_groups(self, file: File, layout: L, *, keep_text: bool) -> Generator[RowGroup]:
        batch_rows = self.config.options.batch_rows
        max_rows = limits.get_partition_rows(8 * layout.width, batch_rows)
        max_bytes = math.inf if batch_rows else limits.PARTITION_TEXT_BYTES
        return records.iter_row_groups(self._scan(file, layout), max_rows, max_bytes, keep_text)

    def _scan(self, file: File, layout: L) -> records.ScannedBlocks:
        # Blocks fit in the CPU cache, unless a wide table needs larger ones to have enough rows.
        size = min(max(limits.MEGABYTE, 2048 * layout.width), limits.PARTITION_TEXT_BYTES // 2)
        with open_as_utf8(file, self._layouts[file.key][0]) as stream:
            stream.read(layout.start.offset)
            yield from records.iter_blocks(stream, layout.start, layout.dialect, file.label, size)

    def _scan_sample(self, file: File, layout: L, block_count: int) -> records.ScannedBlocks:
        blocks = ((block, rows) for block, rows in self._scan(file, layout) if block.text)
        return islice(blocks, block_count)

    def _is_seekable(self, file: File) -> bool:
        return not file.is_compressed and self._layouts[file.key][0] == "utf-8"

    def _get_layout(self, file: File) -> L | None:
        if file.key not in self._layouts:
            encoding = self.config.options.encoding or detect_encoding(file)
            with open_as_utf8(file, encoding) as stream:
                prefix = stream.read(limits.MEGABYTE // 16)
                while len(prefix) <= limits.MAX_LINE_BYTES and count_lines(prefix) < _LAYOUT_LINES:
                    if not (data := stream.read(min(len(prefix) + 1, limits.MAX_LINE_BYTES // 4))):
                        break
                    prefix += data
                is_complete = not stream.read(1)
            limits.check_line(0 if count_lines(prefix) else len(prefix), file.label, 1)
            if b"\0" in prefix[:4]:
                raise DataError(f"{file.label} is not text; pass its format= or its encoding=.")
            self._layouts[file.key] = encoding, self.detect_layout(file, prefix, is_complete)
        return self._layouts[file.key][1]


def decode(block: Block, label: str) -> str:
    """Decode `block` as UTF-8, or raise DataError with the line of the first invalid byte."""
    try:
        return block.text.decode()
    except UnicodeDecodeError as error:
        line = block.line + count_lines(block.text[: error.start])
        raise DataError(
            f"{label}, line {line}: the byte {block.text[error.start]:#04x} is not valid UTF-8; correct it, "
            "or pass the encoding of the whole file, as in encoding='cp1252'."
        ) from None


def make_line_number_getter(block: Block, layout: TextLayout) -> Callable[[], Array]:
    """Return a function that computes the line number of each row of an unmodified `block`."""
    return lambda: records.find_records(block, layout.dialect, "").first_lines


def _get_column(part: ParsedBlock, name: str) -> pa.Array:
    return part.columns[name] if name in part.columns else pa.nulls(part.row_count, pa.string())


def _concatenate(arrays: Sequence[pa.Array]) -> pa.Array:
    return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)
