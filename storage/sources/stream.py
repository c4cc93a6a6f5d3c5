"""A source for an iterable of tables, consumed once and spooled to disk for later passes."""

import shutil
import tempfile
import uuid
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from typing import Any, NoReturn

import numpy as np

from foldwise.backends.columnar import table as tables
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError, StoreError
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.sources import frames, limits
from foldwise.storage.sources.inference.column_spec import ReadConfig
from foldwise.storage.sources.inference.dtype_unification import add_table_stats
from foldwise.storage.sources.source import Partition, Source
from foldwise.storage.store.filesystem import LocalBackend
from foldwise.storage.store.store import StoreNamespace

_USED_ERROR = "The iterable was used by an earlier job; make a new one, or write the data to files."
# A second source on a half-used iterator would silently lack the first frames.
_STARTED_ITERATORS: weakref.WeakSet[Iterator[Any]] = weakref.WeakSet()


@dataclass(frozen=True)
class _SpooledBatch:
    namespace: StoreNamespace
    entry: str
    key: str
    location: str
    row_count: int
    size: int


class StreamSource(frames.TypedSource):
    """An iterable of tables or `(X, y)` pairs. The first is consumed at once, for the schema."""

    def __init__(self, data: Iterable[Any], config: ReadConfig) -> None:
        super().__init__(config)
        self._items = enumerate(_register_iterator(iter(data)), 1)
        self._scratch: StoreNamespace | None = None
        self._spooled: list[_SpooledBatch] = []
        self._pending: deque[tuple[frames.InMemoryTable, slice, str]] = deque()
        self._positions: dict[Hashable, int] = {}
        self._has_failed = False
        if not self._fetch_frame():
            raise DataError("The iterable gave no rows; if a job has used it, make a new one.")
        frame, _, location = self._pending[0]
        self.target, self.form = frame.target, frame.form
        self._positions = {name: position for position, name in enumerate(frame.columns)}
        head = frame.take(slice(limits.HEAD_ROWS), tuple(frame.columns))
        self._first_rows = head.take(np.arange(head.row_count))  # a copy, which frees the frame
        self._stats = add_table_stats({}, self._first_rows, location, config)
        self._set_types(self._stats)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A Source that reads an iterable cannot be pickled, because an iterable is consumed "
            "only once. Call read() in the task that runs the job, or write the data to files."
        )

    @property
    def name(self) -> str:
        return "an iterable of tables"

    def attach(self, metadata: StoreNamespace, scratch: StoreNamespace) -> None:
        self._check_spool()
        self._scratch = scratch

    def _check_spool(self) -> None:
        end_batches = self._spooled[:1] + self._spooled[-1:]
        if any(part.namespace.get_parts(part.entry, []) is None for part in end_batches):
            raise DataError(_USED_ERROR)

    def with_recipe(self, recipe: Mapping[str, Any]) -> Source:
        self._check_spool()
        self._config = ReadConfig.from_recipe(self._config.options, recipe)
        # The statistics of a batch depend on the configuration.
        self._stats = add_table_stats({}, self._first_rows, "frame 1", self._config)
        for part in self._spooled:
            table = self._load(part, tuple(self._positions))
            self._stats = add_table_stats(self._stats, table, part.location, self._config)
        self._set_types(self._stats)
        return self

    def head(self) -> Table:
        return self._cast_table(self._first_rows, "frame 1")

    def estimate_rows(self) -> None:
        return None

    def iter_partitions(self) -> Iterator[Partition]:
        min_rows = (self._config.options.batch_rows or 0) / 2
        group: list[_SpooledBatch] = []
        config_key = self._compute_config_key()
        for index in count():
            if index == len(self._spooled) and not self._write_next_slice():
                break
            group.append(self._spooled[index])
            if sum(part.row_count for part in group) > min_rows:
                yield self._create_partition(group, config_key)
                group = []
        if group:
            yield self._create_partition(group, config_key)

    def infer_full_schema(self) -> None:
        while self._write_next_slice():
            pass
        self._set_types(self._stats)

    def _create_partition(self, group: Sequence[_SpooledBatch], config_key: str) -> Partition:
        key = combine_keys(config_key, *(part.key for part in group))
        return Partition(key, partial(self._read, group), sum(part.size for part in group))

    def _read(self, group: Sequence[_SpooledBatch], names: Sequence[Hashable]) -> Table:
        parts = [self._convert_partition(self._load(part, names), part.location) for part in group]
        return tables.concatenate(parts)

    def _load(self, part: _SpooledBatch, names: Sequence[Hashable]) -> Table:
        labels = [str(self._positions[name]) for name in names]
        loaded = part.namespace.get_parts(part.entry, labels)
        if loaded is None:
            raise StoreError("The spooled copy of the iterable is gone; run with a new one.")
        return Table(tuple(loaded[label] for label in labels), tuple(names), part.row_count)

    def _fetch_frame(self) -> bool:
        """Queue the slices of the next non-empty frame, and return whether there is one."""
        if self._has_failed:  # a generator that has raised appears exhausted
            raise DataError("The iterable failed earlier and is incomplete; make a new one.")
        self._has_failed = True
        for number, item in self._items:
            if not frames.is_table(item):
                problem = f"Item {number} of the iterable is a {type(item).__name__}"
                raise DataError(f"{problem}; expected tables or (X, y).")
            frame, location = frames.InMemoryTable(item), f"frame {number}"
            if frame.row_count:
                for name in self._positions and frame.columns.keys() ^ self._positions.keys():
                    verb = "lacks" if name in self._positions else "adds"
                    raise DataError(
                        f"Frame {number} {verb} the column {name!r}; give all frames the same columns."
                    )
                slices = frame.get_slices(self._config.options.batch_rows)
                self._pending.extend((frame, rows, location) for rows in slices)
                break
        self._has_failed = False
        return bool(self._pending)

    def _write_next_slice(self) -> bool:
        """Spool the next slice, and return whether there was one."""
        if not self._pending and not self._fetch_frame():
            return False
        frame, rows, location = self._pending[0]
        table = frame.take(rows, tuple(self._positions))
        namespace, entry = self._scratch or self._temporary_namespace, uuid.uuid4().hex
        namespace.put_parts(entry, {str(i): column for i, column in enumerate(table.columns)})
        self._stats = add_table_stats(self._stats, table, location, self._config)
        key = frame.compute_key(rows)
        batch = _SpooledBatch(namespace, entry, key, location, table.row_count, table.nbytes)
        self._spooled.append(batch)
        self._pending.popleft()
        return True

    @cached_property
    def _temporary_namespace(self) -> StoreNamespace:
        directory = tempfile.mkdtemp(prefix="foldwise-")
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        return StoreNamespace(LocalBackend(directory, directory), "spool")


def _register_iterator(iterator: Iterator[Any]) -> Iterator[Any]:
    """Return `iterator`, or raise DataError if another source has started it."""
    with suppress(TypeError):  # built-in iterators take no weak references
        if iterator in _STARTED_ITERATORS:
            raise DataError(_USED_ERROR)
        _STARTED_ITERATORS.add(iterator)
    return iterator
