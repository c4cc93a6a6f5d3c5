"""A source that holds the stored result of relational steps."""

import copy
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import OperandTypeError
from foldwise.backends.relational import duckdb_engine
from foldwise.backends.relational.kinds import ColumnTypes
from foldwise.backends.relational.query import Statement
from foldwise.backends.runtime import allocator
from foldwise.storage.hashing.keys import combine_keys, compute_fingerprint, get_environment_key
from foldwise.storage.relational import inputs
from foldwise.storage.sources.frames import TypedSource
from foldwise.storage.sources.inference import arrow_tables, dtype_unification
from foldwise.storage.sources.inference.column_spec import ReadConfig
from foldwise.storage.sources.inference.dtype_unification import collect_table_stats, merge_stats
from foldwise.storage.sources.limits import HEAD_ROWS, get_partition_rows
from foldwise.storage.sources.source import Partition, SchemaChangedError, Source
from foldwise.storage.store.filesystem import LocalBackend
from foldwise.storage.store.runs import Run
from foldwise.storage.store.store import Store, StoreNamespace

type Plan = Callable[[Mapping[str, ColumnTypes]], Statement]
type Sources = Mapping[str, Source]
#: Returns the number of bytes and threads that are currently available to the engine.
type GetLimits = Callable[[], tuple[int, int]]
type _ColumnStats = dict[Hashable, dtype_unification.DtypeStats]
type _Batch = tuple[str, int, int]  # its key, row count and size
# The first rows, the observed types of each column, and the batches.
type _Contents = tuple[Table, _ColumnStats, list[_Batch]]
_CONTENTS = "contents"
# pandas stores each list as a separate array, which is then pickled.
_LIST_BYTES = 500


class PreparedSource(TypedSource):
    """A result that is computed or loaded on construction, and recomputed by a job if an input changed.

    Its batches are stored as spills, because they may exceed the store's size cap for results.
    """

    def __init__(
        self, plan: Plan, sources: Sources, store: Store, get_limits: GetLimits, config: ReadConfig
    ) -> None:
        super().__init__(config)
        self._plan, self._sources, self._store, self._get_limits = plan, sources, store, get_limits
        # An iterable is spooled only once, so its spool must outlive each job.
        directory = tempfile.mkdtemp(prefix="foldwise-")
        spool = LocalBackend(directory, directory)
        weakref.finalize(spool, shutil.rmtree, directory, ignore_errors=True)
        self._spool = StoreNamespace(spool, "spool")
        self._refresh()

    @property
    def name(self) -> str:
        names = dict.fromkeys(source.name for source in self._sources.values())
        return f"a table prepared from {', '.join(names)}"

    @property
    def identity(self) -> str:
        return self._identity

    def attach(self, notes: StoreNamespace, scratch: StoreNamespace) -> None:
        self._refresh()

    def infer_full_schema(self) -> None:
        self._refresh()

    def with_recipe(self, recipe: Mapping[str, Any]) -> Source:
        other = copy.copy(self)
        other._config = ReadConfig.from_recipe(self._config.options, recipe)
        other._set_types(self._types)
        return other

    def describe_files(self) -> list[dict[str, Any]]:
        return [file for source in self._sources.values() for file in source.describe_files()]

    def head(self) -> Table:
        return self._cast_table(self._head, self.name)

    def estimate_rows(self) -> int:
        return sum(row_count for _, row_count, _ in self._batches)

    def iter_partitions(self) -> Iterator[Partition]:
        config_key = self._compute_config_key()
        for key, row_count, size in self._batches:
            read = partial(self._read, self._namespace, (key, row_count, size))
            yield Partition(combine_keys(config_key, key), read, size)

    def _set_types(self, types: Mapping[Hashable, dtype_unification.DtypeStats]) -> None:
        """Rescan the columns whose requested type depends on their values, then set `types`."""
        requested = {name: self._config.get_requested_spec(name) for name in types}
        if names := [n for n, r in requested.items() if r and (r.dtype == "category" or r.missing)]:
            for batch in self._batches:
                table = self._load(self._namespace, batch, names)
                types = merge_stats(types, collect_table_stats(table, self.name, self._config))
        super()._set_types(types)

    def _read(self, namespace: StoreNamespace, batch: _Batch, names: Sequence[Hashable]) -> Table:
        return self._convert_partition(self._load(namespace, batch, names), self.name)

    def _load(self, namespace: StoreNamespace, batch: _Batch, names: Sequence[Hashable]) -> Table:
        key, row_count, _ = batch
        part_names = {name: str(index) for index, name in enumerate(self._head.names)}
        parts = namespace.get_parts(key, [part_names[name] for name in names])
        if parts is None:  # pruned or corrupt: restart the job, which recomputes it
            namespace.remove(_CONTENTS)
            raise SchemaChangedError
        return Table(tuple(parts[part_names[name]] for name in names), tuple(names), row_count)

    def _refresh(self) -> None:
        for source in self._sources.values():
            source.attach(self._store.results, self._spool)
        try:
            self._load_or_compute()
        except SchemaChangedError, OperandTypeError:  # the types were inferred from the first rows
            for source in self._sources.values():
                source.infer_full_schema()
            self._load_or_compute()

    def _load_or_compute(self) -> None:
        statement = self._plan({n: inputs.infer_column_types(s) for n, s in self._sources.items()})
        used_sources = [self._sources[table.table] for table in statement.inputs.values()]
        code = get_environment_key(), duckdb_engine.get_version()
        plan_key = compute_fingerprint(statement, self._config.options.batch_rows, code)
        self._identity = combine_keys(plan_key, *(source.identity for source in used_sources))
        version = combine_keys(plan_key, *map(inputs.compute_source_version, used_sources))
        self._namespace = self._store.get_spill_namespace(version)
        contents = self._namespace.get(_CONTENTS)
        if contents is None:
            chunks = execute(statement, self._sources, self._store, version, self._get_limits)
            contents = self._write(_rebatch(chunks, self._config.options.batch_rows), statement)
        self._namespace.put(_CONTENTS, contents)  # rewriting it marks it as recently used
        self._head, types, self._batches = contents
        self._set_types(types)
        if all(source.describe_files() for source in used_sources):
            self._remove_previous_version(version)

    def _write(self, tables: Iterable[Table], statement: Statement) -> _Contents:
        schema = pa.schema((name, term.type.arrow) for name, term in statement.outputs.items())
        head = arrow_tables.from_arrow(schema.empty_table())
        types: _ColumnStats = {}
        batches: list[_Batch] = []
        for table in tables:
            if not batches:
                head = table.take(np.arange(min(table.row_count, HEAD_ROWS))).compact()
            types = merge_stats(types, collect_table_stats(table, self.name))
            # Keyed by content, so that cached summaries of unchanged batches stay valid.
            key = compute_fingerprint(table)
            self._namespace.put_parts(key, {str(i): part for i, part in enumerate(table.columns)})
            batches.append((key, table.row_count, table.nbytes))
            del table  # before the next one is computed
            allocator.release_free_memory()
        return head, merge_stats(types, collect_table_stats(head, self.name)), batches

    def _remove_previous_version(self, version: str) -> None:
        """Remove the result for earlier input files, so that a scheduled job does not accumulate them."""
        version_key = combine_keys("prepared", self._identity)
        if (previous := self._store.results.get(version_key)) != version:
            self._store.results.put(version_key, version)
            if re.fullmatch("[0-9a-f]{32}", str(previous)):  # it becomes a path
                self._store.get_spill_namespace(previous).clear()


def execute(
    statement: Statement, sources: Sources, store: Store, key: str, get_limits: GetLimits
) -> Iterator[pa.Table]:
    """Yield the result in chunks. Temporary files belong to a `Run`, so they are collected after a kill."""
    get_limits()  # fails early if the budget is too small
    run = Run(store, combine_keys("preparing", key))
    is_local = isinstance(store.backend, LocalBackend)
    parent = Path(store.backend.root, run.scratch.directory) if is_local else None
    with run.activate(), tempfile.TemporaryDirectory(prefix="foldwise-", dir=parent) as directory:
        files = {name: Path(directory, f"{name}.parquet") for name in statement.inputs}
        for name, query_input in statement.inputs.items():
            inputs.write_parquet(sources[query_input.table], query_input, files[name])
        allocator.release_free_memory()
        yield from duckdb_engine.stream(statement, files, Path(directory, "spills"), *get_limits())


def _rebatch(chunks: Iterable[pa.Table], batch_rows: int | None) -> Iterator[Table]:
    """Yield batches whose bounds depend only on the rows. They are half size, as DuckDB is still running."""
    buffered: list[pa.Table] = []
    length, size = 0, 0.0
    for chunk in filter(len, chunks):
        buffered.append(chunk)
        length += len(chunk)
        min_row_bytes = sum(_LIST_BYTES if pa.types.is_list(t) else 8 for t in chunk.schema.types)
        size += max(chunk.nbytes, min_row_bytes * len(chunk))
        while length and length >= (count := get_partition_rows(2 * size / length, batch_rows)):
            length, size = length - count, size * (1 - count / length)
            yield _pop_rows(buffered, count)
    if length:
        yield _pop_rows(buffered, length)


def _pop_rows(buffered: list[pa.Table], rows: int) -> Table:
    table = pa.concat_tables(buffered)
    buffered[:] = [table.slice(rows)]
    return arrow_tables.from_arrow(table.slice(0, rows))
