"""Store maintenance: the format version, the size cap, and the files of stopped jobs."""

import json
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from foldwise.backends.errors import StoreError
from foldwise.storage.store.filesystem import TEMP_DIRECTORY, ByteRange, FileInfo
from foldwise.storage.store.runs import RunStatus, get_run_status, get_seed_namespace
from foldwise.storage.store.store import BLOCK_SIZE, Store, StoreNamespace

FORMAT_VERSION = 1
DEFAULT_CAP = 5 * 10**9
HOUR, DAY = 3600, 86_400
#: How long the spills and the seed of a stopped job are kept for a resume.
GRACE_PERIOD_SECONDS = 7 * DAY
# Trimming below the cap saves the next job from listing the store again.
_TRIM_FRACTION = 0.8
_KEY_PATTERN = re.compile("[0-9a-f]{32}")


class GarbageCollector:
    """Enforce the size cap of a store, and remove the files of stopped jobs.

    Jobs keep a running estimate of the size of the results, so that few of them list the store.
    Killed or concurrent jobs make the estimate too low; a weekly recount corrects it.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._backend = store, store.backend
        self._access_log = StoreNamespace(store.backend, "used")
        settings, usage = self._load("settings", "usage")
        self.exists = bool(settings)
        self.cap = int(settings.get("cap", DEFAULT_CAP))
        self._collected_at = usage.get("collected", 0)
        if settings.get("format", FORMAT_VERSION) > FORMAT_VERSION:
            raise StoreError(
                f"The store at {store.backend.label} has format {settings['format']}, and this "
                f"foldwise knows only format {FORMAT_VERSION}. Upgrade foldwise, or name another store."
            )

    def prepare(self) -> None:
        """Before a job, write the settings of a new store, or collect garbage at most once an hour."""
        if not self.exists:
            self.set_cap(self.cap)
        if time.time() - self._collected_at > HOUR:
            self._collected_at = time.time()
            if self.exists:
                self.collect()

    @contextmanager
    def track_usage(self) -> Iterator[None]:
        """On exit, even after an error, record the job's reads and writes and enforce the cap."""
        try:
            yield
        finally:
            with suppress(StoreError):  # must not mask the job's result or error
                self._update_usage()

    def _update_usage(self) -> None:
        results, now = self._store.results, time.time()
        if results.accessed_keys:
            self._access_log.put(uuid.uuid4().hex, dict.fromkeys(list(results.accessed_keys), now))
        [usage] = self._load("usage")
        size = usage.get("size", 0) + results.bytes_written + self._access_log.bytes_written
        counted_at = usage.get("counted", 0 if self.exists else now)
        if size > self.cap or now - counted_at > 7 * DAY:
            self.trim(self.cap, int(_TRIM_FRACTION * self.cap))
        else:
            self._save("usage", size=size, counted=counted_at, collected=self._collected_at)

    def set_cap(self, cap: int) -> None:
        self.cap = cap
        self._save("settings", format=FORMAT_VERSION, cap=cap)

    def list_results(self) -> list[FileInfo]:
        """List the results, least recently used first. `modified` is the time of the last use."""
        return self._list_by_last_access(self._access_log.list_keys())

    def trim(self, limit: int, target_size: int) -> int:
        """If results exceed `limit` bytes, evict down to `target_size`. Return the bytes freed."""
        records = self._access_log.list_keys()
        results = self._list_by_last_access(records)
        size = initial_size = sum(file.size for file in results)
        count = 0
        while initial_size > limit and size > target_size:
            size -= results[count].size
            count += 1
        self._backend.remove([file.path for file in results[:count]])
        if records:
            access_times = {_get_key(file): file.modified for file in results[count:]}
            self._access_log.put(uuid.uuid4().hex, access_times)
            self._access_log.remove(*records)
        self._save("usage", size=size, counted=time.time(), collected=self._collected_at)
        return initial_size - size

    def list_job_directories(self) -> list[FileInfo]:
        """List the directories of unfinished jobs and the scratch directories of runs."""
        directories: defaultdict[str, list[FileInfo]] = defaultdict(list)
        for file in self._backend.list_files("jobs") + self._backend.list_files("scratch"):
            kind, name, *subpath = file.path.split("/")
            if subpath and _KEY_PATTERN.fullmatch(name):
                directories[f"{kind}/{name}"].append(file)
        return [
            FileInfo(path, sum(file.size for file in files), max(file.modified for file in files))
            for path, files in directories.items()
        ]

    def is_in_use(self, directory: FileInfo) -> bool:
        kind, name = directory.path.split("/")
        runs = [name] if kind == "scratch" else get_seed_namespace(self._store, name).list_keys()
        return any(get_run_status(self._store, run) > RunStatus.STOPPED for run in runs)

    def collect(self, grace: float = GRACE_PERIOD_SECONDS) -> int:
        """Remove unused directories that are unmodified for `grace` seconds. Return the bytes freed."""
        now, freed_bytes = time.time(), 0
        for directory in self.list_job_directories():
            # A resume never reads scratch files, but their run may be on a suspended machine.
            min_age = grace if directory.path.startswith("jobs/") else min(grace, DAY)
            if now - directory.modified >= min_age and not self.is_in_use(directory):
                self._backend.clear(directory.path)
                freed_bytes += directory.size
        directories = (f"{parent}{TEMP_DIRECTORY}" for parent in ("", "results/", "used/"))
        temp_files = [file for path in directories for file in self._list_entries(path)]
        expired = [file for file in temp_files if now - file.modified > HOUR]
        self._backend.remove([file.path for file in expired])
        return freed_bytes + sum(file.size for file in expired)

    def _list_by_last_access(self, records: Iterable[str]) -> list[FileInfo]:
        """Take access times from the access log `records`, since object stores do not keep them."""
        access_times: dict[str, float] = {}
        for record in self._access_log.get_many(records).values():
            for key, timestamp in _filter_numbers(record).items():
                access_times[key] = max(timestamp, access_times.get(key, 0))
        results = []
        for file in self._list_entries("results"):
            if file.path.count("/") == 1:
                last_access = max(file.modified, access_times.get(_get_key(file), 0))
                results.append(FileInfo(file.path, max(file.size, BLOCK_SIZE), last_access))
        return sorted(results, key=lambda file: file.modified)

    def _list_entries(self, directory: str) -> list[FileInfo]:
        """List the files whose names are keys. Other files may be the user's, and are left alone."""
        files = self._backend.list_files(directory)
        return [file for file in files if _KEY_PATTERN.fullmatch(_get_key(file))]

    def _load(self, *names: str) -> list[dict[str, float]]:
        """Read JSON metadata files, which every format version can parse. Invalid values are dropped."""
        records: list[dict[str, float]] = []
        for content in self._backend.read([ByteRange(name, 0, BLOCK_SIZE) for name in names]):
            records.append({})
            with suppress(ValueError, RecursionError):
                records[-1] = _filter_numbers(json.loads(content))
        return records

    def _save(self, name: str, **numbers: float) -> None:
        self._backend.write({name: [json.dumps(numbers).encode()]})


def _filter_numbers(record: Any) -> dict[str, float]:
    pairs = record.items() if isinstance(record, dict) else ()
    return {key: value for key, value in pairs if type(value) in (int, float) and 0 <= value < 1e30}


def _get_key(file: FileInfo) -> str:
    return file.path.rpartition("/")[2]
