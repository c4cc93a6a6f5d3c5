"""Expansion of paths, globs, directories and URLs into files with version identifiers."""

import lzma
import os
import posixpath
import re
import uuid
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from glob import has_magic
from itertools import takewhile
from typing import IO, NamedTuple
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from foldwise.backends.errors import DataError
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.remote.filesystems import get_label, is_http, open_filesystem
from foldwise.storage.remote.remote_file import FILE_CHANGED_MESSAGE, RemoteFile
from foldwise.storage.remote.urls import redact, remove_password
from foldwise.storage.sources.formats import file_names
from foldwise.storage.sources.formats.directories import DirectoryTree, Entry, HttpTree
from foldwise.storage.sources.formats.file_names import split_extensions
from foldwise.storage.sources.formats.table_formats import reject_archived_table, reject_tables
from foldwise.storage.sources.inference.column_spec import ReadConfig

_ARCHIVE_ERRORS = (EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_ENCODING_REMEDY = "pass the file's encoding, as in encoding='cp1252'"


@dataclass(frozen=True, eq=False)
class File:
    """A file, or a `member` of a zip file. `partition_values` come from Hive directories."""

    filesystem: fsspec.AbstractFileSystem = field(repr=False)
    path: str = field(repr=False)
    size: int
    version: str
    member: str = ""
    partition_values: Mapping[str, str] = field(default_factory=dict)
    remote: RemoteFile | None = field(default=None, repr=False)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    @cached_property
    def label(self) -> str:
        location = self.path if self.is_local else get_label(self.filesystem, self.path)
        return f"{location}/{self.member}" if self.member else location

    @cached_property
    def key(self) -> str:
        url = remove_password(self.filesystem.unstrip_protocol(self.path)) if self.remote else ""
        version = self.version or uuid.uuid4().hex
        return combine_keys(self.label, url, version, self.partition_values)

    @property
    def extension(self) -> str:
        return split_extensions(self.member or self.path)[0]

    @property
    def is_compressed(self) -> bool:
        return bool(self.member or split_extensions(self.path)[1])

    @property
    def format(self) -> str | None:
        return file_names.FORMATS.get(self.extension)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes. Corrupt data inside the context raises DataError."""
        compression = split_extensions(self.member or self.path)[1]
        try:
            with ExitStack() as stack:
                if self.remote is None:
                    stream = stack.enter_context(pa.OSFile(os.fsencode(self.path)))
                elif isinstance(self.filesystem, MemoryFileSystem):  # its readers share a position
                    stream = pa.BufferReader(self.filesystem.cat_file(self.path))
                else:
                    stream = stack.enter_context(self.remote.open())
                if self.member:
                    stream = stack.enter_context(zipfile.ZipFile(stream).open(self.member))
                if compression == "xz":
                    stream = stack.enter_context(lzma.open(stream))
                elif compression:
                    stream = stack.enter_context(pa.CompressedInputStream(stream, compression))
                yield stream
        except DataError:
            raise
        except PermissionError:
            raise DataError(f"{self.label} may not be read; check its permissions.") from None
        except (*_ARCHIVE_ERRORS, UnicodeError, pa.ArrowInvalid, OSError) as error:
            self.check_unchanged()
            # Arrow reports corrupt data as an OSError without an errno.
            if isinstance(error, OSError) and (error.errno or isinstance(error, FileNotFoundError)):
                raise
            reason = str(error).partition("\n")[0][:200]
            remedy = _ENCODING_REMEDY if isinstance(error, UnicodeError) else "repair or replace it"
            raise DataError(f"{self.label} cannot be read ({reason}); {remedy}.") from error

    def check_unchanged(self) -> None:
        """Raise DataError if the file has changed since it was listed."""
        if self.remote:
            self.remote.check_unchanged()
            return
        with suppress(FileNotFoundError):
            if _get_local_version(self.path) == self.version:
                return
        raise DataError(FILE_CHANGED_MESSAGE.format(self.label))


class _Location(NamedTuple):
    """One path, glob or URL: the file or directory `root`, and the glob's `segments` below it."""

    tree: DirectoryTree
    root: Entry
    segments: list[str]

    @property
    def directory_names(self) -> list[str]:
        names = self.tree.split_path(self.root.path)
        return names if self.root.is_directory else names[:-1]


def list_files(urls: Sequence[str], config: ReadConfig) -> list[File]:
    """Return the data files of each of `urls` in turn, in natural order of their paths.

    Hive directories above the data supply a column only if `config.trained_specs` has it.
    """
    locations = [_resolve_location(url, config) for url in urls]
    base_depth = _get_base_depth(locations, config.trained_specs)
    checked_directories, files = set[object](), []
    for url, location in zip(urls, locations, strict=True):
        tree, root, segments = location
        with _report_missing(url):
            entries = list(tree.expand_glob(root, segments))
            # A shell expands a glob into a list. HTTP servers need not answer for directories.
            if root.is_directory or (len(urls) > 1 and not is_http(tree.filesystem)):
                reject_tables(tree, [root, *entries], checked_directories)
            if root.is_directory:
                entries = _select_data(entries, segments, get_label(tree.filesystem, root.path))
            outer_files = (_create_file(tree, entry, base_depth) for entry in entries)
            if not (members := [member for file in outer_files for member in _list_members(file)]):
                raise FileNotFoundError
        files += members
    return files


@contextmanager
def _report_missing(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"There is no data file at {redact(url)}; check the path.") from None


def _resolve_location(url: str, config: ReadConfig) -> _Location:
    filesystem, path = open_filesystem(url, config.options.storage_options)
    filesystem.invalidate_cache()
    tree = DirectoryTree(filesystem)
    if is_http(filesystem):
        path, separator, query = path.partition("#")[0].partition("?")
        tree = HttpTree(filesystem, separator + query)
    with _report_missing(url):
        try:
            info = tree.get_info(path)
        except FileNotFoundError, DataError:
            if not (location := _split_glob(tree, path.rstrip("/"))):
                raise
            return location
    if info["type"] == "directory":
        path = path.rstrip("/") or filesystem.root_marker
    return _Location(tree, Entry(path, (), info), [])


def _split_glob(tree: DirectoryTree, path: str) -> _Location | None:
    """Split `path` before its first wildcard. Return None if it has none."""
    names = path.split("/")
    start = 3 if is_http(tree.filesystem) else 0  # after the host, which may be "[::1]"
    for depth in range(start, len(names)):
        if has_magic(names[depth]):
            root_path = "/".join(names[:depth]) or tree.filesystem.root_marker
            root = Entry(root_path, (), {"type": "directory"})
            return _Location(tree, root, tree.split_path(path)[depth:])
    return None


def _get_base_depth(locations: Sequence[_Location], trained_names: Collection[str]) -> int:
    """Return how many leading path components are not Hive partitions.

    Several paths share the base of their table, even if all are in one of its partitions.
    """
    levels = zip(*(location.directory_names for location in locations), strict=False)
    names = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    depth = len(names)
    while depth and "=" in names[depth - 1]:
        depth -= 1
    is_required = not _parse_partitions(names[depth:]).keys().isdisjoint(trained_names)
    return depth if len(locations) > 1 or is_required else len(names)


def _parse_partitions(directory_names: Iterable[str]) -> dict[str, str]:
    parts = (name.partition("=") for name in directory_names)
    return {unquote(name): unquote(value) for name, equals, value in parts if equals}


def _create_file(tree: DirectoryTree, entry: Entry, base_depth: int) -> File:
    filesystem, path = tree.filesystem, entry.path + tree.query
    partitions = _parse_partitions(tree.split_path(entry.path)[base_depth:-1])
    if not tree.is_local:
        remote = RemoteFile(filesystem, path, entry.info)
        return File(filesystem, path, remote.size, remote.version, "", partitions, remote)
    if entry.info["type"] != "file":
        raise DataError(f"{path} is a pipe, a socket or a device; save its data to a regular file.")
    return File(filesystem, path, entry.info["size"], _get_local_version(path), "", partitions)


def _get_local_version(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _select_data(entries: Sequence[Entry], segments: Sequence[str], root_label: str) -> list[Entry]:
    """Return `entries` in natural order, without the documents among them."""
    documents = file_names.find_documents({entry.names[-1] for entry in entries})
    selected = []
    for entry in entries:
        if entry.names[-1] in documents:
            continue
        if not (name := _find_underscore_name(entry.names, segments)):
            selected.append(entry)
        elif entry.info.get("size") != 0:
            raise DataError(
                f"{posixpath.join(root_label, *entry.names)} may or may not be data: Spark and "
                f"Arrow skip names that start with '_', such as {name!r}. To read it, rename it or "
                "list its path. To skip it, use a glob that excludes it, such as '[!_]*'."
            )
    return sorted(selected, key=lambda entry: file_names.get_natural_sort_key(entry.names))


def _find_underscore_name(names: Sequence[str], segments: Sequence[str]) -> str | None:
    """Return a component of `names` with a leading underscore that the glob does not ask for."""
    if segments and segments[-1].strip("*") and fnmatchcase(names[-1], segments[-1]):
        names = names[:-1]
    patterns = [segment for segment in segments if segment.startswith("_")]
    for name in names:
        is_requested = any(fnmatchcase(name, pattern) for pattern in patterns)
        if re.fullmatch("_[^=]*", name) and not is_requested:
            return name
    return None


def _list_members(file: File) -> list[File]:
    if file.extension != ".zip":
        return [file]
    with file.open() as stream:
        entries = zipfile.ZipFile(stream).infolist()
    if any(entry.flag_bits & 1 for entry in entries):
        raise DataError(f"{file.label} is encrypted; unpack it first.")
    reject_archived_table(file.label, [entry.filename for entry in entries])
    members = []
    for entry in entries:
        names = tuple(name for name in entry.filename.split("/") if name != ".")
        if not entry.is_dir() and not any(map(file_names.is_hidden, names)):
            members.append(Entry(entry.filename, names, {"size": entry.file_size}))
    files = []
    for path, names, info in _select_data(members, (), file.label):
        partitions = {**file.partition_values, **_parse_partitions(names[:-1])}
        files.append(replace(file, member=path, size=info["size"], partition_values=partitions))
    return files
