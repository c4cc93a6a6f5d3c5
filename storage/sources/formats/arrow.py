"""Reader for Arrow IPC files and streams, which are read sequentially."""

from collections.abc import Generator, Iterator
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa

from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.storage.sources import limits
from foldwise.storage.sources.formats.columnar import ColumnarReader, rebatch_rows, translate_errors
from foldwise.storage.sources.formats.format import SAMPLE_INDEX, ColumnNames, FileSplit
from foldwise.storage.sources.formats.listing import File
from foldwise.storage.sources.inference import arrow_tables

_MAGIC, _MESSAGE = b"ARROW1", b"\xff" * 4
_FRAME_MAGIC_NUMBERS = (0xFD2FB528, 0x184D2204)  # zstd and LZ4


class ArrowReader(ColumnarReader):
    """The `span` of a split is `(rows_per_slice,)`."""

    def sample_file(self, file: File) -> tuple[FileSplit, float] | None:
        if not file.size:
            return None
        head = next(self._iter_slices(file, limits.HEAD_ROWS, None))
        split = FileSplit(SAMPLE_INDEX, head.row_count, head.nbytes, 0, (limits.HEAD_ROWS,))
        if head.row_count < limits.HEAD_ROWS:
            return split, head.row_count
        return split, max(head.row_count + 1, file.size * head.row_count / head.nbytes)

    def split_file(self, file: File) -> Iterator[FileSplit]:
        row_count = size = 0
        for batch in self._iter_batches(file, None) if file.size else ():
            row_count, size = row_count + len(batch), size + batch.nbytes
            width = batch.num_columns
        if row_count:
            row_bytes = max(size / row_count, 8 * width)
            step = limits.get_partition_rows(row_bytes, self.config.options.batch_rows)
            for index, start in enumerate(range(0, row_count, step)):
                yield self._create_split(index, min(step, row_count - start), row_bytes, step)

    def load(self, file: File, split: FileSplit, requested: ColumnNames) -> Table:
        generate = partial(self._iter_slices, file, split.span[0], requested)
        if split.index == SAMPLE_INDEX:
            return next(generate())
        return self._cursors.get((file.key, requested), generate, split.index)

    def _iter_slices(self, file: File, step: int, requested: ColumnNames) -> Generator[Table]:
        for table in rebatch_rows(self._iter_batches(file, requested), step):
            with translate_errors(file):
                table.validate(full=True)  # Arrow's kernels trust offsets and indices
                yield arrow_tables.from_arrow_with_categories(table)

    def _iter_batches(self, file: File, requested: ColumnNames) -> Iterator[pa.RecordBatch]:
        """Yield an empty batch with the schema, then the batches of `file`."""
        with file.open() as stream:
            prefix = stream.read(len(_MAGIC))
        has_footer = prefix == _MAGIC
        if not has_footer and not prefix.startswith(_MESSAGE):
            raise DataError(f"{file.label} cannot be read as Arrow; pass its format.")
        with translate_errors(file), file.open() as stream:
            if has_footer and not stream.seekable():
                raise DataError(f"{file.label} is Arrow inside a compressed file; unpack it.")
            open_reader = pa.ipc.open_file if has_footer else pa.ipc.open_stream
            options = pa.ipc.IpcReadOptions(use_threads=False)
            source = pa.PythonFile(_SizeLimitedStream(stream, file.label), "r")
            reader = open_reader(source, options=options)
            names = self._select_columns(file, reader.schema, requested, ())
            yield pa.RecordBatch.from_pylist([], reader.schema).select(names)
            if has_footer:
                reader = map(reader.get_batch, range(reader.num_record_batches))
            yield from (batch.select(names) for batch in reader)


class _SizeLimitedStream:
    """A stream that rejects a batch whose decompressed size exceeds the block limit."""

    def __init__(self, stream: IO[bytes], label: str) -> None:
        self._stream, self._label = stream, label
        self.seek, self.tell, self.closed = stream.seek, stream.tell, False

    def read(self, size: int) -> bytes:
        limits.check_block(size, self._label)
        data = self._stream.read(size)
        limits.check_block(_get_decompressed_size(data), self._label)
        return data


def _get_decompressed_size(body: bytes) -> int:
    """Sum the length prefixes of the compressed buffers in `body`, without decompressing them."""
    words = np.frombuffer(body, "<i8", len(body) // 8)
    low_halves = words[1:].astype(np.uint32)
    zstd_frames, lz4_frames = (low_halves == number for number in _FRAME_MAGIC_NUMBERS)
    lengths = words[np.flatnonzero(zstd_frames | lz4_frames)]
    return int(lengths[(lengths > 0) & (lengths < 2**40)].sum())
