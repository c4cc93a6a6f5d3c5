"""Run a study's pipelines in a subprocess, which is killed when a pipeline exceeds a limit."""

import os
import subprocess
import sys
import threading
import time
import warnings
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import psutil
from threadpoolctl import threadpool_limits

from foldwise.backends.errors import FoldwiseError
from foldwise.selection import candidates
from foldwise.selection.trial import Split, Trial

FINISHED, FAILED, OUT_OF_TIME, OUT_OF_MEMORY = "finished", "failed", "time", "memory"
_POLL_SECONDS = 0.02
_MAX_ERROR_LENGTH = 200

type Result = dict[str, Any]


@dataclass(frozen=True)
class PipelineLimits:
    """The CPU seconds of one pipeline, and the resident bytes of the process that runs it."""

    seconds: float
    memory: int


class Worker:
    """A subprocess that starts on first use, and again after it has been killed."""

    def __init__(self, limits: PipelineLimits) -> None:
        self._limits = limits
        self._process: Any = None
        self._closed = False

    def run_pipelines(self, choice: str, split: Split, seed: int) -> list[Result]:
        """Return a result per classifier. The preprocessor is refitted only after a kill."""
        results: list[Result] = []
        prepared: Result | None = None
        for name, classifier_class in candidates.CLASSIFIERS.items():
            if prepared is None or (self._process is None and prepared["status"] == FINISHED):
                prepared = self._fit_preprocessor(choice, split, seed)
            result = prepared
            if prepared["status"] == FINISHED:
                classifier = candidates.clone_with_seed(classifier_class(), seed)
                result = self._send_request(classifier, self._limits.seconds - prepared["seconds"])
            results.append({"preprocessor": choice, "classifier": name, **result})
        return results

    def close(self) -> None:
        self._closed = True
        self._kill_process()

    def _fit_preprocessor(self, choice: str, split: Split, seed: int) -> Result:
        # One allocation of this size could exhaust the machine's memory between two polls.
        width = candidates.estimate_output_width(choice, split.X.shape[1])
        if 8 * (len(split.y) + len(split.y_test)) * width > self._limits.memory:
            return {"status": OUT_OF_MEMORY}
        request = candidates.make_preprocessor(choice, seed), split
        return self._send_request(request, self._limits.seconds)

    def _send_request(self, request: Any, seconds: float) -> Result:
        process = self._process or self._start_process()
        try:
            deadline = _get_cpu_seconds(process) + seconds
            self._connection.send(request)
            while not self._connection.poll(_POLL_SECONDS):
                if process.memory_info().rss > self._limits.memory:
                    return self._kill_process(OUT_OF_MEMORY)
                if _get_cpu_seconds(process) > deadline:
                    return self._kill_process(OUT_OF_TIME)
            reply: Result = self._connection.recv()
        except EOFError, OSError, psutil.Error:
            if self._closed:  # the study is stopping, so the pipeline is not at fault
                raise
            return self._kill_process(FAILED) | {"error": "its process crashed"}
        return reply

    def _start_process(self) -> Any:
        self._connection, child_connection = Pipe()
        descriptor = child_connection.fileno()
        command = [sys.executable, "-P", "-m", __name__, str(descriptor), str(os.getpid())]
        # A new session keeps Ctrl-C from being recorded as a pipeline's failure.
        with child_connection:
            self._process = psutil.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[descriptor], start_new_session=True
            )
        self._connection.recv()
        if (rss := self._process.memory_info().rss) >= self._limits.memory:
            raise FoldwiseError(
                f"pipeline_memory={self._limits.memory} is less than the {rss // 10**6} MB that "
                "the libraries take; raise it."
            )
        return self._process

    def _kill_process(self, status: str = FAILED) -> Result:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()
        return {"status": status}


def _get_cpu_seconds(process: Any) -> float:
    return float(sum(process.cpu_times()[:2]))


def _serve_requests(connection: Connection) -> None:
    """Answer requests: a (preprocessor, split) pair, or a classifier to measure after it."""
    trial: Any = None
    reply: Result = {}
    while True:
        try:
            connection.send(reply)
            request = connection.recv()
        except EOFError, OSError:
            return
        try:
            if isinstance(request, tuple):
                trial = None  # free the previous split before the next one is measured
                trial = Trial(*request)
                reply = {"status": FINISHED, "seconds": trial.fit_seconds + trial.test_seconds}
            else:
                reply = {"status": FINISHED, **trial.measure_pipeline(request)}
        except MemoryError:
            reply = {"status": OUT_OF_MEMORY}
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            reply = {"status": FAILED, "error": reason[:_MAX_ERROR_LENGTH]}


def _watch_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_watch_parent, args=[int(sys.argv[2])], daemon=True).start()
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        _serve_requests(Connection(int(sys.argv[1])))
