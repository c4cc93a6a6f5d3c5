"""The file operations of a store, on a local disk or through fsspec."""

import errno
import os
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

from foldwise.storage.home import make_private_directory, open_private
from foldwise.storage.remote.client_errors import get_http_status, is_not_found
from foldwise.storage.remote.retry import Retry

type Buffers = Sequence[bytes | memoryview]
TEMP_DIRECTORY = "drafts"
_TIMESTAMP_KEYS = ("LastModified", "mtime", "last_modified", "updated", "created")
# Ranges less than `_MAX_GAP_BYTES` apart are merged into one request of up to `_MAX_REQUEST_BYTES`.
_MAX_GAP_BYTES, _MAX_REQUEST_BYTES = 8_192, 8_000_000
_BUFFER_BYTES = 1 << 17  # so that the short columns of a wide batch share a system call


class ByteRange(NamedTuple):
    """The bytes of a file from `start` up to `end`, or to the end of the file if `end` is None."""

    path: str
    start: int = 0
    end: int | None = None


class FileInfo(NamedTuple):
    path: str
    size: int
    modified: float


class StorageBackend(ABC):
    """File operations on paths relative to `root`. Each is retried, and raises only `StoreError`."""

    def __init__(self, root: str, label: str) -> None:
        self.root, self.label, self.retry = root, label, Retry(label)

    def read(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        """Return the existing bytes of each range, which are empty if the file is missing."""
        return self.retry(self._read, ranges) if ranges else []

    def write(self, files: Mapping[str, Buffers]) -> None:
        """Write each of `files` atomically."""
        if files:
            self.retry(self._write, files)

    def remove(self, paths: Sequence[str]) -> None:
        if paths:
            self.retry(self._remove, paths)

    def clear(self, directory: str) -> None:
        self.retry(self._clear, directory)

    def list_files(self, directory: str) -> list[FileInfo]:
        """List the files in `directory` recursively."""
        return self.retry(lambda: list(self._iter_files(directory)))

    @abstractmethod
    def _read(self, ranges: Sequence[ByteRange]) -> list[bytes]: ...

    @abstractmethod
    def _write(self, files: Mapping[str, Buffers]) -> None: ...

    @abstractmethod
    def _remove(self, paths: Sequence[str]) -> None: ...

    @abstractmethod
    def _clear(self, directory: str) -> None: ...

    @abstractmethod
    def _iter_files(self, directory: str) -> Iterator[FileInfo]: ...

    def _resolve(self, path: str) -> str:
        return f"{self.root}/{path}"


class LocalBackend(StorageBackend):
    """Local files that only their owner can open. Entry checksums make `fsync` unnecessary."""

    def _read(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        groups = groupby(ranges, lambda byte_range: byte_range.path)
        return [data for path, group in groups for data in self._read_file(path, list(group))]

    def _read_file(self, path: str, ranges: Sequence[ByteRange]) -> list[bytes]:
        try:
            with open(self._resolve(path), "rb", _BUFFER_BYTES) as file:
                size, results = os.fstat(file.fileno()).st_size, []
                for _, start, end in ranges:
                    start = file.seek(min(start, size))
                    results.append(file.read((size if end is None else min(end, size)) - start))
                return results
        except FileNotFoundError:
            self._require_root()
            return [b""] * len(ranges)

    def _write(self, files: Mapping[str, Buffers]) -> None:
        for path, buffers in files.items():
            target = self._resolve(path)
            temp_path = f"{os.path.dirname(target)}/{TEMP_DIRECTORY}/{uuid.uuid4().hex}"
            try:
                if not os.path.isdir(os.path.dirname(temp_path)):
                    self._require_root()
                    make_private_directory(Path(temp_path).parent)
                with open(temp_path, "xb", _BUFFER_BYTES, opener=open_private) as file:
                    file.writelines(buffers)
                os.replace(temp_path, target)
            except BaseException as error:
                with suppress(OSError):
                    os.remove(temp_path)
                # Another job has removed the directory, possibly just after a third job created it.
                cleared = isinstance(error, FileExistsError) and not os.path.isfile(error.filename)
                if cleared or isinstance(error, FileNotFoundError):
                    raise OSError(errno.ESTALE, "The directory was removed") from error
                raise

    def _remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            with suppress(FileNotFoundError):
                os.remove(self._resolve(path))

    def _clear(self, directory: str) -> None:
        shutil.rmtree(self._resolve(directory), ignore_errors=True)

    def _iter_files(self, directory: str) -> Iterator[FileInfo]:
        """Do not follow symbolic links, whose targets do not belong to the store."""
        with suppress(FileNotFoundError), os.scandir(self._resolve(directory)) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from self._iter_files(f"{directory}/{entry.name}")
                else:
                    with suppress(FileNotFoundError):
                        status = entry.stat(follow_symlinks=False)
                        yield FileInfo(f"{directory}/{entry.name}", status.st_size, status.st_mtime)

    def _require_root(self) -> None:
        """Raise if `root` is missing, so that an unmounted disk is neither read as empty nor written."""
        if not os.path.isdir(self.root):
            raise OSError(errno.ENODEV, "The store's directory is missing")


class RemoteBackend(StorageBackend):
    """An object store. The requests of one operation are sent concurrently."""

    def __init__(self, filesystem: fsspec.AbstractFileSystem, root: str, label: str) -> None:
        super().__init__(root, label)
        self._filesystem = filesystem

    def _read(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        groups = _group_adjacent(ranges)
        paths = [self._resolve(group[0].path) for group in groups]
        starts = [group[0].start for group in groups]
        # With a start of 0 instead of None, s3fs does not request the file size.
        responses = self._filesystem.cat_ranges(paths, starts, [group[-1].end for group in groups])
        results = []
        for group, base, data in zip(groups, starts, map(_unwrap_response, responses), strict=True):
            results += [data[start - base : end and end - base] for _, start, end in group]
        return results

    def _write(self, files: Mapping[str, Buffers]) -> None:
        contents = {self._resolve(path): b"".join(buffers) for path, buffers in files.items()}
        if not self._filesystem.async_impl:  # SFTP and similar protocols have real directories
            for directory in {path.rpartition("/")[0] for path in contents}:
                self._filesystem.makedirs(directory, exist_ok=True)
        self._filesystem.pipe(contents)

    def _remove(self, paths: Sequence[str]) -> None:
        if self._filesystem.async_impl and len(paths) > 1:
            with suppress(FileNotFoundError):
                self._filesystem.rm(list(map(self._resolve, paths)))
                return
        for path in paths:
            with suppress(FileNotFoundError):
                self._filesystem.rm_file(self._resolve(path))

    def _clear(self, directory: str) -> None:
        self._remove([file.path for file in self._iter_files(directory)])
        if not self._filesystem.async_impl:
            with suppress(OSError):
                self._filesystem.rm(self._resolve(directory), recursive=True)

    def _iter_files(self, directory: str) -> Iterator[FileInfo]:
        self._filesystem.invalidate_cache(self._resolve(directory))
        for path, info in self._filesystem.find(self._resolve(directory), detail=True).items():
            timestamp = next(filter(None, map(info.get, _TIMESTAMP_KEYS)), None)
            relative_path = path.removeprefix(self._resolve(""))
            yield FileInfo(relative_path, info["size"], _to_epoch_seconds(timestamp))


def _group_adjacent(ranges: Sequence[ByteRange]) -> list[list[ByteRange]]:
    """Group consecutive ranges of one file that can be fetched with one request."""
    groups: list[list[ByteRange]] = []
    for current in ranges:
        last = groups[-1][-1] if groups else ByteRange("")
        is_near = last.end and 0 <= current.start - last.end < _MAX_GAP_BYTES
        is_adjacent = is_near and current.path == last.path
        if is_adjacent and current.end and current.end - groups[-1][0].start < _MAX_REQUEST_BYTES:
            groups[-1].append(current)
        else:
            groups.append([current])
    return groups


def _unwrap_response(response: bytes | Exception) -> bytes:
    if not isinstance(response, Exception):
        return response
    is_past_end = get_http_status(response) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
    if is_past_end or getattr(response, "errno", None) == errno.EINVAL or is_not_found(response):
        return b""
    raise response


def _to_epoch_seconds(timestamp: Any) -> float:
    """Convert `timestamp`. An unknown one becomes infinity, so that the file is never collected."""
    if hasattr(timestamp, "timestamp"):
        return float(timestamp.timestamp())
    return float(timestamp) if isinstance(timestamp, int | float) else float("inf")
