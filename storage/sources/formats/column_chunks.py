"""Row slices of a wide table, read in column groups to limit memory."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from tempfile import TemporaryFile
from typing import IO

import pyarrow as pa

Slices = Generator[pa.Table]


def read_by_column_groups(
    read: Callable[[list[str]], Slices], costs: Mapping[str, float], memory_limit: float
) -> Slices:
    """Yield the slices of `read` for all columns, in groups whose `costs` fit `memory_limit` bytes.

    Often only the first slice is consumed, so it is read on its own. The others are buffered in a
    temporary file.
    """
    if len(groups := _group_columns(costs, memory_limit)) == 1:
        yield from read(groups[0])
        return
    yield _join_columns([_read_first(read(group)) for group in groups])
    with TemporaryFile() as spill_file:
        later_slices = (islice(read(group), 1, None) for group in groups)
        spans = [[_write_table(spill_file, table) for table in tables] for tables in later_slices]
        for row in zip(*spans, strict=True):
            yield _join_columns([_read_table(spill_file, *span) for span in row])


def _group_columns(costs: Mapping[str, float], memory_limit: float) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    group_cost = 0.0
    for name, cost in costs.items():
        if groups[-1] and group_cost + cost > memory_limit:
            groups, group_cost = [*groups, []], 0.0
        groups[-1].append(name)
        group_cost += cost
    return groups


def _read_first(slices: Slices) -> pa.Table:
    with closing(slices):
        return next(slices)


def _join_columns(tables: Sequence[pa.Table]) -> pa.Table:
    names = [name for table in tables for name in table.column_names]
    return pa.table([column for table in tables for column in table.columns], names)


def _write_table(spill_file: IO[bytes], table: pa.Table) -> tuple[int, int]:
    sink, table = pa.BufferOutputStream(), table.replace_schema_metadata()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return spill_file.tell(), spill_file.write(sink.getvalue())


def _read_table(spill_file: IO[bytes], start: int, length: int) -> pa.Table:
    spill_file.seek(start)
    return pa.ipc.open_stream(spill_file.read(length)).read_all()
