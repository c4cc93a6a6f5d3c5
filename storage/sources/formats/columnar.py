"""Base reader for the formats with typed columns: Parquet and Arrow."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa

from foldwise.backends.columnar import table as tables
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError, FoldwiseError
from foldwise.storage.sources import limits
from foldwise.storage.sources.formats.cursor import CursorCache
from foldwise.storage.sources.formats.format import Chunks, ColumnNames, FileSplit, FormatReader
from foldwise.storage.sources.formats.listing import File
from foldwise.storage.sources.inference import arrow_tables, dtype_unification
from foldwise.storage.sources.inference.column_spec import Specs
from foldwise.storage.sources.inference.dtype_unification import TableStats, cast_table

_MIN_FILL_RATIO = 1 / 4000  # the cost of opening a file, as a fraction of a partition


class ColumnarReader(FormatReader[TableStats]):
    _cursors: CursorCache[Table]
    #: The columns that store a pandas index in the first file.
    _index_names: list[str] | None = None

    @abstractmethod
    def load(self, file: File, split: FileSplit, requested: ColumnNames) -> Table:
        """Return the `requested` columns of `split`."""

    def collect_stats(self, chunks: Chunks, excluded: Collection[str]) -> TableStats:
        stats: TableStats = {}
        for file, split in chunks:
            table, position = self.load(file, split, None), _get_position(file, split)
            added = dtype_unification.collect_table_stats(table, file.label, self.config, position)
            stats = self.merge_stats(stats, added)
        return stats

    def merge_stats(self, first: TableStats, later: TableStats) -> TableStats:
        return dtype_unification.merge_stats(first, later)

    def resolve_specs(self, stats: TableStats) -> Specs:
        specs = {n: dtype_unification.resolve_spec(n, stats[n], self.config) for n in stats}
        for name in specs.keys() & (self._index_names or ()):
            note = "pandas index, read only where it is named"
            specs[name] = replace(specs[name], is_index=True, note=note)
        return specs

    def read(self, chunks: Chunks, specs: Specs, stats: TableStats) -> tuple[Table, list[int]]:
        parts = []
        for file, split in chunks:
            table, position = self.load(file, split, tuple(specs)), _get_position(file, split)
            parts.append(cast_table(table, specs, stats, self.config, file.label, position))
        return tables.concatenate(parts), [part.row_count for part in parts]

    def _select_columns(
        self, file: File, schema: pa.Schema, requested: ColumnNames, range_index: Collection[str]
    ) -> list[str]:
        """Return the names of the columns to read. An unnamed pandas index is never read."""
        limits.check_columns(len(schema), file.label)
        if self._index_names is None:
            self._index_names = [*arrow_tables.get_index_names(schema), *range_index]
        prefix = arrow_tables.UNNAMED_INDEX_PREFIX
        names = [name for name in schema.names if not name.startswith(prefix)]
        names += range_index
        if len(unique := set(names)) < len(names):
            raise DataError(f"{file.label} has several columns of one name; rename them.")
        self.check_names(file, unique, requested or ())
        return names if requested is None else list(requested)

    def _create_split(self, index: int, row_count: int, row_bytes: float, *span: Any) -> FileSplit:
        max_rows = limits.get_partition_rows(row_bytes, self.config.options.batch_rows)
        fill_ratio = max(row_count / max_rows, _MIN_FILL_RATIO)
        return FileSplit(index, row_count, int(row_count * row_bytes), fill_ratio, span)


def _get_position(file: File, split: FileSplit) -> str:
    """Return a sort key that orders batches as `pandas.read_parquet` does in a directory."""
    return f"{file.label} {split.index + 1:012}"


@contextmanager
def translate_errors(file: File) -> Iterator[None]:
    """Raise `DataError` for what Arrow and pandas raise on invalid content."""
    try:
        yield
    except MemoryError, FoldwiseError:
        raise
    except (pa.ArrowException, ValueError, LookupError, OverflowError, OSError) as error:
        if isinstance(error, OSError) and (error.errno or not file.is_local):
            raise  # a storage failure, which may be transient
        reason = str(error).partition("\n")[0][:200]
        raise DataError(f"{file.label} cannot be read ({reason}); repair or replace it.") from error


def rebatch_rows(batches: Iterable[pa.RecordBatch], max_rows: int) -> Iterator[pa.Table]:
    """Yield tables of exactly `max_rows` rows, then one with the remaining rows."""
    pending: list[pa.RecordBatch] = []
    row_count = 0
    for batch in batches:
        while row_count + len(batch) >= max_rows:
            pending.append(batch[: max_rows - row_count])
            batch, row_count = batch[max_rows - row_count :], 0
            yield pa.Table.from_batches([pending.pop(0) for _ in range(len(pending))])
        pending.append(batch)
        row_count += len(batch)
    if pending:
        yield pa.Table.from_batches(pending)
