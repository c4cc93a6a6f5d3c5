"""The result store, which is also the spill cache: keyed entries on any fsspec file system.

_foldwise/settings, usage    the format version and the size cap; the estimated size
_foldwise/results/KEY        summaries and fitted models
_foldwise/used/RUN           the results that a run has read
_foldwise/jobs/JOB/          the seeds and spills of a job that has not finished
_foldwise/scratch/RUN/       temporary data of one run
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from foldwise.backends.errors import DataError, StoreError
from foldwise.storage.home import get_home_directory, make_private_directory
from foldwise.storage.remote.filesystems import open_filesystem
from foldwise.storage.remote.urls import Location, redact
from foldwise.storage.serialization import entry
from foldwise.storage.serialization.codec import SerializationError
from foldwise.storage.store.filesystem import ByteRange, LocalBackend, RemoteBackend, StorageBackend

# Contains all files of the store. The underscore hides it from a job that reads its parent directory.
ROOT_DIRECTORY = "_foldwise"
#: The minimum size that a file takes on disk, and therefore counts against the cap.
BLOCK_SIZE = 4096
# The name of the only part of an entry that holds a single value.
_VALUE = "value"
_PREFETCH_BYTES = 16_384


@dataclass(frozen=True)
class EntryRef:
    """The key and size in bytes of a stored entry. Tasks return it instead of the value."""

    key: str
    size: int


class StoreNamespace:
    """A directory of entries. A missing, truncated or modified entry reads as None.

    A value that cannot be pickled, such as a lambda, is not written, so it is recomputed when
    needed.
    """

    def __init__(self, backend: StorageBackend, directory: str) -> None:
        self.backend, self.directory = backend, directory
        #: Usage through this object, for the garbage collector.
        self.bytes_written = 0
        self.accessed_keys: set[str] = set()

    def put(self, key: str, value: Any) -> EntryRef:
        return self.put_parts(key, {_VALUE: value})

    def get(self, key: str) -> Any:
        return self.get_many([key]).get(key)

    def put_many(self, values: Mapping[str, Any]) -> list[EntryRef]:
        """Write small values, concurrently if the store is remote."""
        if isinstance(self.backend, LocalBackend):
            return [self.put(key, value) for key, value in values.items()]
        return self._write({key: {_VALUE: value} for key, value in values.items()})

    def get_many(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return the values of those `keys` whose entries exist and are valid."""
        keys = list(keys)
        if isinstance(self.backend, LocalBackend):
            entries = (self.get_parts(key, [_VALUE]) for key in keys)
        else:
            contents = self.backend.read([ByteRange(self._get_path(key)) for key in keys])
            entries = (self._unpack(*pair, [_VALUE]) for pair in zip(keys, contents, strict=True))
        values = {key: parts[_VALUE] for key, parts in zip(keys, entries, strict=True) if parts}
        self.accessed_keys.update(values)
        return values

    def put_parts(self, key: str, parts: Mapping[str, Any]) -> EntryRef:
        """Atomically write an entry whose `parts` can be read separately."""
        return self._write({key: parts})[0]

    def get_parts(self, key: str, names: Iterable[str] | None = None) -> entry.Parts | None:
        [prefix] = self.backend.read([ByteRange(self._get_path(key), 0, _PREFETCH_BYTES)])
        return self._unpack(key, prefix, names)

    def list_keys(self) -> list[str]:
        paths = (file.path.rpartition("/") for file in self.backend.list_files(self.directory))
        return [key for directory, _, key in paths if directory == self.directory]

    def remove(self, *keys: str) -> None:
        self.backend.remove(list(map(self._get_path, keys)))

    def clear(self) -> None:
        self.backend.clear(self.directory)

    def _write(self, entries: Mapping[str, Mapping[str, Any]]) -> list[EntryRef]:
        packed = {}
        for key, parts in entries.items():
            with suppress(SerializationError):
                packed[key] = entry.pack(key, parts)
        self.backend.write({self._get_path(key): buffers for key, buffers in packed.items()})
        refs = [EntryRef(key, sum(map(len, packed.get(key, ())))) for key in entries]
        self.bytes_written += sum(max(ref.size, BLOCK_SIZE) for ref in refs)
        return refs

    def _unpack(self, key: str, prefix: bytes, names: Iterable[str] | None) -> entry.Parts | None:
        def fetch(ranges: Sequence[tuple[int, int]]) -> list[bytes]:
            return self.backend.read([ByteRange(self._get_path(key), *bounds) for bounds in ranges])

        return entry.unpack(key, prefix, fetch, names)

    def _get_path(self, key: str) -> str:
        return f"{self.directory}/{key}"


class Store:
    """The results that outlive a job, and the spills of unfinished jobs."""

    def __init__(self, url: Location | None = None, create: bool = True) -> None:
        self.backend = _open_backend(os.fspath(url or get_home_directory() / "store"), create)
        self.results = StoreNamespace(self.backend, "results")

    def get_scratch_namespace(self, run: str) -> StoreNamespace:
        """Return the namespace of `run`, which is not read after the run ends."""
        return StoreNamespace(self.backend, f"scratch/{run}")

    def get_spill_namespace(self, job: str) -> StoreNamespace:
        """Return the namespace of `job`, which is kept for a resume and cleared on success."""
        return StoreNamespace(self.backend, f"jobs/{job}")


def _open_backend(location: str, create: bool) -> StorageBackend:
    label = redact(location)
    try:
        filesystem, base = open_filesystem(location)
    except DataError as error:
        raise StoreError(f"The store cannot be used. {error}") from None
    root = f"{base.rstrip('/')}/{ROOT_DIRECTORY}"
    if not isinstance(filesystem, LocalFileSystem):
        return RemoteBackend(filesystem, root, label)
    backend = LocalBackend(root, label)
    if create:
        backend.retry(make_private_directory, Path(root))
    elif not os.path.isdir(root):
        raise StoreError(f"There is no store at {label}.")
    if os.stat(root).st_uid != os.geteuid():
        raise StoreError(f"The store at {label} is another user's; name your own with store=.")
    return backend
