"""Seekable reading of a remote file, in which every request is retried."""

import errno
import io
import os
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import xxhash
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
lazy import aiohttp

from foldwise.backends.errors import DataError
from foldwise.backends.runtime.cancellation import check_cancelled
from foldwise.storage.remote.filesystems import get_label, is_http, open_filesystem
from foldwise.storage.remote.retry import DataRetry
from foldwise.storage.remote.urls import redact

FILE_CHANGED_MESSAGE = "{} changed while it was being read; run the job again."
_CONTENT_HASH_KEYS = ("ETag", "etag", "generation", "md5Hash", "Content-MD5", "sha", "blob_id")
_TIMESTAMP_KEYS = ("mtime", "LastModified", "last_modified", "Last-Modified", "updated", "created")
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20


class _LocalCopy:
    """A temporary file without a name, so that not even a killed process leaves it behind."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.hash = xxhash.xxh3_128()
        weakref.finalize(self, self.file.close)


# Each job lists its files again, which must not download an unchanged one again.
_local_copies: weakref.WeakValueDictionary[object, _LocalCopy] = weakref.WeakValueDictionary()


class RemoteFile:
    """One version of a file, as described by `info`.

    It is downloaded at once if `info` has no size, and on first need if the server has no ranges.
    `version` is empty if the file system reports nothing that changes with the content.
    """

    def __init__(self, filesystem: AbstractFileSystem, path: str, info: Mapping[str, Any]) -> None:
        self.filesystem, self.path = filesystem, path
        self._label = get_label(filesystem, path)
        self.reset_retry()
        self._local_copy: _LocalCopy | None = None
        self._download_lock = threading.Lock()
        self.version = _get_version(info)
        self.size: int = info.get("size") or 0
        self._snapshot_digest = ""
        # A server that generates its response may answer HEAD with a length of 0.
        if info.get("size") is None or (is_http(filesystem) and not self.size):
            local_copy = self.download()
            self.size = local_copy.file.tell()
            self.version = self._snapshot_digest = local_copy.hash.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        """A Spark executor makes its own download."""
        return vars(self) | {"_local_copy": None, "_download_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _download_lock=threading.Lock())

    @property
    def is_downloaded(self) -> bool:
        return bool(self._snapshot_digest or self._local_copy)

    def reset_retry(self) -> None:
        """Start a new retry deadline, for a new job."""
        self.retry = DataRetry(self._label)

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_RemoteStream(self))

    def check_unchanged(self) -> None:
        """Raise `DataError` if the storage no longer holds this version."""
        if self._snapshot_digest:
            return
        self.filesystem.invalidate_cache(self.path)
        with suppress(FileNotFoundError):
            if _get_version(self.retry(self.filesystem.info, self.path)) == self.version:
                return
        raise DataError(FILE_CHANGED_MESSAGE.format(self._label))

    def download(self) -> _LocalCopy:
        key = (self.filesystem, self.path, self.version or object())
        with self._download_lock:
            local_copy = self._local_copy or _local_copies.get(key)
            local_copy = local_copy or self.retry(self._request_file)
            if self._snapshot_digest not in ("", local_copy.hash.hexdigest()):
                raise DataError(FILE_CHANGED_MESSAGE.format(self._label))
            self._local_copy = _local_copies[key] = local_copy
            return local_copy

    def _request_file(self) -> _LocalCopy:
        options: dict[str, Any] = {}
        if is_http(self.filesystem):
            # Passing any size avoids a HEAD request. aiohttp's default timeout covers the whole
            # response.
            seconds = _TIMEOUT_SECONDS
            timeout = aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)
            options = {"block_size": 0, "size": 1, "timeout": timeout}
        local_copy = _LocalCopy()
        with self.filesystem.open(self.path, "rb", **options) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                check_cancelled()
                local_copy.file.write(chunk)
                local_copy.hash.update(chunk)
        local_copy.file.flush()
        return local_copy


class _RemoteStream(io.RawIOBase):
    """After a failure, opens the file again and continues at the same position."""

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0
        self._stream: IO[bytes] | None = None
        self._has_failed = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        if (position := origins[whence] + offset) < 0:
            raise OSError(errno.EINVAL, f"Cannot seek to offset {offset} with {whence=}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        file = self._file
        if (byte_count := min(len(buffer), file.size - self._position)) <= 0:
            return 0
        data = None if file.is_downloaded else file.retry(self._request_range, byte_count)
        if data is None:
            data = os.pread(file.download().file.fileno(), byte_count, self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        super().close()

    def _request_range(self, byte_count: int) -> bytes | None:
        """Return None if the server does not support range requests."""
        file, over_http = self._file, is_http(self._file.filesystem)
        if self._has_failed:
            file.check_unchanged()  # a replaced file fails with errors that look transient
            self._stream = None
        self._has_failed = True
        if self._stream is None:
            options = {"size": file.size} if over_http else {}
            self._stream = file.filesystem.open(file.path, "rb", **options)
        self._stream.seek(self._position)
        try:
            data = self._stream.read(byte_count)
        except ValueError:
            if over_http:
                return None
            raise
        self._has_failed = False
        return data


def open_url(url: str) -> IO[bytes]:
    """Open one local or remote file for reading. Raises `FileNotFoundError` if it is absent."""
    filesystem, path = open_filesystem(url)
    if isinstance(filesystem, LocalFileSystem):
        return open(path, "rb")
    return RemoteFile(filesystem, path, DataRetry(redact(url))(filesystem.info, path)).open()


def _get_version(info: Mapping[str, Any]) -> str:
    for field in filter(None, map(info.get, _CONTENT_HASH_KEYS + _TIMESTAMP_KEYS)):
        # Azure quotes an ETag in a header, but not in a listing.
        value = field.timestamp() if hasattr(field, "timestamp") else str(field).strip('"')
        return f"{info.get('size')} {value}"
    return ""
