"""A job's warnings do not depend on what its other threads do to their filters."""

import threading
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.jobs import run_job, use_workers

import foldwise as fw
from foldwise.backends.runtime.child_process import run_in_child
from foldwise.backends.runtime.thread_pool import create_thread_pool
from foldwise.backends.runtime.warning_filters import ignore_warnings, isolate_filters


def test_overlapping_catch_warnings_leaves_no_filter():
    first_entered, second_entered, first_exited = (threading.Event() for _ in range(3))

    def run_first():
        with warnings.catch_warnings(action="ignore"):
            first_entered.set()
            assert second_entered.wait(60)
        first_exited.set()

    def run_second():
        assert first_entered.wait(60)
        with warnings.catch_warnings():  # saves, and then restores, whatever filters it sees
            second_entered.set()
            assert first_exited.wait(60)

    with pytest.warns(UserWarning, match="after"), isolate_filters():
        with create_thread_pool(2) as pool:
            for future in [pool.submit(run_first), pool.submit(run_second)]:
                future.result()
        warnings.warn("after", stacklevel=1)


def test_ignore_warnings_excludes_host_threads(recwarn):
    with ignore_warnings():
        with create_thread_pool(1) as pool:
            pool.submit(warnings.warn, "worker").result()
        (thread := threading.Thread(target=warnings.warn, args=["host thread"])).start()
        thread.join()
    assert [str(item.message) for item in recwarn] == ["host thread"]


def test_child_process_reissues_warnings():
    with pytest.warns(UserWarning, match="child"), isolate_filters():
        run_in_child(warnings.warn, "child")


def ignore_all_warnings(X):
    if threading.current_thread() is not threading.main_thread():
        warnings.simplefilter("ignore")
    return X


def test_filter_left_by_worker_hides_no_failed_trial():
    X = np.random.default_rng(0).normal(size=(60, 2))
    pipeline = make_pipeline(FunctionTransformer(ignore_all_warnings), Ridge())
    with use_workers(2), pytest.warns(Warning, match="2 fits failed out of a total of 4"):
        grid = {"ridge__alpha": [1, -1]}
        frame = pd.DataFrame(X, columns=["x", "y"])
        run_job(fw.search, pipeline, grid, frame, target="y", cv=2, refit=False, rows=10)
