"""Runs of a job: liveness detection, and takeover of a stopped run.

A run keeps its seed next to the job's spills until it succeeds, and a heartbeat in its scratch
namespace until it ends. Stopping a run therefore needs only a deletion, which works on a full disk.
"""

import os
import secrets
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from pathlib import Path

import psutil

from foldwise.backends.errors import StoreError
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.home import make_private_directory
from foldwise.storage.store.filesystem import LocalBackend
from foldwise.storage.store.store import Store, StoreNamespace

_HEARTBEAT_SECONDS = 60
_HEARTBEAT_TIMEOUT_SECONDS = 10 * _HEARTBEAT_SECONDS
_active_runs: set[str] = set()


class RunStatus(IntEnum):
    STOPPED = 0
    #: The heartbeat is inconclusive: for example, it is recent but comes from another machine.
    UNKNOWN = 1
    RUNNING = 2


class Run:
    """One run of a job. All its runs share `spills`, and the last one to succeed clears it."""

    def __init__(self, store: Store, job: str) -> None:
        self.name = uuid.uuid4().hex
        self.spills = store.get_spill_namespace(job)
        self.scratch = store.get_scratch_namespace(self.name)
        self.seed = secrets.randbelow(2**30)
        self._store, self._seeds = store, get_seed_namespace(store, job)
        self._resumed_runs: list[str] = []

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Resume a stopped run of the job if there is one, and write heartbeats until exit."""
        stop_event = threading.Event()
        thread = threading.Thread(target=self._run_heartbeat, args=[stop_event], daemon=True)
        thread.start()
        _active_runs.add(self.name)
        try:
            self._take_over()
            yield
        except BaseException:
            self._store.backend.retry.disable_retries()
            raise
        finally:
            stop_event.set()
            _active_runs.discard(self.name)
            thread.join()
            with suppress(StoreError):
                self.scratch.clear()
        with suppress(StoreError):  # a failed cleanup must not discard the result
            self._delete_stale_runs()
            if set(self._seeds.list_keys()) <= {self.name}:
                self.spills.clear()
            else:
                self._seeds.remove(self.name)

    def _take_over(self) -> None:
        seeds = self._seeds.get_many(self._seeds.list_keys())
        runs = [run for run, seed in seeds.items() if type(seed) is int]
        statuses = {run: get_run_status(self._store, run) for run in runs}
        if resumable := [run for run in statuses if statuses[run] < RunStatus.RUNNING]:
            self.seed = seeds[min(resumable, key=statuses.__getitem__)]
            # A kill during a takeover leaves one seed under two run names.
            self._resumed_runs = [run for run in resumable if seeds[run] == self.seed]
        self._write_heartbeat()
        self._delete_stale_runs()

    def _delete_stale_runs(self) -> None:
        for run in self._resumed_runs.copy():
            if get_run_status(self._store, run) is RunStatus.STOPPED:
                self._store.get_scratch_namespace(run).clear()
                self._seeds.remove(run)
                self._resumed_runs.remove(run)

    def _run_heartbeat(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(_HEARTBEAT_SECONDS):
            with suppress(StoreError):  # if the error persists, the job raises it
                self._write_heartbeat()

    def _write_heartbeat(self) -> None:
        self.scratch.put("pulse", (_get_machine_id(), os.getpid(), time.time()))
        self._seeds.put(self.name, self.seed)


@contextmanager
def open_scratch_directory(scratch: StoreNamespace) -> Iterator[Path]:
    """Yield an empty private directory in a run's `scratch` space, for a library that needs files.

    A remote store has no directories, so a run of the default local store provides the space. What
    a killed run leaves there is removed by the next one, like any scratch file.
    """
    with ExitStack() as stack:
        if not isinstance(scratch.backend, LocalBackend):
            run = Run(Store(), combine_keys("local scratch"))
            stack.enter_context(run.activate())
            scratch = run.scratch
        name = f"{scratch.directory}/{uuid.uuid4().hex}"
        directory = Path(scratch.backend.root, name)
        scratch.backend.retry(make_private_directory, directory)
        stack.callback(scratch.backend.clear, name)
        yield directory


def get_seed_namespace(store: Store, job: str) -> StoreNamespace:
    """Return the namespace that maps each unfinished run of `job` to its seed."""
    return StoreNamespace(store.backend, f"{store.get_spill_namespace(job).directory}/seeds")


def get_run_status(store: Store, run: str) -> RunStatus:
    if run in _active_runs:
        return RunStatus.RUNNING
    local_id = _get_machine_id()
    match store.get_scratch_namespace(run).get("pulse"):
        case (machine, int(pid), float()) if machine == local_id and not _is_other_process(pid):
            return RunStatus.STOPPED
        case (machine, _, float(timestamp)) if time.time() - timestamp < _HEARTBEAT_TIMEOUT_SECONDS:
            return RunStatus.RUNNING if machine == local_id else RunStatus.UNKNOWN
        case (machine, _, _) if machine == local_id:
            return RunStatus.UNKNOWN  # suspended, or its PID was reused
    return RunStatus.STOPPED


def _is_other_process(pid: int) -> bool:
    """Return whether `pid` belongs to a live process other than this one."""
    try:
        return pid != os.getpid() and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error, ValueError:
        return False


def _get_machine_id() -> str:
    """Identify the host and PID namespace. Containers may share a host name but not their PIDs."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return combine_keys(socket.gethostname(), namespace)
