"""The server of `foldwise ui`, and its discovery by the user's jobs and browser."""

import sys
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from foldwise.flows.orchestration.errors import ServerError
from foldwise.flows.orchestration.server.process import Server, ServerProcess
from foldwise.storage.home import get_home_directory, get_secret, open_private

# File names in the foldwise home directory.
_SECRET, _LOCK, _PORT, _LOGIN_PAGE = "ui-secret", "ui.lock", "ui-port", "ui.html"


def serve_ui(port: int = 4200, *, browse: bool = False) -> None:
    """Serve Prefect's UI on `port` until Ctrl-C, and open it in a browser if `browse`.

    While it runs, this user's jobs on this machine report to it.
    """
    with suppress(KeyboardInterrupt), run_ui_server(port) as process:
        if browse:
            webbrowser.open(_get_path(_LOGIN_PAGE).as_uri())
        process.process.wait()
        raise ServerError(f"The Prefect server stopped. See {process.log_path}")


@contextmanager
def run_ui_server(port: int) -> Iterator[ServerProcess]:
    """Run a full server on `port`, which `find_ui_server` returns until the block exits."""
    port_path, login_path = _get_path(_PORT), _get_path(_LOGIN_PAGE)
    try:
        # `find_ui_server` briefly holds the lock too.
        lock = FileLock(_get_path(_LOCK)).acquire(timeout=1)
    except Timeout:
        raise ServerError(f"The UI is already running. Open {login_path.as_uri()}") from None
    with lock:
        port_path.unlink(missing_ok=True)
        process = ServerProcess(full=True, port=port, secret=get_secret(_SECRET))
        try:
            _publish_address(process.wait_until_ready())
            yield process
        finally:
            port_path.unlink(missing_ok=True)
            login_path.unlink(missing_ok=True)
            process.stop()


def find_ui_server() -> Server | None:
    """Return the server of `foldwise ui`, or None if it is not running.

    Only the lock shows that it is running. The port file outlives a kill, and trusting it would
    send the secret to any process that has bound the port since.
    """
    try:
        with FileLock(_get_path(_LOCK)).acquire(blocking=False):
            _get_path(_PORT).unlink(missing_ok=True)
    except Timeout:
        with suppress(FileNotFoundError, ValueError):
            return Server(int(_get_path(_PORT).read_text()), get_secret(_SECRET))
    return None


def _publish_address(server: Server) -> None:
    # A private file passes the secret to the browser, so no terminal or command line shows it.
    login_url = f"{server.url}/enter#{server.secret}"
    _write_private(_LOGIN_PAGE, f'<meta http-equiv="refresh" content="0; url={login_url}">\n')
    _write_private(_PORT, str(server.port))
    print(
        f"Prefect's UI is at {server.url}\n"
        f"To sign in, open {_get_path(_LOGIN_PAGE).as_uri()}\n"
        f"or give the password in {_get_path(_SECRET)}",
        file=sys.stderr,
    )


def _write_private(name: str, text: str) -> None:
    with open(_get_path(name), "w", opener=open_private) as file:
        file.write(text)


def _get_path(name: str) -> Path:
    return get_home_directory().absolute() / name
