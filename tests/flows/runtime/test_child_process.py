"""Forks from several threads."""

import os
import threading
import time

from foldwise.backends.runtime.child_process import run_in_child
from foldwise.backends.runtime.thread_pool import create_thread_pool


def test_forks_never_overlap(monkeypatch):
    fork, lock = os.fork, threading.Lock()

    def fork_with_delay():
        assert lock.acquire(blocking=False)
        time.sleep(0.05)
        process_id = fork()
        lock.release()
        return process_id

    monkeypatch.setattr(os, "fork", fork_with_delay)
    with create_thread_pool(2) as pool:
        process_ids = set(pool.map(run_in_child, [os.getpid] * 2))
    assert len(process_ids - {os.getpid()}) == 2
