"""Sources as the inputs of a query."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from foldwise.backends.columnar.columns import Column
from foldwise.backends.relational.encoding import encode, get_input_schema, infer_type
from foldwise.backends.relational.kinds import MISSING, TEXT, Type
from foldwise.backends.relational.query import Input
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.sources.source import Partition, Source

_ROW_GROUP_SIZE = 32_768


def infer_column_types(source: Source) -> dict[Hashable, Type]:
    """Return the type of each column, keyed by its name as a string."""
    head = source.head()
    return {str(name): _infer_column_type(source, name, head[name]) for name in head.names}


def _infer_column_type(source: Source, name: Hashable, head_column: Column) -> Type:
    """Scan the partitions of an object column if its first rows are all missing."""
    if (column_type := infer_type(head_column)) != MISSING:
        return column_type
    types = (infer_type(partition.read([name])[name]) for partition in source.iter_partitions())
    return next((column_type for column_type in types if column_type != MISSING), MISSING)


def compute_source_version(source: Source) -> str:
    """Return a key that changes with the rows or the read options, without opening any file."""
    files = source.describe_files()
    rows = (source.identity, files) if files else [part.key for part in source.iter_partitions()]
    return combine_keys(rows, source.recipe())


def iter_partition_readers(source: Source, query_input: Input) -> Iterator[Callable[[], pa.Table]]:
    """Yield one function per partition that reads and encodes its rows."""
    names = [name for name in source.schema.dtypes if str(name) in query_input.columns]
    for index, partition in enumerate(source.iter_partitions()):
        yield partial(_read_partition, partition, index, names, query_input)


def write_parquet(source: Source, query_input: Input, file: Path) -> None:
    """Copy an input to a file, which DuckDB can scan twice and whose size guides its join order."""
    text_columns = [term.sql for term in query_input.columns.values() if term.type == TEXT]
    schema = get_input_schema(query_input)
    with pq.ParquetWriter(file, schema, use_dictionary=text_columns, compression="lz4") as writer:
        for read in iter_partition_readers(source, query_input):
            writer.write_table(read(), _ROW_GROUP_SIZE)


def _read_partition(
    partition: Partition, index: int, names: list[Hashable], target: Input
) -> pa.Table:
    return encode(replace(partition.read(names), names=tuple(map(str, names))), target, index)
