"""Execution of a statement on an in-process DuckDB database."""

from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa
lazy import duckdb

from foldwise.backends.errors import BudgetError, DataError, StoreError
from foldwise.backends.relational.encoding import decode
from foldwise.backends.relational.query import Statement
from foldwise.backends.runtime import allocator
from foldwise.backends.runtime.cancellation import wait_or_cancel
from foldwise.backends.runtime.sizes import format_size

type _Batches = Generator[pa.RecordBatch]

_OFFLINE_SETTINGS = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
# Limits on the memory that DuckDB would otherwise keep beyond `memory_limit`.
_LOW_MEMORY_SETTINGS = {
    "allocator_bulk_deallocation_flush_threshold": "16MB",
    "allocator_flush_threshold": "16MB",
    "async_threads": 0,
    "enable_external_file_cache": False,
}
_CHUNK_ROWS = 2048


@cache
def get_version() -> str:
    """Return the DuckDB version, which is part of the cache key of its results."""
    return metadata.version("duckdb")


def evaluate(statement: Statement, table: pa.Table) -> pa.Table:
    """Execute `statement` in memory, with `table` as its only input."""
    with _translate_errors(), _get_shared_connection().cursor() as connection:
        for name in statement.inputs:
            connection.register(name, table)
        result = connection.sql(statement.sql, params=dict(statement.values)).to_arrow_table()
    return decode(result, statement)


def stream(
    statement: Statement, files: Mapping[str, Path], spill_path: Path, memory: int, threads: int
) -> Iterator[pa.Table]:
    """Yield the result for the Parquet `files` in small tables, spilling beyond `memory` bytes.

    The memory that DuckDB needs varies with thread timing, and a sort needs far more of it beside
    a join or an aggregation. So a query that runs out of memory continues with one thread and a
    separate sort. Both attempts give the rows in the same order.
    """
    limits = {"memory_limit": f"{memory}B", "temp_directory": str(spill_path)}

    def execute(threads: int, sort_separately: bool) -> Iterator[pa.Table]:
        settings = {**limits, "threads": threads, **_LOW_MEMORY_SETTINGS}
        with _translate_errors(memory), _connect(settings) as connection:
            batches = _read_batches(connection, statement, files, sort_separately)
            for batch in _iterate_interruptibly(batches, connection.interrupt):
                yield decode(pa.table(batch), statement)

    # Threads would add floats in whichever order they finish.
    threads, delivered_rows = 1 if statement.adds_floats else threads, 0
    try:
        for table in execute(threads, sort_separately=False):
            delivered_rows += len(table)
            yield table
        return
    except BudgetError:
        if threads == 1 and not statement.order:
            raise
    allocator.release_free_memory()
    for table in execute(1, sort_separately=bool(statement.order)):
        if delivered_rows < len(table):
            yield table.slice(max(delivered_rows, 0))
        delivered_rows -= len(table)


def _read_batches(
    connection: Any, statement: Statement, files: Mapping[str, Path], sort_separately: bool
) -> _Batches:
    for name, file in files.items():
        connection.read_parquet(str(file), hive_partitioning=False).create_view(name)
    sql, values = statement.sql, dict(statement.values)
    if sort_separately:
        unsorted_sql = f"WITH {statement.definitions} SELECT * FROM {statement.table}"
        connection.execute(f"CREATE TEMPORARY TABLE unsorted AS {unsorted_sql}", values)
        sql, values = statement.select_from("unsorted"), {}
    yield from connection.sql(sql, params=values).to_arrow_reader(_CHUNK_ROWS)


def _iterate_interruptibly(batches: _Batches, interrupt: Callable[[], None]) -> _Batches:
    """Fetch `batches` in another thread, since DuckDB's Arrow reader does not check for signals."""
    with closing(batches), ThreadPoolExecutor(1, "foldwise-duckdb") as executor:
        try:
            while True:
                future = executor.submit(next, batches, None)
                wait_or_cancel(future, interrupt)
                if (batch := future.result()) is None:
                    return
                yield batch
        finally:
            interrupt()  # closing the reader waits for DuckDB's threads, which may be reading ahead


def _connect(settings: Mapping[str, Any]) -> Any:
    connection = duckdb.connect(config={**_OFFLINE_SETTINGS, **settings})
    return connection.execute("SET enable_progress_bar = false")


@cache
def _get_shared_connection() -> Any:
    """Connect once, which takes longer than most batches. The scheduler provides the parallelism."""
    return _connect({"threads": 1, "temp_directory": ""})


@contextmanager
def _translate_errors(memory: int = 0) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, OSError) as error:  # Arrow's reader re-raises as OSError
        category, _, reason = str(error).splitlines()[0].partition(" Error: ")
        if category == "Out of Memory":
            raise BudgetError(
                f"The steps need more than the {format_size(memory)} that the budget leaves them; "
                "raise memory=, or keep fewer columns with Project."
            ) from error
        if category == "IO":
            raise StoreError(f"The steps cannot spill ({reason}); free some disk space.") from error
        raise DataError(f"A relational step failed: {reason or category}") from error
