"""Schema inference for files: inferred from the first rows, and widened as more are read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any

from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.storage.sources import limits
from foldwise.storage.sources.formats.format import Chunk, Chunks, FormatReader
from foldwise.storage.sources.formats.hive import HivePartitions
from foldwise.storage.sources.formats.listing import File
from foldwise.storage.sources.inference.column_spec import Specs

type StatsByColumn = Mapping[str, Any]  # type statistics by column name
_SAMPLE_FILES = 50


class InferredSchema:
    """Reads rows with the specs inferred so far. They are final once `is_complete` is True."""

    def __init__(self, files: Sequence[File], reader: FormatReader[Any]) -> None:
        self._files, self._reader = files, reader
        self._sample: list[Chunk] = []
        self._sampled_rows = 0.0
        is_complete = self._take_sample()
        self._sample_stats = reader.collect_stats(self._sample, ())
        if not self._sample_stats:
            raise DataError(f"{files[0].label} is empty; check the export that wrote it.")
        self._hive = HivePartitions(files, self._sample_stats, reader.config)
        #: The columns that no further row can change.
        self.final_columns = set(reader.get_final_columns(reader.resolve_specs(self._sample_stats)))
        #: The keys of the fully scanned files, and their statistics.
        self.scan_state: tuple[list[str], StatsByColumn] = ([], {})
        scan_state = ([file.key for file in files], self._sample_stats)
        self.restore_scan(*(scan_state if is_complete else self.scan_state))

    @cached_property
    def head(self) -> Table:
        return self.read(self._sample, tuple(self.specs)).take(slice(limits.HEAD_ROWS))

    @cached_property
    def estimated_rows(self) -> int:
        """The estimated row count of all files."""
        size = sum(file.size for file in self._files)
        sampled_size = sum(file.size for file, _ in self._sample)
        return round(self._sampled_rows * size / max(sampled_size, 1))

    def read(self, group: Chunks, names: Sequence[Any]) -> Table:
        """Return the columns `names` of `group`, or raise TypeMismatchError."""
        file_specs = {name: self.specs[name] for name in names if name not in self._hive.specs}
        table, row_counts = self._reader.read(group, file_specs, self._stats)
        parts = dict(zip(table.names, table.columns, strict=True))
        for name in self._hive.specs.keys() & names:
            parts[name] = self._hive.build_column(name, [file for file, _ in group], row_counts)
        return replace(table, columns=tuple(parts[name] for name in names), names=tuple(names))

    def widen(self, mismatches: Iterable[StatsByColumn]) -> None:
        """Merge the statistics of `mismatches`, the rows that did not fit the current specs."""
        self._set_stats(reduce(self._reader.merge_stats, mismatches, self._drop_final(self._stats)))

    def complete_scan(self, remaining: Iterable[StatsByColumn]) -> None:
        """Merge the statistics of the `remaining` files, which `scan_state` does not include."""
        stats = reduce(self._reader.merge_stats, remaining, self._drop_final(self.scan_state[1]))
        self.restore_scan([file.key for file in self._files], stats)

    def restore_scan(self, keys: list[str], stats: StatsByColumn) -> None:
        """Use the `stats` of the fully scanned files `keys`, unless one of them has changed."""
        current_keys = {file.key for file in self._files}
        if not current_keys.issuperset(keys):
            return
        self.scan_state, self.is_complete = (keys, stats), current_keys == set(keys)
        stats = self._drop_final(stats)
        if not {file.key for file, _ in self._sample}.issubset(keys):
            stats = self._reader.merge_stats(self._drop_final(self._sample_stats), stats)
        self._set_stats(stats)

    def _set_stats(self, stats: StatsByColumn) -> None:
        self._stats = {**self._sample_stats, **stats}
        self.specs: Specs = {**self._reader.resolve_specs(self._stats), **self._hive.specs}
        vars(self).pop("head", None)

    def _drop_final(self, stats: StatsByColumn) -> dict[str, Any]:
        return {name: item for name, item in stats.items() if name not in self.final_columns}

    def _take_sample(self) -> bool:
        """Sample the first rows, and return whether they are all rows of the data set."""
        row_count = 0
        for file in self._files:
            if row_count >= limits.HEAD_ROWS or (row_count and len(self._sample) >= _SAMPLE_FILES):
                return False
            if sample := self._reader.sample_file(file):
                split, total_rows = sample
                self._sample.append((file, split))
                self._sampled_rows += total_rows
                row_count += split.row_count
                if split.row_count < total_rows:
                    return False
        return True
