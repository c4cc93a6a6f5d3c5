"""Classifying the exceptions of file system clients, which share no base classes."""

import errno
import os
import re
import ssl
from http import HTTPStatus

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_INVALID_REQUEST_ERRNOS = (errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP, errno.ENOSYS)
_PERMANENT_ERRNOS = (*DISK_FULL_ERRNOS, *_INVALID_REQUEST_ERRNOS)
_PATH_ERRORS = (FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)
_PERMANENT_OS_ERRORS = (PermissionError, *_PATH_ERRORS)
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_TRANSIENT_CLASS_NAMES = re.compile(
    "Connection|Timeout|Payload"  # built-in exceptions, aiohttp, requests
    "|HTTPClient|Incomplete|ResponseParser"  # botocore
    "|ChunkedEncoding|^ChecksumError|^TransportError"  # gcsfs, google-auth
    "|^ServiceRequestError|^ServiceResponseError"  # azure-core
)


def is_transient(error: BaseException) -> bool:
    """Whether a retry may succeed. fsspec and adlfs wrap such errors, so every cause counts."""
    causes = list_causes(error)
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
        return False
    return get_http_status(error) in _TRANSIENT_STATUSES or any(map(_has_transient_type, causes))


def is_not_found(error: BaseException) -> bool:
    """Whether the file is absent. fsspec raises FileNotFoundError for any failed HTTP request."""
    if status := get_http_status(error):
        return status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
    is_network_error = any(map(_has_transient_type, list_causes(error)))
    return isinstance(error, FileNotFoundError) and not is_network_error


def is_access_denied(error: BaseException) -> bool:
    # gcsfs reports status 403 only in the message of a plain OSError.
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden: "):
        return True
    return get_http_status(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def get_http_status(error: BaseException) -> int | None:
    """Return the HTTP error status of `error` or of its nearest cause that has one."""
    for cause in list_causes(error):
        # aiohttp, azure-core, and gcsfs, whose code may be a string.
        names = (name for name in ("status", "status_code", "code") if hasattr(cause, name))
        status = getattr(cause, next(names, ""), None)
        if isinstance(response := getattr(cause, "response", None), dict):  # botocore
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if re.fullmatch(r"[45]\d\d", str(status)):
            return int(str(status))
    return None


def describe_error(error: BaseException) -> str:
    """Describe `error` without its message, in which a client may repeat a URL or a key."""
    if status := get_http_status(error):
        return f"HTTP {status}"
    *_, root_cause = causes = list_causes(error)
    if isinstance(root_cause, ssl.SSLError):  # its errno is not the operating system's
        return type(root_cause).__name__
    numbers = (getattr(cause, "errno", None) for cause in reversed(causes))
    number = next(filter(errno.errorcode.__contains__, numbers), None)
    return os.strerror(number) if number else type(root_cause).__name__


def list_causes(error: BaseException | None) -> list[BaseException]:
    """Return `error` and its explicit causes."""
    causes: dict[int, BaseException] = {}
    while error is not None and id(error) not in causes:
        causes[id(error)] = error
        error = error.__cause__
    return list(causes.values())


def _has_transient_type(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno not in _PERMANENT_ERRNOS and not isinstance(error, _PERMANENT_OS_ERRORS)
    return any(_TRANSIENT_CLASS_NAMES.search(base.__name__) for base in type(error).__mro__)
