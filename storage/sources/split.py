"""One side of a train-test split, which selects its rows from another source as they are read."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from foldwise.backends.columnar import table as tables
from foldwise.backends.columnar.hashing import hash_rows
from foldwise.backends.columnar.schema import Schema
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.sources import limits
from foldwise.storage.sources.source import Partition, PartitionReader, SchemaChangedError, Source
from foldwise.storage.store.store import StoreNamespace


@dataclass(frozen=True)
class HashedSplit:
    """The test rows are those whose group, or else whose position, has a hash below `fraction`."""

    fraction: float
    seed: int
    groups: Hashable | None = None

    def iter_partitions(self, source: Source, is_test: bool) -> Iterator[Partition]:
        for index, partition in enumerate(source.iter_partitions()):
            pieces = partition.pieces or ((str(index), partition.read),)
            if self.groups is not None:
                pieces = (("", partition.read),)
            key = combine_keys(partition.key, self, is_test, [name for name, _ in pieces])
            selected = [
                (name, partial(self._read_piece, is_test, name, read)) for name, read in pieces
            ]
            yield replace(partition, key=key, read=partial(_read_pieces, selected), pieces=selected)

    def estimate_test_rows(self, row_count: int) -> int:
        return round(self.fraction * row_count)

    def _read_piece(
        self, is_test: bool, piece: str, read: PartitionReader, names: Sequence[Hashable]
    ) -> Table:
        table = read(list(dict.fromkeys([*names, *[self.groups] * (self.groups is not None)])))
        values = np.arange(table.row_count) if self.groups is None else table[self.groups]
        # The name of the class keeps these hashes independent of those of HashedKFold.
        seed = int(combine_keys(type(self).__name__, self.seed, piece), 16) % 2**63
        mask = hash_rows([values], seed) < self.fraction * 2.0**64
        return table.select(names).take(np.flatnonzero(mask == is_test))


@dataclass(frozen=True)
class OrderedSplit:
    """The test rows are the last ones: a fraction or a number, as `test_size` is a float or an int."""

    test_size: float
    #: The row count of each partition by its key, which both sides share.
    row_counts: dict[str, int] = field(default_factory=dict, repr=False, compare=False)

    def iter_partitions(self, source: Source, is_test: bool) -> Iterator[Partition]:
        partitions = []
        for partition in source.iter_partitions():
            if partition.key not in self.row_counts:
                self.row_counts[partition.key] = partition.read([]).row_count
            partitions.append(
                (replace(partition, buffered_bytes=0, pieces=()), self.row_counts[partition.key])
            )
        row_count = sum(count for _, count in partitions)
        if (boundary := row_count - self.estimate_test_rows(row_count)) <= 0:
            raise DataError(
                f"test_size={self.test_size} leaves none of the {row_count:,} rows for training."
            )
        for partition, count in partitions:
            rows = range(count)[max(boundary, 0) :] if is_test else range(count)[: max(boundary, 0)]
            boundary -= count
            if rows:
                read = partial(_read_range, partition.read, slice(rows.start, rows.stop))
                yield replace(partition, key=combine_keys(partition.key, rows), read=read)

    def estimate_test_rows(self, row_count: int) -> int:
        is_count = isinstance(self.test_size, int)
        return int(self.test_size if is_count else np.ceil(self.test_size * row_count))


class SplitSource(Source):
    """The test rows of `source` under `split` if `is_test`, and otherwise the other rows."""

    def __init__(self, source: Source, split: HashedSplit | OrderedSplit, is_test: bool) -> None:
        self.source, self._split, self._is_test = source, split, is_test
        self.target, self.form, self.reads_files = source.target, source.form, source.reads_files
        self._head: tuple[Schema, Table] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_head": None}

    @property
    def name(self) -> str:
        return f"the {'test' if self._is_test else 'training'} rows of {self.source.name}"

    @property
    def identity(self) -> str:
        return combine_keys(self.source.identity, self._split, self._is_test)

    @property
    def schema(self) -> Schema:
        return self.source.schema

    def head(self) -> Table:
        while self._head is None or self._head[0] != self.schema:
            try:
                self._head = self.schema, self._read_head()
            except SchemaChangedError:
                self.source.widen_schema(1)
        return self._head[1]

    def estimate_rows(self) -> int | None:
        row_count = self.source.estimate_rows() or 0
        test_count = min(self._split.estimate_test_rows(row_count), row_count)
        return test_count if self._is_test else row_count - test_count

    def iter_partitions(self) -> Iterator[Partition]:
        return self._split.iter_partitions(self.source, self._is_test)

    def attach(self, metadata: StoreNamespace, scratch: StoreNamespace) -> None:
        self.source.attach(metadata, scratch)
        self._head = None  # the data may have changed
        self.head()  # now, since it may widen the schema

    def set_read_limits(self, worker_count: int, memory_limit: int) -> None:
        self.source.set_read_limits(worker_count, memory_limit)

    def infer_full_schema(self) -> None:
        self.source.infer_full_schema()

    def widen_schema(self, worker_count: int) -> None:
        self.source.widen_schema(worker_count)

    def discover_columns(self) -> bool:
        return self.source.discover_columns()

    def describe_files(self) -> list[dict[str, Any]]:
        return self.source.describe_files()

    def recipe(self) -> dict[str, Any]:
        return self.source.recipe()

    def with_recipe(self, recipe: Mapping[str, Any]) -> Source:
        """Empty rows are read as before, since they determine the positions of the others."""
        options = {
            name: value for name, value in recipe.get("options", {}).items() if name != "empty_rows"
        }
        return SplitSource(
            self.source.with_recipe({**recipe, "options": options}), self._split, self._is_test
        )

    def _read_head(self) -> Table:
        """Return the first rows. A column that cannot be parsed keeps the values of the source's head."""
        template, invalid_names = self.source.head(), self.schema.invalid_names
        names = [name for name in template.names if name not in invalid_names]
        parts = (partition.read(names) for partition in self.iter_partitions())
        if (rows := next((part for part in parts if part.row_count), None)) is None:
            return template.take(slice(0))
        indices = np.arange(min(rows.row_count, limits.HEAD_ROWS))
        rows, filler = rows.take(indices).compact(), template.take(indices % template.row_count)
        values = ((filler if name in invalid_names else rows)[name] for name in template.names)
        return replace(filler, columns=tuple(values))


def _read_pieces(pieces: Sequence[tuple[str, PartitionReader]], names: Sequence[Hashable]) -> Table:
    return tables.concatenate([read(names) for _, read in pieces])


def _read_range(read: PartitionReader, rows: slice, names: Sequence[Hashable]) -> Table:
    return read(names).take(rows)
