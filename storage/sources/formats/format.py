"""The interface of a file format reader, and the grouping of file splits into partitions."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import xxhash

from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.storage.serialization.codec import register_dataclass
from foldwise.storage.sources.formats.cursor import MAX_WINDOW_SIZE, CursorCache
from foldwise.storage.sources.formats.listing import File
from foldwise.storage.sources.inference.column_spec import ReadConfig, Specs


@register_dataclass
@dataclass(frozen=True)
class FileSplit:
    """The `index`-th row range of a file. The meaning of `span` depends on the format.

    `size` estimates the decoded bytes, and `fill_ratio` is the fraction of a partition that it
    fills.
    """

    index: int
    row_count: int
    size: int
    fill_ratio: float
    span: tuple[Any, ...] = ()


type Chunk = tuple[File, FileSplit]
type Chunks = Sequence[Chunk]  # the chunks of one partition
type ColumnNames = tuple[str, ...] | None  # None selects all columns
SAMPLE_INDEX = -1  # the `FileSplit.index` of a file's first rows


class FormatReader[Stats](ABC):
    """Reads the files of one data set. `Stats` is the type of its statistics by column.

    All methods except `split_file` and `sample_file` may run on several threads.
    """

    #: Whether the sample has all columns. JSON Lines can add a key in any row.
    has_fixed_columns = True

    def __init__(self, config: ReadConfig) -> None:
        self.config = config
        #: The bytes that an open file may use, excluding the rows that it returns.
        self.memory_limit = 128_000_000
        self._cursors: CursorCache[Any] = CursorCache()
        self._first_file: tuple[File, Collection[str]] | None = None

    @abstractmethod
    def sample_file(self, file: File) -> tuple[FileSplit, float] | None:
        """Return the split of the first rows and the estimated row count; None without columns."""

    @abstractmethod
    def split_file(self, file: File) -> Iterator[FileSplit]:
        """Yield the splits of all rows of `file`. Their bounds depend only on its content."""

    @abstractmethod
    def collect_stats(self, chunks: Chunks, excluded: Collection[str]) -> Stats:
        """Return the type statistics of each column of `chunks`, except the `excluded` ones."""

    @abstractmethod
    def merge_stats(self, first: Stats, later: Stats) -> Stats:
        """Return the statistics of two consecutive row ranges."""

    @abstractmethod
    def resolve_specs(self, stats: Stats) -> Specs:
        """Return the spec of each column of `stats`."""

    @abstractmethod
    def read(self, chunks: Chunks, specs: Specs, stats: Stats) -> tuple[Table, list[int]]:
        """Return the columns of `specs` and each chunk's row count, or raise TypeMismatchError."""

    def set_read_limits(self, worker_count: int, memory_limit: int) -> None:
        self.memory_limit = memory_limit
        self._cursors.window_size = min(max(worker_count, 2) + 2, MAX_WINDOW_SIZE)

    def use_single_reader(self) -> AbstractContextManager[None]:
        """Return a context in which one thread reads a few chunks, and skipped ones are dropped."""
        return self._cursors.use_single_reader()

    def is_expensive(self, file: File) -> bool:
        """Return whether reading `file` again is slower than loading a spilled batch."""
        return True

    def get_buffered_bytes(self, file: File, split: FileSplit) -> int:
        """Return the bytes of `split` that stay in memory until its first read."""
        return 0

    def get_final_columns(self, specs: Specs) -> list[str]:
        """Return the columns whose spec no further row can change."""
        return []

    def check_names(self, file: File, names: Collection[str], requested: Iterable[str]) -> None:
        """Raise DataError if `names` lacks a requested column, or has one the first file lacks."""
        first_file, first_names = self._first_file = self._first_file or (file, frozenset(names))
        mismatches = [(file, first_file, name) for name in requested if name not in names]
        if not self.config.trained_specs:
            mismatches += [(first_file, file, name) for name in names if name not in first_names]
        for incomplete, other, name in mismatches:
            raise DataError(
                f"{incomplete.label} lacks the column {name!r}, which {other.label} has; "
                "give the files the same columns, or leave one out."
            )


def group_chunks(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Yield small files in groups, and every other chunk in a group of its own.

    A group ends at a file whose name hashes below a threshold proportional to its size, so a new
    file changes the group that it joins and rarely the next one.
    """
    group: list[Chunk] = []
    fill_ratio = 0.0
    for file, split in chunks:
        is_standalone = split.index > 0 or split.fill_ratio > 1 / 4
        if group and (is_standalone or fill_ratio + split.fill_ratio > 1):
            yield group
            group, fill_ratio = [], 0.0
        group.append((file, split))
        fill_ratio += split.fill_ratio
        name = file.label.rpartition("/")[2] + "".join(file.partition_values.values())
        threshold = 2 * split.fill_ratio * 2**32
        if is_standalone or xxhash.xxh32_intdigest(ascii(name).encode()) < threshold:
            yield group
            group, fill_ratio = [], 0.0
    if group:
        yield group
