"""Selects a job's server: the user's, else that of `foldwise ui`, else an embedded one."""

import atexit
import os
import re
import sys
import threading
from contextlib import suppress
from pathlib import Path

lazy from prefect.context import FlowRunContext, TaskRunContext
lazy from prefect.settings import get_current_settings

from foldwise.flows.orchestration.server.process import Server, ServerProcess
from foldwise.flows.orchestration.server.ui import find_ui_server

_lock = threading.Lock()
_embedded_process: ServerProcess | None = None


def prestart_embedded_server() -> None:
    """Launch the embedded server if a job will need it, and return without waiting."""
    if not _is_user_server_likely() and find_ui_server() is None:
        _launch_embedded_server()


def get_user_server_settings() -> dict[str, str] | None:
    """Return the connection settings of the user's server, or None. This imports Prefect."""
    if url := get_current_settings().api.url:
        return {"PREFECT_API_URL": url}
    # A flow with no configured server has a temporary one, whose URL only its client has.
    if context := FlowRunContext.get() or TaskRunContext.get():
        return {"PREFECT_API_URL": str(context.client.api_url).rstrip("/")}
    # Prefect reads the environment only on import, which may have happened in an earlier job.
    if os.environ.get("PREFECT_API_URL"):
        names = ("PREFECT_API_URL", "PREFECT_API_AUTH_STRING", "PREFECT_API_KEY")
        return {name: os.environ[name] for name in names if name in os.environ}
    return None


def get_embedded_server() -> Server:
    """Return the embedded server once it responds, launching it if necessary."""
    return _launch_embedded_server().wait_until_ready()


def _launch_embedded_server() -> ServerProcess:
    global _embedded_process
    with _lock:
        if _embedded_process is None or not _embedded_process.is_alive:
            _embedded_process = ServerProcess(full=False)
            atexit.register(_embedded_process.stop)
        return _embedded_process


def _is_user_server_likely() -> bool:
    """Predict `get_user_server_settings` without the import that the server's start overlaps.

    A wrong prediction costs only time, since the job uses Prefect's actual settings.
    """
    if "prefect" in sys.modules:
        return get_user_server_settings() is not None
    if os.environ.get("PREFECT_API_URL"):
        return True
    prefect_home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect").expanduser()
    profiles_path = os.environ.get("PREFECT_PROFILES_PATH") or prefect_home / "profiles.toml"
    patterns = {
        profiles_path: "PREFECT_API_URL",
        ".env": "PREFECT_API_URL",
        "prefect.toml": r"\burl\b",
        "pyproject.toml": r"\[tool\.prefect",
    }
    for name, pattern in patterns.items():
        with suppress(OSError):
            if Path(name).is_file() and re.search(pattern, Path(name).read_text(errors="replace")):
                return True
    return False
