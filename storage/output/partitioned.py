"""Output that several machines write, as a directory with one part file per partition.

If writing is interrupted, the directory reads as the previous result or the new one, or fails to
read. One of the two results is always complete on the storage.
"""

import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from foldwise.backends.errors import DataError
from foldwise.storage.remote.filesystems import get_label, open_filesystem
from foldwise.storage.remote.retry import DataRetry
from foldwise.storage.remote.urls import Location, redact
from foldwise.storage.sources.formats.file_names import split_extensions

_UNFINISHED = "part-0-unfinished"  # sorted before every part
_PART_PATTERN = rf"(part-\d{{6}}(-[0-9a-f]{{8}})?|{_UNFINISHED})\.[a-z0-9.]+"


@contextmanager
def open_partitioned_output(url: Location, count: int) -> Iterator[list[str]]:
    """Yield `count` part URLs, which become the directory `url` if the block raises no exception.

    The directory replaces a file or a previous partitioned output, but never any other directory.
    """
    filesystem, path = open_filesystem(os.fspath(url))
    is_local = isinstance(filesystem, LocalFileSystem)
    if is_local and os.path.islink(path):
        path = os.path.realpath(path)
    _list_existing_parts(filesystem, path)  # fails before the job starts
    # Part names are unique per write, so a reader that listed the old parts cannot open new ones.
    write_id, suffix = uuid.uuid4().hex[:8], _get_suffix(os.fspath(url))
    temp_path = posixpath.join(posixpath.dirname(path), f".{write_id}.draft")
    parts = [f"{temp_path}/part-{index:06}-{write_id}{suffix}" for index in range(count)]
    try:
        yield list(map(filesystem.unstrip_protocol, parts))
    except BaseException:
        _remove_directory(filesystem, temp_path)
        raise
    try:
        old_parts = _list_existing_parts(filesystem, path)
        if is_local:
            _publish_by_rename(temp_path, path)
        else:
            retry = DataRetry(get_label(filesystem, path))
            retry(_publish_by_copy, filesystem, temp_path, path, old_parts, suffix)
    except Exception as error:
        error.add_note(f"The new parts are kept in {get_label(filesystem, temp_path)}.")
        raise
    _remove_directory(filesystem, f"{temp_path}.earlier")
    _remove_directory(filesystem, temp_path)


def check_parts_exist(urls: Iterable[str]) -> None:
    """Raise `DataError` unless the files that other machines wrote are visible on this one."""
    for filesystem, path in map(open_filesystem, urls):
        filesystem.invalidate_cache()
        if not DataRetry(get_label(filesystem, path))(filesystem.exists, path):
            raise DataError(
                "An executor wrote its output where the driver cannot see it; name a path that "
                "they share, such as a bucket."
            )


def _list_existing_parts(filesystem: AbstractFileSystem, path: str) -> list[str]:
    filesystem.invalidate_cache()
    label = get_label(filesystem, path)
    parts = [part for part in DataRetry(label)(filesystem.find, path) if part != path]
    if not all(re.fullmatch(_PART_PATTERN, part.removeprefix(f"{path}/")) for part in parts):
        raise DataError(f"Cannot write to {label}, a directory with other files; name a new one.")
    return parts


def _publish_by_rename(temp_path: str, path: str) -> None:
    """Move the previous result to a backup first, since a rename cannot replace a non-empty directory."""
    os.makedirs(temp_path, exist_ok=True)
    for name in os.listdir(temp_path):
        if not re.fullmatch(_PART_PATTERN, name):  # left by a task that was killed
            os.remove(os.path.join(temp_path, name))
    if os.path.isdir(path):
        shutil.copymode(path, temp_path)
    backup_path = f"{temp_path}.earlier"
    try:
        with suppress(FileNotFoundError):
            os.rename(path, backup_path)
        os.rename(temp_path, path)
    except BaseException:
        with suppress(OSError):
            os.rename(backup_path, path)
        raise


def _publish_by_copy(
    filesystem: AbstractFileSystem, temp_path: str, path: str, old_parts: list[str], suffix: str
) -> None:
    """Copy the parts one at a time. Meanwhile, unparsable marker files make every reader fail."""
    if filesystem.isfile(path):
        filesystem.rm_file(path)
    # Spark parses any bytes as CSV, but not as gzip; a glob such as *.csv needs the real suffix.
    markers = [f"{path}/{_UNFINISHED}{extension}" for extension in (".gz", suffix)]
    notice = f'"Incomplete directory. All its new parts are in {posixpath.basename(temp_path)}.\n'
    for marker in markers:
        filesystem.pipe_file(marker, notice.encode())  # with a quote that is never closed
    for part in filesystem.find(temp_path):
        filesystem.cp_file(part, f"{path}/{posixpath.basename(part)}")
    for obsolete_path in (*set(old_parts).difference(markers), *reversed(markers)):
        with suppress(FileNotFoundError):  # removed by an earlier attempt
            filesystem.rm_file(obsolete_path)


def _remove_directory(filesystem: AbstractFileSystem, path: str) -> None:
    with suppress(Exception):  # must not mask the job's result or error
        filesystem.invalidate_cache()
        filesystem.rm(path, recursive=True)


def _get_suffix(url: str) -> str:
    """Return the format and compression extensions of `url`, such as .parquet or .csv.gz."""
    extension_count = 2 if split_extensions(url)[1] else 1
    return "".join(re.findall(r"\.[^.]*", redact(url).lower())[-extension_count:])
