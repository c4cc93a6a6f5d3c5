"""Rejecting Delta Lake, Iceberg and Hudi tables, whose directories keep deleted rows."""

import re
from collections.abc import Iterable, Sequence
from os.path import realpath
from posixpath import dirname, join
from typing import NoReturn

from foldwise.backends.errors import DataError
from foldwise.storage.remote.filesystems import get_label
from foldwise.storage.sources.formats.directories import DirectoryTree, Entry

_ICEBERG_METADATA_FILE = re.compile(r"(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json(\.gz)?")
# The subdirectory that marks a table, and a name that it must contain.
_MARKERS = {
    "Delta Lake": ("_delta_log", None),
    "Hudi": (".hoodie", None),
    "Iceberg": ("metadata", _ICEBERG_METADATA_FILE),
}


def reject_tables(tree: DirectoryTree, entries: Sequence[Entry], checked: set[object]) -> None:
    """Raise `DataError` if any of `entries` is a table's directory or lies inside one.

    Each directory is examined once, and then added to `checked` with its file system.
    """
    paths = {entry.path if entry.is_directory else dirname(entry.path) for entry in entries}
    paths = {path for path in paths if (tree.filesystem, path) not in checked}
    if tree.is_local:
        links = (entry.path for entry in entries if entry.info.get("islink"))
        paths |= {*map(realpath, paths), *(dirname(realpath(path)) for path in links)}
    for path in sorted(paths):
        for directory in (path, *tree.get_ancestors(path)):
            if (tree.filesystem, directory) in checked:
                break
            checked.add((tree.filesystem, directory))
            for table_format in _MARKERS:
                if _has_marker(tree, directory, table_format):
                    _raise_unsupported(get_label(tree.filesystem, directory), table_format)


def reject_archived_table(archive_label: str, member_paths: Iterable[str]) -> None:
    """Raise `DataError` if the members of a zip file include a table's marker."""
    for path in member_paths:
        *directory_names, name = path.split("/")
        for table_format, (marker, required_name) in _MARKERS.items():
            if marker in directory_names and (not required_name or required_name.fullmatch(name)):
                _raise_unsupported(archive_label, table_format)


def _raise_unsupported(label: str, table_format: str) -> NoReturn:
    raise DataError(
        f"{label} holds a table in {table_format} format, which is not supported: its files also "
        "contain deleted and overwritten rows. Read it with Spark or its own library and pass the "
        "DataFrame or an iterable of record batches, or export it to Parquet."
    )


def _has_marker(tree: DirectoryTree, directory: str, table_format: str) -> bool:
    marker, required_name = _MARKERS[table_format]
    child_names = tree.child_names.get(directory)
    if child_names is not None and (marker not in child_names or required_name is None):
        return marker in child_names
    try:
        children = tree.list_directory(Entry(join(directory, marker), (), {}))
    except FileNotFoundError, DataError:  # credentials may be limited to the data's own prefix
        return False
    if required_name is None:
        return tree.is_local or bool(children)  # an object store has no empty directories
    return any(required_name.fullmatch(child.names[-1]) for child in children)
