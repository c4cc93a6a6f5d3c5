"""Blocks and shuffled pieces as files in a run's scratch space.

A block's file is mapped only while a function runs on it. Its pages then stay in the operating
system's cache if there is room, and no longer count as memory of this process.
"""

import errno
import mmap
import os
import pickle
from array import array
from collections.abc import Container, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from foldwise.backends.errors import StoreError
from foldwise.monoids.blocks import BlockFunction

_ALIGNMENT = 64
_ABSENT = -1


@dataclass(frozen=True)
class _Part:
    """A pickle whose arrays are `spans` of the file, inside the reserved range `extent`."""

    header: bytes
    spans: list[slice]
    extent: range


class BlockFile:
    """One block. Only one thread at a time may use it."""

    def __init__(self, path: Path, parts: Mapping[str, Any]) -> None:
        self.path, self._size = path, 0
        self.parts: dict[str, _Part] = {}
        self.resident_parts: dict[str, Any] = {}
        self._write_parts(parts)

    def apply[T](
        self,
        updates: Iterable[BlockFunction[object]],
        function: BlockFunction[T],
        resident_names: Container[str] = (),
    ) -> T:
        """Call `updates` and then `function` on the block, and store the parts that they assign.

        Those in `resident_names` stay in memory instead of the file.
        """
        view = _BlockView(self)
        for update in updates:
            update(view)
        result = function(view)
        for name in list(view.assigned):
            if name in resident_names:
                self.resident_parts[name] = view.assigned.pop(name)
            else:
                self.resident_parts.pop(name, None)
        if view.assigned:
            self._write_parts(view.assigned)
        return result

    def _write_parts(self, parts: Mapping[str, Any]) -> None:
        writes, buffers = [], list[pickle.PickleBuffer]()
        for name, value in parts.items():
            header = pickle.dumps(value, 5, buffer_callback=buffers.append)
            sizes = [-(-buffer.raw().nbytes // _ALIGNMENT) * _ALIGNMENT for buffer in buffers]
            extent = self.parts[name].extent if name in self.parts else range(0)
            if sum(sizes) > len(extent):  # doubling bounds the waste of a part that keeps growing
                extent = range(self._size, self._size + max(sum(sizes), 2 * len(extent)))
                self._size = extent.stop
            spans, start = [], extent.start
            for buffer, size in zip(buffers, sizes, strict=True):
                spans.append(slice(start, start + buffer.raw().nbytes))
                writes.append((start, buffer))
                start += size
            self.parts[name] = _Part(header, spans, extent)
            buffers.clear()
        with _open_for_update(self.path) as file:
            for start, buffer in writes:
                file.seek(start)
                file.write(buffer.raw())


class _BlockView(MutableMapping[str, Any]):
    """The parts of `file`, whose arrays are views of a read-only map, and those `assigned` since."""

    def __init__(self, file: BlockFile) -> None:
        self._file = file
        self._loaded = dict(file.resident_parts)
        self.assigned: dict[str, Any] = {}

    @cached_property
    def _memory(self) -> memoryview:
        with self._file.path.open("rb", buffering=0) as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False))

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            part = self._file.parts[name]
            buffers = [self._memory[span] for span in part.spans]
            self._loaded[name] = pickle.loads(part.header, buffers=buffers)
        return self._loaded[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._loaded[name] = self.assigned[name] = value

    def __delitem__(self, name: str) -> None:
        raise TypeError(f"The part {name!r} of a stored block cannot be deleted.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._file.parts.keys() | self._loaded.keys())

    def __len__(self) -> int:
        return len(list(iter(self)))


class KeyedFile:
    """A file of `items`, whose keys are below `key_limit`. It overwrites the file at `path`."""

    def __init__(self, path: Path, items: Iterable[tuple[int, Any]], key_limit: int) -> None:
        self._path, self._offsets = path, array("q", [_ABSENT]) * key_limit
        with _open_for_update(path) as file:
            for key, value in items:
                self._offsets[key] = file.tell()
                pickle.dump(value, file, 5)
                del value  # before the next one is computed
            self.size = file.tell()

    def __contains__(self, key: int) -> bool:
        return self._offsets[key] != _ABSENT

    def __getitem__(self, key: int) -> Any:
        with self._path.open("rb") as file:
            file.seek(self._offsets[key])
            return pickle.load(file)


@contextmanager
def _open_for_update(path: Path) -> Iterator[BinaryIO]:
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            yield file
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise StoreError(
            f"The disk of {path.parent} is out of space for the encoded rows. Free some, such as "
            "with `foldwise store prune`, and run the job again to resume it."
        ) from error
