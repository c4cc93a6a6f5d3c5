"""Reader for Parquet files, which are split between row groups or inside a large one."""

import json
import math
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import lru_cache, partial
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.storage.sources import limits
from foldwise.storage.sources.formats import int96
from foldwise.storage.sources.formats.column_chunks import Slices, read_by_column_groups
from foldwise.storage.sources.formats.columnar import ColumnarReader, rebatch_rows, translate_errors
from foldwise.storage.sources.formats.format import SAMPLE_INDEX, Chunks, ColumnNames, FileSplit
from foldwise.storage.sources.formats.listing import File
from foldwise.storage.sources.inference import arrow_tables, dtype_unification
from foldwise.storage.sources.inference.dtype_unification import TableStats

_DECODE_BATCH_ROWS = 16_384  # larger buffers grow by doubling, which fragments the heap
# In wider tables the per-column overhead dominates, so slices have more rows and are spilled.
_MAX_NARROW_COLUMNS = 256


class ParquetReader(ColumnarReader):
    """The `span` of a split is `(row_groups, rows_per_slice, slice_index)`.

    `slice_index` is None except in a large row group.
    """

    _footer: tuple[File | None, pq.FileMetaData] = (None, None)  # of the last opened file
    _is_wide = False

    def is_expensive(self, file: File) -> bool:
        return not file.is_local or file.is_compressed or self._is_wide

    def sample_file(self, file: File) -> tuple[FileSplit, float] | None:
        if not file.size:
            return None
        footer = self._get_footer(file)
        self._is_wide = footer.num_columns > _MAX_NARROW_COLUMNS
        first_split = next(self.split_file(file), FileSplit(0, 0, 0, 0, ((),)))
        row_count = min(limits.HEAD_ROWS, first_split.row_count)
        span = (first_split.span[0], max(row_count, 1), None)
        return FileSplit(SAMPLE_INDEX, row_count, 0, 0, span), footer.num_rows

    def collect_stats(self, chunks: Chunks, excluded: Collection[str]) -> TableStats:
        """Also add the missing values that the footers' null counts show, which avoids a restart."""
        stats = dict(super().collect_stats(chunks, excluded))
        for file in (file for file, split in chunks if split.index == SAMPLE_INDEX):
            groups = map(_list_column_chunks, _list_row_groups(self._get_footer(file)))
            parts = [part for group in groups for part in group if part.is_stats_set]
            for name in {part.path_in_schema for part in parts if part.statistics.null_count}:
                if name in stats and stats[name].nonempty_dtypes:
                    stats[name] |= dtype_unification.create_missing_stats(file.label)
        return stats

    def split_file(self, file: File) -> Iterator[FileSplit]:
        if not file.size:
            return
        groups = _list_row_groups(self._get_footer(file))
        indices, pending, row_count = count(), list[int](), 0
        row_bytes = max((_estimate_row_bytes(group, file.label) for group in groups), default=0)
        max_rows = limits.get_partition_rows(row_bytes, self.config.options.batch_rows)

        def create_split(rows: int, *span: Any) -> FileSplit:
            return self._create_split(next(indices), rows, row_bytes, *span)

        for group_index, group in enumerate(groups):
            if row_count and row_count + group.num_rows > max_rows:
                yield create_split(row_count, tuple(pending), row_count, None)
                pending, row_count = [], 0
            if group.num_rows <= max_rows:
                pending, row_count = [*pending, group_index], row_count + group.num_rows
                continue
            # Half the default size, since the open reader also buffers a page of every column.
            half_rows = limits.get_partition_rows(2 * row_bytes, self.config.options.batch_rows)
            slice_limit = max_rows if group.num_columns > _MAX_NARROW_COLUMNS else half_rows
            step = math.ceil(group.num_rows / math.ceil(group.num_rows / slice_limit))
            for slice_index, start in enumerate(range(0, group.num_rows, step)):
                slice_rows = min(step, group.num_rows - start)
                yield create_split(slice_rows, (group_index,), step, slice_index)
        if row_count:
            yield create_split(row_count, tuple(pending), row_count, None)

    def load(self, file: File, split: FileSplit, requested: ColumnNames) -> Table:
        groups, step, slice_index = split.span
        generate = partial(self._iter_slices, file, groups, step, requested)
        if slice_index is None:
            return next(generate())
        return self._cursors.get((file.key, groups, requested), generate, slice_index)

    def _iter_slices(
        self, file: File, groups: Sequence[int], step: int, requested: ColumnNames
    ) -> Generator[Table]:
        with self._open(file) as reader:
            schema, footer = reader.schema_arrow, reader.metadata
            range_index = _get_range_index(schema, footer.num_rows)
            int96_zones = int96.get_time_zones(footer)
            categories = arrow_tables.get_dictionary_names(schema)
            names = self._select_columns(file, schema, requested, range_index)
        row_count = sum(footer.row_group(group_index).num_rows for group_index in groups)

        def convert(table: pa.Table, start: int) -> Table:
            for name in range_index.keys() & names:
                offset = sum(footer.row_group(n).num_rows for n in range(min(groups, default=0)))
                labels = range_index[name][offset + start :][: len(table)]
                values = np.arange(labels.start, labels.stop, labels.step)
                table = table.append_column(name, [values])
            with translate_errors(file):
                table = int96.restore_time_zones(table.select(names), int96_zones)
                return arrow_tables.from_arrow(table, categories)

        if not row_count:
            yield convert(schema.empty_table(), 0)
            return
        # Text is read as a dictionary only if it is stored as one: Arrow would otherwise copy an
        # ever longer dictionary into each slice.
        dictionary_names = {field.name for field in schema if columns.is_text(field.type)}
        costs = {name: 0.0 for name in names if name not in range_index}
        row_groups = list(map(footer.row_group, groups))
        for index, first_chunk in enumerate(_list_column_chunks(row_groups[0])):
            if (name := first_chunk.path_in_schema) in costs:
                chunks = [first_chunk, *(group.column(index) for group in row_groups[1:])]
                costs[name] = max(costs[name], _estimate_buffer_bytes(chunks))
                if name in dictionary_names and not all(map(_is_dictionary_encoded, chunks)):
                    dictionary_names.discard(name)

        def decode(selected: list[str], int96_unit: str) -> Slices:
            dictionaries = sorted(dictionary_names.intersection(selected))
            with self._open(file, dictionaries, int96_unit) as reader:
                size = min(step, _DECODE_BATCH_ROWS)
                batches = reader.iter_batches(size, groups, selected, use_threads=False)
                tables = rebatch_rows(batches, step)
                for start in range(0, row_count, step):
                    table = next(tables, None)
                    if table is None or len(table) != min(step, row_count - start):
                        raise DataError(
                            f"{file.label} yields fewer rows than its footer declares. It is "
                            "corrupt, or has an empty data page, at which Arrow stops; write it "
                            "again, for example with DuckDB's COPY."
                        )
                    yield table.select(selected)

        def read(selected: list[str]) -> Slices:
            tables = decode(selected, "us")
            if not (timestamp_names := sorted(int96_zones.keys() & selected)):
                return tables
            pairs = zip(tables, decode(timestamp_names, "ns"), strict=True)
            return (int96.restore_nanoseconds(*pair) for pair in pairs)

        with closing(read_by_column_groups(read, costs, self.memory_limit)) as slices:
            *starts, last_start = range(0, row_count, step)
            for start in starts:
                yield convert(next(slices), start)
            last = [convert(next(slices), last_start)]
        yield last.pop()  # the file is closed, and this frame no longer references the rows

    def _get_footer(self, file: File) -> pq.FileMetaData:
        cached_file, footer = self._footer
        if cached_file is file:
            return footer
        with self._open(file) as reader:
            return reader.metadata

    @contextmanager
    def _open(
        self, file: File, dictionary_names: Sequence[str] = (), int96_unit: str = "ns"
    ) -> Iterator[pq.ParquetFile]:
        cached_file, footer = self._footer
        with translate_errors(file), file.open() as stream:
            if not stream.seekable():
                raise DataError(f"{file.label} is Parquet inside a compressed file; unpack it.")
            reader = pq.ParquetFile(
                stream,
                metadata=footer if cached_file is file else None,
                read_dictionary=dictionary_names,
                buffer_size=limits.MEGABYTE // (8 if file.is_local else 1),
                pre_buffer=False,
                coerce_int96_timestamp_unit=int96_unit,
                page_checksum_verification=True,
            )
            self._footer = file, reader.metadata
            yield reader


def _list_row_groups(footer: pq.FileMetaData) -> list[pq.RowGroupMetaData]:
    return [footer.row_group(group_index) for group_index in range(footer.num_row_groups)]


def _list_column_chunks(group: pq.RowGroupMetaData) -> list[pq.ColumnChunkMetaData]:
    return [group.column(column_index) for column_index in range(group.num_columns)]


def _get_range_index(schema: pa.Schema, row_count: int) -> dict[str, range]:
    """Return a named `RangeIndex`, which pandas stores as metadata instead of as a column."""
    match _parse_index_columns((schema.metadata or {}).get(b"pandas", b"{}")):
        case [{"name": str(name), "start": start, "stop": stop, "step": step}]:
            if len(labels := range(start, stop, step)) == row_count and name not in schema.names:
                return {name: labels}
    return {}


@lru_cache(maxsize=1)  # the files of a data set mostly have the same metadata
def _parse_index_columns(pandas_metadata: bytes) -> Any:
    return (json.loads(pandas_metadata) or {}).get("index_columns")


def _is_dictionary_encoded(chunk: pq.ColumnChunkMetaData) -> bool:
    """Return whether to read a column as a dictionary. Arrow cannot for delta-encoded pages."""
    is_delta = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    return not is_delta and chunk.total_uncompressed_size <= 4 * chunk.num_values


def _estimate_buffer_bytes(chunks: Sequence[pq.ColumnChunkMetaData]) -> float:
    """Estimate a reader's bytes per column: a page and a dictionary, compressed and decompressed."""
    size = max([chunk.total_uncompressed_size for chunk in chunks])
    return 2.5 * float(min(size, limits.MEGABYTE))


def _estimate_row_bytes(group: pq.RowGroupMetaData, label: str) -> float:
    row_count = max(group.num_rows, 1)
    if group.total_byte_size < group.num_rows:  # under one byte per row, so no value is large
        return 8.0 * int(group.num_columns)
    chunks = _list_column_chunks(group)
    size = sum(max(8.0, chunk.total_uncompressed_size / row_count) for chunk in chunks)
    limits.check_block(size * min(row_count, 64), label)  # a page has at least 64 rows
    return float(size)
