"""Errors in the communication between a job and its Prefect server."""

from foldwise.backends.errors import FoldwiseError
from foldwise.storage.remote.urls import redact_text


class ServerError(FoldwiseError):
    """The Prefect server cannot be started or reached, so the job has not started."""


class RunCancelledError(FoldwiseError):
    """The flow run was cancelled on the server."""


class ServerLostWarning(UserWarning):
    """The job completed, but the server's record of it is incomplete."""


def summarize_error(error: BaseException) -> str:
    """Return a one-line description of `error`, without the URL in an HTTP error's message."""
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code} {response.reason_phrase}"
    return redact_text(str(error)).partition("\n")[0] or type(error).__name__
