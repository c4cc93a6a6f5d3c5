"""The user's private directory, which holds the default store and the secrets."""

import os
import secrets
from functools import cache
from pathlib import Path

from filelock import FileLock

from foldwise.backends.errors import StoreError

_SECRET_BYTES = 32


def get_home_directory() -> Path:
    """Return `$FOLDWISE_HOME` or `foldwise` in the user's cache, and create it with mode 0700."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    directory = Path(os.environ.get("FOLDWISE_HOME") or cache_directory / "foldwise")
    try:
        make_private_directory(directory)
    except OSError as error:
        raise _make_write_error(directory, error) from None
    return directory


def get_secret(name: str) -> str:
    """Return the random secret `name`, which is created on first use and kept outside every store."""
    return _read_or_create_secret(get_home_directory() / name)


def make_private_directory(directory: Path) -> None:
    """Create `directory` and its parents with mode 0700. Existing directories keep their modes."""
    if not directory.is_dir():
        make_private_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)


def open_private(path: str, flags: int) -> int:
    """Open `path` with mode 0600. Pass this function as the `opener` of `open`."""
    return os.open(path, flags, 0o600)


@cache
def _read_or_create_secret(path: Path) -> str:
    try:
        with FileLock(path.with_suffix(".lock"), mode=0o600):
            # A killed process or a full disk may have left a truncated, guessable secret.
            if not path.exists() or path.stat().st_size < 2 * _SECRET_BYTES:
                with open(path, "w", opener=open_private) as file:
                    file.write(secrets.token_hex(_SECRET_BYTES))
            return path.read_text()
    except OSError as error:
        raise _make_write_error(path.parent, error) from None


def _make_write_error(directory: Path, error: OSError) -> StoreError:
    hint = "fix that, or set FOLDWISE_HOME to another directory"
    return StoreError(f"Cannot write to {directory} ({error.strerror}); {hint}.")
