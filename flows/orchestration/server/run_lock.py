"""A lock file per flow run, which the operating system unlocks when the run's process exits."""

import fcntl
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from foldwise.storage.home import get_home_directory


class RunLock:
    """Acquired on construction. If the file cannot be written, the run proceeds without a lock."""

    def __init__(self, run_id: UUID) -> None:
        self._path, self._file = _get_lock_directory() / f"{run_id}.run", None
        with suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            # Locked before the rename, so that the reaper never sees it unlocked.
            temp_path = self._path.with_suffix(".tmp")
            self._file = temp_path.open("wb")
            fcntl.flock(self._file, fcntl.LOCK_EX)
            temp_path.replace(self._path)

    def release(self, *, is_recorded: bool) -> None:
        """Unlock the file. Unless the final state `is_recorded`, leave it for the next reaper."""
        if is_recorded:
            self._path.unlink(missing_ok=True)
        if self._file is not None:
            self._file.close()


def iter_orphaned_runs() -> Iterator[tuple[UUID, Path]]:
    """Yield the ID and lock file of each run whose process has exited. The caller deletes it."""
    for path in list(_get_lock_directory().glob("*.run")):
        with suppress(OSError, ValueError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if path.exists():
                yield UUID(path.stem), path


def _get_lock_directory() -> Path:
    return get_home_directory().absolute() / "running"
