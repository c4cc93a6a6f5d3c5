"""Retrying transient storage errors, and reporting the others without credentials."""

import os
import random
import socket
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext

from foldwise.backends.errors import DataError, FoldwiseError, StoreError
from foldwise.backends.runtime.cancellation import check_cancelled
from foldwise.storage.remote import client_errors
from foldwise.storage.remote.urls import redact_filesystem_logs

_DEFAULT_TIMEOUT_SECONDS = 120
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 10
_CANCELLATION_POLL_SECONDS = 0.1


class StorageAccessError(DataError, OSError):
    """Replaces a client's exception. As an `OSError`, it ends a job regardless of `error_score`."""


class Retry:
    """Retries with exponential backoff for up to `FOLDWISE_STORE_PATIENCE` seconds.

    All threads share one deadline, so cleanup after a timeout fails immediately. The client's
    exception is never raised or chained, because it may contain a credential.
    """

    _subject = "store"

    def __init__(self, label: str) -> None:
        self._label = label
        self._failing_since: float | None = None
        self._failure_message = ""
        self._has_succeeded = self._is_disabled = False
        timeout = os.environ.get("FOLDWISE_STORE_PATIENCE") or _DEFAULT_TIMEOUT_SECONDS
        try:
            self._timeout_seconds = float(timeout)
        except ValueError:
            message = f"FOLDWISE_STORE_PATIENCE must be a number of seconds, got {timeout!r}."
            raise StoreError(message) from None

    def __call__[**P, T](self, action: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Return `action(*args, **kwargs)`."""
        backoff_seconds, first_failure = _INITIAL_BACKOFF_SECONDS, None
        while not (self._is_disabled and self._failing_since):
            try:
                with redact_filesystem_logs() if "://" in self._label else nullcontext():
                    result = action(*args, **kwargs)
            except MemoryError, FoldwiseError:
                raise
            except Exception as error:
                is_retryable = self._is_retryable(error)
                translated_error = self._translate_error(error, is_retryable)
            else:
                self._failing_since, self._has_succeeded = None, True
                return result
            # Outside the handler, so that nothing raised here has the client's error as context.
            now = time.monotonic()
            first_failure = first_failure or self._failing_since or now
            if not is_retryable or now - first_failure >= self._timeout_seconds:
                raise translated_error
            self._failing_since, self._failure_message = first_failure, str(translated_error)
            self._sleep(backoff_seconds * random.SystemRandom().uniform(0.5, 1))
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)
        raise StoreError(self._failure_message)

    def disable_retries(self) -> None:
        """Stop retrying, and send no further request to storage that is currently failing."""
        self._is_disabled = True

    def _sleep(self, seconds: float) -> None:
        if threading.current_thread() is threading.main_thread():  # which receives Ctrl-C
            time.sleep(seconds)
            return
        deadline = time.monotonic() + seconds
        while not self._is_disabled and (remaining_seconds := deadline - time.monotonic()) > 0:
            check_cancelled()
            time.sleep(min(remaining_seconds, _CANCELLATION_POLL_SECONDS))

    def _is_retryable(self, error: Exception) -> bool:
        """A host name that has never resolved is more likely mistyped than unavailable."""
        causes = client_errors.list_causes(error)
        dns_errors = (cause for cause in causes if isinstance(cause, socket.gaierror))
        is_unknown_host = any(cause.errno == socket.EAI_NONAME for cause in dns_errors)
        return client_errors.is_transient(error) and (self._has_succeeded or not is_unknown_host)

    def _translate_error(self, error: Exception, is_retryable: bool) -> Exception:
        reason = client_errors.describe_error(error)
        if not is_retryable:
            return self._translate_permanent_error(error, reason)
        return StoreError(
            f"The {self._subject} at {self._label} does not answer ({reason}). "
            "Once it is back, run the job again to resume it."
        )

    def _translate_permanent_error(self, error: Exception, reason: str) -> Exception:
        if getattr(error, "errno", None) in client_errors.DISK_FULL_ERRNOS:
            return StoreError(
                f"The store at {self._label} is out of space. Free some, for example with "
                "`foldwise store prune`, and run the job again to resume it."
            )
        return StoreError(
            f"The store at {self._label} cannot be used ({reason}). "
            "Check its address and your access to it, or name another with store=."
        )


class DataRetry(Retry):
    """For data, models and outputs. A missing file raises `FileNotFoundError`."""

    _subject = "storage"

    def _translate_permanent_error(self, error: Exception, reason: str) -> Exception:
        if client_errors.is_not_found(error):
            return FileNotFoundError(f"{self._label} does not exist; check the path.")
        if client_errors.is_access_denied(error):
            return StorageAccessError(
                f"Access to {self._label} is denied ({reason}); check the permissions, and that "
                "any credential or URL signature is valid and has not expired."
            )
        return StorageAccessError(
            f"Cannot access {self._label} ({reason}); check the address and the storage options."
        )
