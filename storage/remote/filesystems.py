"""Opening fsspec file systems, without credentials in the errors."""

from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.core import split_protocol

from foldwise.backends.errors import DataError
from foldwise.storage.remote.retry import DataRetry
from foldwise.storage.remote.urls import redact

_HTTP_PROTOCOLS = ("http", "https")


def open_filesystem(
    url: str, storage_options: Mapping[str, Any] | None = None
) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of `url`, and the path in it."""
    protocol, label = split_protocol(url)[0], redact(url)
    # fsspec's own HTTP retries would wait for up to three minutes where Ctrl-C cannot end them.
    options = ({"retries": 0} if protocol in _HTTP_PROTOCOLS else {}) | dict(storage_options or {})
    try:
        fsspec.get_filesystem_class(protocol and protocol.partition("::")[0])
    except (ImportError, ValueError) as error:  # its message names only the protocol
        raise DataError(f"Cannot open {label}: {error}.") from None
    filesystem, path = DataRetry(label)(fsspec.url_to_fs, url, **options)
    return filesystem, path


def is_http(filesystem: fsspec.AbstractFileSystem) -> bool:
    return bool(filesystem.protocol == _HTTP_PROTOCOLS)


def get_label(filesystem: fsspec.AbstractFileSystem, path: str) -> str:
    """Return the local path, or the URL without credentials."""
    return redact(filesystem.unstrip_protocol(path)).removeprefix("file://")
