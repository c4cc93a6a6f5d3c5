"""Atomic file replacement on any fsspec file system."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import NamedTemporaryFile
from typing import IO

from fsspec.core import split_protocol, strip_protocol
from fsspec.implementations.local import LocalFileSystem

from foldwise.backends.errors import DataError
from foldwise.storage.remote.filesystems import open_filesystem
from foldwise.storage.remote.retry import DataRetry
from foldwise.storage.remote.urls import Location, redact
from foldwise.storage.sources.source import Source


@contextmanager
def open_atomic(url: Location) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `url` if the block ends without an exception."""
    filesystem, path = open_filesystem(os.fspath(url))
    if not isinstance(filesystem, LocalFileSystem):
        # Write locally first, because closing a remote file after an error would publish partial
        # content.
        with NamedTemporaryFile() as temp_file:
            yield temp_file
            temp_file.flush()
            DataRetry(redact(url))(filesystem.put_file, temp_file.name, path)
        return
    path = os.path.realpath(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise DataError(f"Cannot write to {url}, which is a directory or a device; name a file.")
    # The leading dot hides the file from listings.
    temp_path = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.draft")
    try:
        with _create_file(temp_path, url) as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temp_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temp_path, path)
    finally:
        with suppress(OSError):
            os.remove(temp_path)


def _create_file(path: str, url: Location) -> IO[bytes]:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return open(path, "xb")
    except OSError as error:
        raise DataError(f"Cannot write to {url}: {error.strerror}; choose another path.") from None


def check_no_overlap(url: Location, source: Source) -> None:
    """Raise `DataError` if writing to `url` would replace a file of `source`."""
    prefix = f"{_canonicalize(os.fspath(url))}/"
    if any(f"{_canonicalize(file['url'])}/".startswith(prefix) for file in source.describe_files()):
        raise DataError(f"Writing {redact(url)} would replace the data; name another file.")


def _canonicalize(url: str) -> str:
    is_local = split_protocol(url)[0] in (None, *LocalFileSystem.protocol)
    return os.path.realpath(strip_protocol(url)) if is_local else redact(url).rstrip("/")
