"""Pre-starts the process of a served job's next run, so that its imports are complete.

As with Prefect's processes, each executes one run, and imports the user's code only for that run.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnProcess
from typing import Any

from foldwise.flows.orchestration.client.prefect_patches import replace_multiprocessing
from foldwise.flows.orchestration.importing import import_modules

_PRELOADED_MODULES = (
    "foldwise.flows.orchestration.client.flow",
    "foldwise.flows.orchestration.deployed",
    "foldwise.flows.deployment.runs",
    "foldwise.storage.sources.factory",
)


@contextmanager
def use_warm_processes() -> Iterator[None]:
    """Make Prefect's runner execute each flow run in a pre-started process."""
    with closing(_WarmProcessPool()) as pool, replace_multiprocessing(pool):
        yield


class _WarmProcessPool:
    """One idle process, behind the subset of `multiprocessing` that Prefect's engine calls."""

    def __init__(self) -> None:
        self._idle_process: _WarmProcess | None = None
        self._is_closed = False
        self._lock = threading.Lock()
        self._start_idle_process()

    def get_context(self, method: str) -> _WarmProcessPool:
        return self

    def Process(self, target: Callable[..., object], args: tuple[Any, ...]) -> _WarmProcess:
        with self._lock:
            process, self._idle_process = self._idle_process, None
        if process is None or not process.is_alive():
            process = _WarmProcess(self._start_idle_process)
        with process.sender:
            process.sender.send((target, args))
        return process

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._idle_process is not None:
                self._idle_process.kill()

    def _start_idle_process(self) -> None:
        with self._lock:
            if self._idle_process is None and not self._is_closed:
                self._idle_process = _WarmProcess(self._start_idle_process)


class _WarmProcess(SpawnProcess):
    """A started process that waits for its target on a pipe.

    `on_exit` starts the next one only after `join`, since its imports would compete for a core.
    """

    def __init__(self, on_exit: Callable[[], None]) -> None:
        receiver, sender = Pipe(duplex=False)
        super().__init__(target=_run_received_target, args=[receiver])
        with receiver:
            super().start()
        # Assigned after `start`, which pickles this object for the child.
        self.sender, self._on_exit = sender, on_exit

    def start(self) -> None:
        """Do nothing, since the constructor has started the process."""

    def join(self, timeout: float | None = None) -> None:
        super().join(timeout)
        self._on_exit()


def _run_received_target(receiver: Connection) -> None:
    try:
        with receiver:
            import_modules(*_PRELOADED_MODULES)
            target, args = receiver.recv()
    except EOFError, KeyboardInterrupt:  # the runner has exited
        return
    target(*args)
