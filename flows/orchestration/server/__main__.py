"""The server process. Its arguments are JSON on stdin, to keep the secret off the command line."""

import asyncio
import gc
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from foldwise.flows.orchestration.importing import pause_gc
from foldwise.flows.orchestration.server.settings import get_server_settings

_SHUTDOWN_TIMEOUT_SECONDS = 5


def main(descriptor: int, directory: str, full: bool, parent_id: int, secret: str) -> None:
    """Serve on the socket `descriptor` until the process `parent_id` exits."""
    threading.Thread(target=_watch_parent, args=[parent_id], daemon=True).start()
    os.umask(0o077)
    listener = socket.socket(fileno=descriptor)
    os.environ.update(get_server_settings(Path(directory), secret, full))
    # Prefect would load a `.env` or `prefect.toml` from the user's working directory.
    sys.path[:] = [os.path.abspath(entry) for entry in sys.path]
    os.chdir(directory)
    # Imported here, because Prefect reads its settings on import.
    with pause_gc():
        import uvicorn

        from foldwise.flows.orchestration.server.application import create_application
        from foldwise.flows.orchestration.server.database import migrate_database
        from foldwise.flows.orchestration.server.reaper import reap_orphaned_runs

        migrate_database(Path(directory))
        app = create_application(full)
    gc.freeze()
    config = uvicorn.Config(
        app,
        # The lifespan starts Prefect's services, which are not needed to record a run.
        lifespan="on" if full else "off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=1,
        # Longer than the keep-alive of Prefect's client, so that it never uses a closed connection.
        timeout_keep_alive=60,
    )
    server = uvicorn.Server(config)
    if not full:
        # Every acknowledged request is in the database, so an immediate exit loses nothing.
        server.handle_exit = lambda sig, frame: os._exit(0)  # type: ignore[method-assign]

    async def serve() -> None:
        reaper = asyncio.create_task(reap_orphaned_runs() if full else asyncio.sleep(0))
        await server.serve([listener])
        reaper.cancel()

    asyncio.run(serve())


def _watch_parent(parent_id: int) -> None:
    """Exit when the parent does. A fork of it can keep stdin open, so also poll the parent ID."""
    while os.getppid() == parent_id and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    main(*json.loads(sys.stdin.readline()))
