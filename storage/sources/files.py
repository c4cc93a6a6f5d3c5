"""A data set of files in one format, listed for each job and checked for changes when read."""

import re
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from fsspec.implementations.local import make_path_posix

from foldwise.backends.columnar.schema import Schema
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.backends.runtime.thread_pool import create_thread_pool
from foldwise.storage.hashing.keys import combine_keys, get_environment_key
from foldwise.storage.remote.urls import redact, remove_password
from foldwise.storage.sources.formats.detection import create_reader
from foldwise.storage.sources.formats.format import Chunk, Chunks, FileSplit, group_chunks
from foldwise.storage.sources.formats.listing import File, list_files
from foldwise.storage.sources.inference import numbers
from foldwise.storage.sources.inference.column_spec import ReadConfig, TypeMismatchError
from foldwise.storage.sources.schema_inference import InferredSchema, StatsByColumn
from foldwise.storage.sources.source import Partition, SchemaChangedError, Source
from foldwise.storage.store.store import StoreNamespace

_MAX_WIDENINGS = 5
_URL = re.compile("://|::|^data:")


class FileSource(Source):
    """Paths, globs, directories and URLs, which are listed again at the start of each job."""

    reads_files = True

    def __init__(self, paths: Sequence[str], config: ReadConfig, name: str = "") -> None:
        other_count = len(paths) - 1
        self._name = name or redact(paths[0]) + f" and {other_count} more" * bool(other_count)
        self._config = config
        # Absolute, so that a job or another process finds the same files in any working directory.
        self._urls = [url if _URL.search(url) else make_path_posix(url) for url in paths]
        self._file_set = _FileSet(list_files(self._urls, self._config), config)
        self._metadata: StoreNamespace | None = None
        if not self._file_set.inferred.specs.keys() >= set(map(str, config.options.dtypes or ())):
            self.discover_columns()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the URLs, to be listed again, and the file keys, so that a hash tracks the data."""
        file_keys = [file.key for file in self._file_set.files]
        state = (self._file_set.inferred.scan_state, file_keys)
        return FileSource, (self._urls, self._config, self._name), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._file_set.inferred.restore_scan(*state[0])

    @property
    def name(self) -> str:
        return self._name

    @property
    def identity(self) -> str:
        return self._get_metadata_key("identity")

    @property
    def schema(self) -> Schema:
        return self._config.build_schema(self._file_set.inferred.specs)

    def attach(self, metadata: StoreNamespace, scratch: StoreNamespace) -> None:
        files = list_files(self._urls, self._config)
        if [file.key for file in files] != [file.key for file in self._file_set.files]:
            self._file_set = _FileSet(files, self._config)
        for remote_file in filter(None, (file.remote for file in self._file_set.files)):
            remote_file.reset_retry()
        self._metadata = metadata
        self._file_set.splits |= metadata.get(self._get_metadata_key("splits")) or {}
        if scan_state := metadata.get(self._get_metadata_key("types")):
            self._file_set.inferred.restore_scan(*scan_state)

    def set_read_limits(self, worker_count: int, memory_limit: int) -> None:
        self._file_set.reader.set_read_limits(worker_count, memory_limit)

    def with_recipe(self, recipe: Mapping[str, Any]) -> Source:
        config = ReadConfig.from_recipe(self._config.options, recipe)
        return FileSource(self._urls, config, self._name)

    def describe_files(self) -> list[dict[str, Any]]:
        files = self._file_set.files
        return [{"url": file.label, "size": file.size, "fingerprint": file.key} for file in files]

    def recipe(self) -> dict[str, Any]:
        return self._config.build_recipe(self._file_set.inferred.specs)

    def head(self) -> Table:
        return self._file_set.inferred.head

    def estimate_rows(self) -> int:
        return self._file_set.inferred.estimated_rows

    def iter_partitions(self) -> Iterator[Partition]:
        file_set, cached_count = self._file_set, len(self._file_set.splits)
        # The engine adds the dtypes to the key; these fields also affect the values.
        default_formats = (numbers.DEFAULT_FORMAT, numbers.DIGITS, numbers.POINT)
        parse_settings = {}
        for name, spec in file_set.inferred.specs.items():
            settings = (spec.unit, bool(spec.deferred_error), spec.categories)
            if spec.format not in default_formats or any(settings):
                parse_settings[name] = (spec.format, *settings, spec.ordered)
        config_key = combine_keys(self._config.key, parse_settings)
        try:
            for group in group_chunks(file_set.iter_chunks(file_set.files)):
                split_keys = ((file.key, split.index, split.span) for file, split in group)
                key, read = combine_keys(config_key, *split_keys), partial(file_set.read, group)
                size = sum(split.size for _, split in group)
                buffered_bytes = sum(file_set.reader.get_buffered_bytes(*chunk) for chunk in group)
                is_expensive = file_set.reader.is_expensive(group[0][0])
                pieces = [(_name_chunk(item), partial(file_set.read, [item])) for item in group]
                yield Partition(key, read, size, buffered_bytes, is_expensive, pieces)
        finally:
            if len(file_set.splits) > cached_count:
                self._save_splits()

    def widen_schema(self, worker_count: int) -> None:
        if not self._file_set.widen_schema():
            self.infer_full_schema(worker_count)

    def infer_full_schema(self, worker_count: int = 1) -> None:
        self._file_set.infer_full_schema(worker_count)
        self._save_splits()
        if self._metadata:
            self._metadata.put(self._get_metadata_key("types"), self._file_set.inferred.scan_state)

    def discover_columns(self) -> bool:
        if self._file_set.reader.has_fixed_columns or self._file_set.inferred.is_complete:
            return False
        column_count = len(self._file_set.inferred.specs)
        self.infer_full_schema()
        return len(self._file_set.inferred.specs) > column_count

    def _save_splits(self) -> None:
        if self._metadata:
            splits, keys = self._file_set.splits, (file.key for file in self._file_set.files)
            current_splits = {key: splits[key] for key in keys if key in splits}
            self._metadata.put(self._get_metadata_key("splits"), current_splits)

    def _get_metadata_key(self, subject: str) -> str:
        urls = list(map(remove_password, self._urls))
        return combine_keys(subject, urls, self._config.key, get_environment_key())


class _FileSet:
    """The files of one listing, with their splits, inferred schema and cost of inference so far."""

    def __init__(self, files: list[File], config: ReadConfig) -> None:
        self.files, self.reader = files, create_reader(files, config)
        self.inferred = InferredSchema(files, self.reader)
        self.splits: dict[str, list[FileSplit]] = {}
        self._mismatched_groups: list[Chunks] = []
        self._rows_read = self._widenings = 0

    def iter_chunks(self, files: Iterable[File]) -> Iterator[Chunk]:
        for file in files:
            if file.key in self.splits:
                yield from ((file, split) for split in self.splits[file.key])
                continue
            splits = []
            for split in self.reader.split_file(file):
                splits.append(split)
                yield file, split
            if any(split.span for split in splits):  # splits without a span are free to recompute
                file.check_unchanged()
                self.splits[file.key] = splits

    def read(self, group: Chunks, names: Sequence[Hashable]) -> Table:
        inferred = self.inferred
        with _require_unchanged(group):
            for error in filter(None, (inferred.specs[name].deferred_error for name in names)):
                raise DataError(error) if inferred.is_complete else SchemaChangedError
            self._rows_read += sum(split.row_count for _, split in group)
            try:
                return inferred.read(group, names)
            except TypeMismatchError:
                if inferred.is_complete:
                    raise DataError(
                        f"{group[0][0].label} has a value that does not fit its column's type; "
                        f"pass the type of one of {list(names)[:10]} in dtypes."
                    ) from None
                self._mismatched_groups.append(group)
                raise SchemaChangedError from None

    def widen_schema(self) -> bool:
        """Widen the schema to fit the mismatched rows, and return whether that was done.

        Return False once the restarts have cost about one pass, when a full scan is cheaper.
        """
        groups, self._mismatched_groups = self._mismatched_groups, []
        self._widenings += 1
        exceeds_one_pass = self._rows_read > self.inferred.estimated_rows
        if not groups or self._widenings > _MAX_WIDENINGS or exceeds_one_pass:
            return False
        groups.sort(key=lambda group: group[0][1].index)  # rewinding a stream is expensive
        with self.reader.use_single_reader():
            self.inferred.widen(map(self._collect_stats, groups))
        return True

    def infer_full_schema(self, worker_count: int) -> None:
        scanned_keys = set(self.inferred.scan_state[0])
        chunks = self.iter_chunks(file for file in self.files if file.key not in scanned_keys)
        cancellation = threading.Event()
        pool = create_thread_pool(worker_count, cancellation)
        try:
            # Without `buffersize`, the text of all groups would be in memory at once.
            stats = pool.map(self._collect_stats, group_chunks(chunks), buffersize=worker_count)
            self.inferred.complete_scan(stats)
        finally:
            cancellation.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _collect_stats(self, group: Chunks) -> StatsByColumn:
        with _require_unchanged(group):
            stats: StatsByColumn = self.reader.collect_stats(group, self.inferred.final_columns)
        return stats


def _name_chunk(chunk: Chunk) -> str:
    """Return a name that is the same wherever the data set is stored."""
    file, split = chunk
    return repr((file.label.rpartition("/")[2], dict(file.partition_values), split.index))


@contextmanager
def _require_unchanged(group: Chunks) -> Iterator[None]:
    """Raise DataError if a file of `group` has changed, in place of any result or other error."""

    def check_files() -> None:
        for file, _ in group:
            file.check_unchanged()

    try:
        yield
    except Exception:  # not an interrupt, which must not wait for the storage
        check_files()
        raise
    check_files()
