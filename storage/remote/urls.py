"""Removing credentials and signatures from URLs, in messages and in other libraries' logs."""

import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from foldwise.backends.runtime.process_settings import ReferenceCounted

#: A local path or a URL.
type Location = str | os.PathLike[str]

# After "user:" comes a password, which may contain "/" or "?", unless it is a port, an IPv6
# address or the "::" of a chained URL.
_USER_INFO = re.compile(r"(?<=://)([^/:?\[]*:(?!:|\d+([/?#]|$))[^@]*@([^/?]*@)?|[^/?]*@)")
# Outside HTTP, "?" is also a glob wildcard.
_QUERY = re.compile(r"(?i)(https?://[^?#]*)[?#].*|\?[^/]*=.*", re.DOTALL)
_URL_IN_TEXT = re.compile(r"(?i)(https?)?://\S+")
_FILESYSTEM_PACKAGES = ("fsspec", "s3fs", "gcsfs", "adlfs")


def redact(url: Location) -> str:
    """Return `url` without its user, password and query."""
    url = os.fspath(url)
    return _QUERY.sub(r"\1", _USER_INFO.sub("", url)) if "://" in url else url


def redact_text(text: str) -> str:
    """Apply `redact` to every URL in `text`."""
    return _URL_IN_TEXT.sub(lambda match: redact(match[0]), text)


def remove_password(url: str) -> str:
    """Return the part of `url` that identifies the data, which includes the user and the query."""
    return _USER_INFO.sub(lambda match: re.sub(":.*", "@", match[0]), url)


@ReferenceCounted
@contextmanager
def redact_filesystem_logs() -> Iterator[None]:
    """Redact the records of fsspec and its implementations, which log the URLs they request."""
    with ExitStack() as stack:
        for name, logger in logging.root.manager.loggerDict.copy().items():
            if name.startswith(_FILESYSTEM_PACKAGES) and isinstance(logger, logging.Logger):
                logger.addFilter(_redact_record)
                stack.callback(logger.removeFilter, _redact_record)
        yield


def _redact_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if record.exc_info:
        message += "\n" + "".join(traceback.format_exception(*record.exc_info))
    if (redacted_message := redact_text(message)) != message:
        record.msg, record.args, record.exc_info = redacted_message, (), None
    return True
