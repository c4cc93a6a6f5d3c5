"""Columns from Hive partition directories, such as year=2024/month=1."""

from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.columns import Column
from foldwise.backends.errors import DataError
from foldwise.storage.sources.formats.listing import File
from foldwise.storage.sources.inference import converters, type_resolution
from foldwise.storage.sources.inference.column_spec import ReadConfig
from foldwise.storage.sources.inference.column_statistics import collect_stats

_NULL = "__HIVE_DEFAULT_PARTITION__"


class HivePartitions:
    """The partition columns but the `excluded`. The listing has all values, so the specs are final."""

    def __init__(self, files: Sequence[File], excluded: Container[str], config: ReadConfig) -> None:
        all_names = dict.fromkeys(name for file in files for name in file.partition_values)
        names = [name for name in all_names if name not in excluded]
        for name in names:
            for file in (file for file in files if name not in file.partition_values):
                raise DataError(
                    f"{file.label} lacks the column {name!r}; move it to a {name}= directory."
                )
        self._file_indices = {file.key: index for index, file in enumerate(files)}
        missing = (_NULL, *config.missing)
        options = replace(config.options, missing=missing)
        texts = {name: pa.array([file.partition_values[name] for file in files]) for name in names}
        stats = {}
        for name, values in texts.items():
            requested = config.get_requested_spec(name)
            stats[name] = collect_stats(values, lambda row: files[row].label, options, requested)
        self.specs = type_resolution.resolve_specs(stats, config)
        self._values = {n: converters.parse_column(texts[n], self.specs[n], missing) for n in names}

    def build_column(self, name: str, files: Sequence[File], row_counts: Sequence[int]) -> Column:
        indices = np.array([self._file_indices[file.key] for file in files])
        return columns.take(self._values[name], np.repeat(indices, row_counts))
