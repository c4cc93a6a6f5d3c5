"""Launches a Prefect server in a child process, without waiting for it."""

import json
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException

from foldwise.flows.orchestration.errors import ServerError
from foldwise.storage.home import get_home_directory, make_private_directory

LOOPBACK = "127.0.0.1"
# Our servers set this response header once a request's events are in the database.
RECORDED_HEADER = "x-foldwise-recorded"
_START_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class Server:
    """The port and the authentication secret of a server that foldwise started."""

    port: int
    secret: str = field(repr=False)

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables that connect a Prefect client to this server."""
        return {"PREFECT_API_URL": f"{self.url}/api", "PREFECT_API_AUTH_STRING": self.secret}


class ServerProcess:
    """A server that exits when this process does, even after a kill.

    With `full`, it also runs the UI and the scheduler; otherwise it only records runs.
    """

    def __init__(self, *, full: bool, port: int = 0, secret: str | None = None) -> None:
        home_directory = get_home_directory().absolute()
        make_private_directory(directory := home_directory / "prefect")
        self.log_path = directory / "server.log"
        self._parent_id = os.getpid()
        inherited = {k: v for k, v in os.environ.items() if not k.upper().startswith("PREFECT_")}
        # The child inherits the bound socket, so no other process can bind the port in between,
        # and an early request waits in the backlog.
        with _listen(port) as listener, self.log_path.open("ab") as log_file:
            self.server = Server(listener.getsockname()[1], secret or secrets.token_hex(32))
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", str(__package__)],
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=log_file,
                bufsize=0,
                pass_fds=[listener.fileno()],
                env=inherited | {"FOLDWISE_HOME": str(home_directory)},
                # Ctrl-C must not reach the server, which still has to record the run's final state.
                start_new_session=True,
            )
            arguments = listener.fileno(), str(directory), full, self._parent_id, self.server.secret
        assert self.process.stdin is not None
        self._stdin = self.process.stdin  # the server exits when this pipe closes
        self._stdin.write(json.dumps(arguments).encode() + b"\n")  # for `__main__.main`

    @property
    def is_alive(self) -> bool:
        return self._parent_id == os.getpid() and self.process.poll() is None

    def wait_until_ready(self) -> Server:
        """Return the server once it responds, or raise ServerError."""
        connection = HTTPConnection(LOOPBACK, self.server.port, timeout=_START_TIMEOUT_SECONDS)
        try:
            with closing(connection):
                connection.request("GET", "/api/health")
                connection.getresponse().read()
        except OSError, HTTPException:
            raise ServerError(
                f"The Prefect server did not start. See {self.log_path}, or pass orchestrate=False."
            ) from None
        return self.server

    def stop(self) -> None:
        if self.is_alive:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
            self.process.kill()
            self.process.wait()
        self._stdin.close()


@contextmanager
def run_local_server(port: int = 0) -> Iterator[Server]:
    """Run a full server on `port`. Jobs use it if its `environment` variables are set."""
    process = ServerProcess(full=True, port=port)
    try:
        yield process.wait_until_ready()
    finally:
        process.stop()


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        raise ServerError(f"Cannot listen on port {port}: {error}. Choose another.") from None
