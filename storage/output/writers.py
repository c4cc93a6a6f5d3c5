"""Table writers, selected by the file extension."""

import itertools
import lzma
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet

from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.storage.output.atomic_write import open_atomic
from foldwise.storage.output.text_writers import write_delimited, write_json_lines
from foldwise.storage.remote.urls import Location, redact
from foldwise.storage.sources.formats.file_names import split_extensions

_MAX_BUFFERED_BYTES = 1 << 25
_TEXT_WRITERS: dict[str, Callable[[IO[bytes], pa.Table, bool], int]] = {
    ".csv": partial(write_delimited, ","),
    ".tsv": partial(write_delimited, "\t"),
    **dict.fromkeys((".jsonl", ".ndjson"), write_json_lines),
}
_TYPED_WRITERS = {
    **dict.fromkeys((".parquet", ".pq"), pyarrow.parquet.ParquetWriter),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), pa.ipc.new_file),
}


def check_output_format(url: Location) -> None:
    """Raise `DataError` unless the extension of `url` is a supported output format."""
    extension, compression = split_extensions(os.fspath(url))
    if extension not in _TEXT_WRITERS and (compression or extension not in _TYPED_WRITERS):
        raise DataError(
            f"Cannot tell in which format to write {redact(url)}; "
            "end it in .parquet, .arrow, .csv, .tsv or .jsonl."
        )


@contextmanager
def open_writer(url: Location) -> Iterator[Callable[[Table], int]]:
    """Yield a function that appends a table to `url` and returns the number of escaped cells.

    The extension of `url` selects the format.
    """
    check_output_format(url)
    extension, compression = split_extensions(os.fspath(url))
    lock, table_indices = threading.Lock(), itertools.count()

    def append_table(table: Table) -> int:
        with lock:
            if extension not in (".csv", ".tsv"):  # the other formats identify a column by name
                _require_unique_names(table)
            decoded = decode_dictionaries(table.to_arrow())
            if extension in _TEXT_WRITERS:
                return _TEXT_WRITERS[extension](stream, decoded, next(table_indices) == 0)
            return append(decoded)

    with ExitStack() as outer_stack, open_atomic(url) as file, ExitStack() as stack:
        # Closing a compressor closes its file, which `open_atomic` still needs.
        stream: Any = stack.enter_context(open(file.fileno(), "wb", closefd=False))
        if compression == "xz":
            stream = stack.enter_context(lzma.open(stream, "wb"))
        elif compression:
            stream = stack.enter_context(pa.CompressedOutputStream(stream, compression))
        if extension in _TYPED_WRITERS:
            append = stack.enter_context(_open_typed(_TYPED_WRITERS[extension], stream))
        try:
            yield append_table
        finally:
            outer_stack.enter_context(lock)  # after Ctrl-C, another thread may still be writing


def write_tables(tables: Iterable[Table], url: Location) -> int:
    """Write `tables` to `url`, and return the total number of rows."""
    row_count = 0
    with open_writer(url) as append:
        for table in tables:
            append(table)
            row_count += table.row_count
    return row_count


@contextmanager
def _open_typed(writer_factory: Any, file: IO[bytes]) -> Iterator[Callable[[pa.Table], int]]:
    """Yield a writer for a format with a fixed schema. It buffers tables while a column is all null."""
    buffered: list[pa.Table] = []
    writer, schema = None, pa.schema([])

    def flush() -> None:
        nonlocal writer, schema
        if writer is None:
            fields = (f.with_type(pa.string()) if f.type == pa.null() else f for f in schema)
            writer = stack.enter_context(writer_factory(file, schema := pa.schema(fields)))
        while buffered:
            writer.write_table(_cast(buffered.pop(0), schema))

    def append(table: pa.Table) -> int:
        nonlocal schema
        buffered.append(table)
        if writer is None:
            with _translate_type_errors():
                schema = pa.unify_schemas([schema, table.schema], promote_options="permissive")
        if pa.null() not in schema.types or sum(t.nbytes for t in buffered) > _MAX_BUFFERED_BYTES:
            flush()
        return 0

    with ExitStack() as stack:
        yield append
        flush()


def _cast(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast `table` to the schema of the file. Raise `DataError` if that changes a value."""
    for index, (values, field) in enumerate(zip(table.columns, schema, strict=True)):
        if values.type == field.type:
            continue
        with _translate_type_errors():
            converted = values.cast(field.type)
            # Arrow's safe cast still rounds float64 to float32, and turns 2 into True.
            if values.null_count < len(values) and not converted.cast(values.type).equals(values):
                raise pa.ArrowInvalid(f"{field.name!r} is {field.type}, then {values.type}")
        table = table.set_column(index, field, converted)
    return table


@contextmanager
def _translate_type_errors() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise DataError(
            f"A column of the output changes its type midway ({error}); write CSV instead."
        ) from None


def _require_unique_names(table: Table) -> None:
    for name, count in Counter(map(str, table.names)).most_common(1):
        if count > 1:
            raise DataError(f"The output has {count} columns named {name!r}; rename them.")


def decode_dictionaries(table: pa.Table) -> pa.Table:
    """Decode dictionary columns, because each table may have a different dictionary."""
    arrays = [
        array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array
        for array in table.columns
    ]
    return pa.table(arrays, table.column_names)
