"""Prefect's settings and client for one job, scoped to the job's context."""

import ssl
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import httpx
import prefect.settings
from prefect.client.orchestration import SyncPrefectClient
from prefect.context import SyncClientContext
from prefect.exceptions import Abort
from prefect.settings import Settings

_SETTINGS = {
    "PREFECT_API_REQUEST_TIMEOUT": 10,
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": False,
}
_MANAGED_SERVER_SETTINGS = {
    # This server has no rate limit and never restarts, so more retries would only delay the job.
    "PREFECT_CLIENT_MAX_RETRIES": 1,
    "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": False,
    "PREFECT_CLIENT_CSRF_SUPPORT_ENABLED": False,
}
# The time that the server has after Ctrl-C to record the run's final state.
INTERRUPT_TIMEOUT_SECONDS = 1.2


class Connection:
    """A Prefect client whose requests fail immediately once `is_aborted` is set."""

    client: SyncPrefectClient
    settings: Settings
    is_aborted = False
    _deadline: float | None = None

    @property
    def is_interrupted(self) -> bool:
        return self._deadline is not None

    def interrupt(self) -> None:
        """Disable retries, and end all requests within `INTERRUPT_TIMEOUT_SECONDS`."""
        self._deadline = self._deadline or time.monotonic() + INTERRUPT_TIMEOUT_SECONDS
        self.settings.client.max_retries = 0

    def apply_deadline(self, request: httpx.Request) -> None:
        """Limit the timeout of `request` after an interrupt. This is an httpx request hook."""
        # Prefect's engine reports a crash while it handles a Ctrl-C that arrived in its own code.
        if isinstance(sys.exception(), KeyboardInterrupt):
            self.interrupt()
        if self._deadline is not None:
            remaining_seconds = self._deadline - time.monotonic()
            request.extensions["timeout"] = httpx.Timeout(remaining_seconds).as_dict()
            self.is_aborted |= remaining_seconds <= 0
        if self.is_aborted:
            raise ConnectionAbortedError("it stopped responding")


@contextmanager
def connect(server_settings: Mapping[str, str], is_managed: bool = False) -> Iterator[Connection]:
    """Connect to the server in `server_settings`. `is_managed` means that foldwise started it."""
    connection = Connection()
    settings: dict[str, Any] = {**_SETTINGS, **server_settings}
    options: dict[str, Any] = {"event_hooks": {"request": [connection.apply_deadline]}}
    if is_managed:
        settings |= _MANAGED_SERVER_SETTINGS
        # An HTTP proxy from the environment must not receive the secret.
        options["trust_env"] = False
        # The server uses HTTP, so skip loading the CA certificates of the default context.
        options["verify"] = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with apply_settings(settings) as connection.settings, SyncClientContext(options) as context:
        connection.client = context.client
        try:
            yield connection
        except Exception, Abort:
            if connection.is_interrupted:  # the failure to report the interrupt has replaced it
                raise KeyboardInterrupt from None
            raise


def apply_settings(settings: Mapping[str, object]) -> AbstractContextManager[Settings]:
    """Override Prefect's settings in this context. Keys are environment variable names."""
    updates = {getattr(prefect.settings, name): value for name, value in settings.items()}
    return prefect.settings.temporary_settings(updates)
