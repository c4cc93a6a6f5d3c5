"""The SQLite database that all of a user's servers share, so that the UI shows every run."""

import asyncio
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import prefect
from filelock import FileLock
from prefect.server.database import provide_database_interface

_DATABASE_NAME = "prefect.db"


def migrate_database(directory: Path) -> None:
    """Migrate the database in `directory`, under a file lock.

    Alembic loads every migration even if none is pending, so `user_version` stores a checksum of
    the Prefect version that last migrated the database.
    """
    path = directory / _DATABASE_NAME
    current_version = zlib.crc32(prefect.__version__.encode()) >> 1
    with FileLock(directory / "migration.lock"):
        with closing(sqlite3.connect(path)) as database:
            (stored_version,) = database.execute("PRAGMA user_version").fetchone()
        if stored_version == current_version:
            return
        if stored_version == 0:
            # An interrupted first migration leaves a partial schema, and no runs.
            for stale_path in directory.glob(f"{_DATABASE_NAME}*"):
                stale_path.unlink()
        asyncio.run(provide_database_interface().create_db())
        with closing(sqlite3.connect(path)) as database:
            database.execute(f"PRAGMA user_version = {current_version}")
