"""Directory traversal and glob expansion that report every error and follow symbolic links.

fsspec's `walk`, `glob`, `isfile` and `isdir` suppress errors, which would drop files silently.
"""

import os
import posixpath
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from html.parser import HTMLParser
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import fsspec
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from foldwise.backends.errors import DataError
from foldwise.storage.remote.filesystems import get_label
from foldwise.storage.remote.retry import DataRetry
from foldwise.storage.sources.formats.file_names import is_hidden

type Info = Mapping[str, Any]


class Entry(NamedTuple):
    """A file or directory. `names` are the components of its path below the traversal's root."""

    path: str
    names: tuple[str, ...]
    info: Info

    @property
    def is_directory(self) -> bool:
        return bool(self.info["type"] == "directory")


class DirectoryTree:
    """The directories of one file system. The URL `query` string goes with every request."""

    def __init__(self, filesystem: fsspec.AbstractFileSystem, query: str = "") -> None:
        self.filesystem, self.query = filesystem, query
        self.is_local = isinstance(filesystem, LocalFileSystem)
        #: The names of the children of each directory that has been listed.
        self.child_names: dict[str, set[str]] = {}

    def get_info(self, path: str) -> Info:
        """Return the metadata of `path`, following symbolic links, or raise FileNotFoundError."""
        return dict(self._request(self.filesystem.info, path))

    def split_path(self, path: str) -> list[str]:
        """Return the decoded components of `path`."""
        return path.split("/")

    def get_ancestors(self, path: str) -> Iterator[str]:
        """Yield the directories that contain `path`, innermost first."""
        while (parent := posixpath.dirname(path)) not in (path, ""):
            yield (path := parent)

    def list_directory(self, directory: Entry) -> list[Entry]:
        """Return the children, including hidden ones, without following links."""
        children = []
        for info in self._list_infos(directory.path):
            if (path := info["name"].rstrip("/")) != directory.path:
                children.append(Entry(path, (*directory.names, self.split_path(path)[-1]), info))
        self.child_names[directory.path] = {child.names[-1] for child in children}
        return children

    def expand_glob(self, entry: Entry, segments: Sequence[str]) -> Iterator[Entry]:
        """Yield the files that `segments` match below `entry`, and those in matched directories."""
        if not entry.is_directory:
            yield from () if segments else [entry]
        elif not segments:
            yield from self._walk(entry)
        elif segments[0] == "**":
            pattern, depth = re.compile(glob_translate("/".join(segments))), len(entry.names)
            for file in self._walk(entry):
                ends = range(depth + 1, len(file.names) + 1)
                if any(pattern.match("/".join(file.names[depth:end])) for end in ends):
                    yield file
        else:
            for child in _match_segment(self.list_directory(entry), segments[0]):
                yield from self.expand_glob(self._resolve_link(child), segments[1:])

    def _walk(self, root: Entry) -> Iterator[Entry]:
        """Yield all files that are not hidden. A directory with several paths is listed once."""
        if getattr(type(self.filesystem), "_find", AsyncFileSystem._find) != AsyncFileSystem._find:
            yield from self._list_prefix(root)
            return
        pending_directories, visited_paths = deque([root]), set()
        while pending_directories:
            directory = pending_directories.popleft()
            real_path = os.path.realpath(directory.path) if self.is_local else directory.path
            if real_path in visited_paths:
                continue
            visited_paths.add(real_path)
            is_local_link = self.is_local and directory.info.get("islink")
            if is_local_link and real_path in self.get_ancestors(os.path.realpath(root.path)):
                raise DataError(
                    f"{directory.path} is a link to {real_path}, which contains the data directory "
                    "itself; remove the link, or select the files with a glob."
                )
            for child in self.list_directory(directory):
                if is_hidden(child.names[-1]):
                    continue
                if not (target := self._resolve_link(child)).is_directory:
                    yield target
                elif child.info.get("islink"):  # last, so that a directory keeps its real name
                    pending_directories.append(target)
                else:
                    pending_directories.appendleft(target)

    def _list_prefix(self, root: Entry) -> Iterator[Entry]:
        """Yield the files below `root` in one request, which an object store supports."""
        infos = self._request(partial(self.filesystem.find, detail=True), root.path)
        for path, info in infos.items():
            names = path.removeprefix(f"{root.path}/").split("/")
            for depth, name in enumerate(names):
                self.child_names.setdefault("/".join([root.path, *names[:depth]]), set()).add(name)
            entry = Entry(path, (*root.names, *names), info)
            if names[-1] and not entry.is_directory and not any(map(is_hidden, names)):
                yield entry

    def _resolve_link(self, entry: Entry) -> Entry:
        if not entry.info.get("islink"):
            return entry
        try:
            return entry._replace(info=self.get_info(entry.path))
        except FileNotFoundError:
            raise DataError(
                f"{get_label(self.filesystem, entry.path)} is a link whose target does not exist; "
                "restore the target or remove the link."
            ) from None

    def _list_infos(self, directory: str) -> list[Info]:
        return list(self._request(partial(self.filesystem.ls, detail=True), directory))

    def _request(self, operation: Callable[[str], Any], path: str) -> Any:
        return DataRetry(get_label(self.filesystem, path))(partial(operation, path + self.query))


class HttpTree(DirectoryTree):
    """Directories as a server's HTML index pages show them."""

    def get_info(self, path: str) -> Info:
        """Return the metadata of `path`, following symbolic links, or raise FileNotFoundError."""
        info = super().get_info(path)
        is_index = info.get("mimetype") == "text/html" and urlsplit(info["url"]).path.endswith("/")
        return {**info, "type": "directory" if is_index else "file"}

    def split_path(self, path: str) -> list[str]:
        return list(map(unquote, path.split("/")))

    def get_ancestors(self, path: str) -> Iterator[str]:
        return (ancestor for ancestor in super().get_ancestors(path) if "://" in ancestor)

    def _list_infos(self, directory: str) -> list[Info]:
        parser = _LinkParser()
        page = self._request(self.filesystem.cat_file, f"{directory}/")
        parser.feed(page.decode(errors="replace"))
        base = urlsplit(f"{directory}/")
        paths_by_name = {}
        for url in (urlsplit(urljoin(f"{directory}/", link)) for link in parser.links):
            parent, _, name = url.path.rstrip("/").rpartition("/")
            is_same_host = url.hostname == base.hostname
            if name and is_same_host and unquote(f"{parent}/") == unquote(base.path):
                paths_by_name[unquote(name)] = f"{directory}/{name}"
        # The type, size and version of a link require a request of their own.
        return [{"name": path, "type": "other", "islink": True} for path in paths_by_name.values()]


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link)


def _match_segment(children: Sequence[Entry], segment: str) -> list[Entry]:
    """Return the `children` that match the glob `segment`.

    A literal name such as "data [1]" matches itself. Hidden names match only if `segment` starts
    with a dot.
    """
    if exact_matches := [child for child in children if child.names[-1] == segment]:
        return exact_matches
    matches = (child for child in children if fnmatchcase(child.names[-1], segment))
    return [child for child in matches if segment.startswith(".") or not is_hidden(child.names[-1])]
