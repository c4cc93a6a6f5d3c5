"""Helpers that run jobs on many batches, with an empty store and without Prefect."""

import tempfile
import threading
import warnings
from types import SimpleNamespace
from unittest import mock

from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support.tables import NULLABLE_COLUMNS, NUMERIC_COLUMNS, TEXT_COLUMNS

import foldwise as fw
from foldwise.flows import orchestration
from foldwise.flows.runtime.tracker import Tracker

FEATURES = [*NUMERIC_COLUMNS, *NULLABLE_COLUMNS, *TEXT_COLUMNS]
ONE_EPOCH = {"max_iter": 1, "tol": None, "shuffle": False}


def run_job(job, *arguments, rows=None, **keywords):
    """Run `job` with its last argument, the data, split into batches of `rows` rows."""
    *leading_arguments, data = arguments
    with tempfile.TemporaryDirectory() as store:
        source = fw.read(data, batch_rows=rows) if rows else data
        return job(*leading_arguments, source, **{"orchestrate": False, "store": store, **keywords})


def use_workers(count):
    """Return a context in which jobs have up to `count` worker threads."""
    return mock.patch(
        "foldwise.flows.runtime.budget.joblib", SimpleNamespace(cpu_count=lambda: count)
    )


def call_without_warnings(function, *arguments, **keywords):
    with warnings.catch_warnings(action="ignore"):
        return function(*arguments, **keywords)


def make_preprocessed_pipeline(*steps, scaler=None, encoder=None):
    """Impute and scale the numbers, impute and encode the text, and then `steps`."""
    numbers = make_pipeline(SimpleImputer(), scaler or StandardScaler())
    encoder = encoder or OneHotEncoder(handle_unknown="ignore")
    text = make_pipeline(SimpleImputer(strategy="most_frequent"), encoder)
    branches = [
        ("numbers", numbers, NUMERIC_COLUMNS + NULLABLE_COLUMNS),
        ("text", text, TEXT_COLUMNS),
    ]
    return make_pipeline(ColumnTransformer(branches, sparse_threshold=0), *steps)


class RecordingTracker(Tracker):
    """A replacement for Prefect that records nodes in order of completion."""

    is_recording = True

    def __init__(self, monkeypatch):
        self.names, self.edges, self.cached = [], set(), set()
        self._lock = threading.Lock()
        monkeypatch.setattr(orchestration, "prestart_server", lambda: None)
        monkeypatch.setattr(orchestration, "run_flow", lambda name, parameters, body: body(self))

    def run_task(self, name, needs, work):
        result = work()
        with self._lock:
            self.names.append(name)
            self.edges |= {(need, name) for need in needs}
            self.cached |= {name} if result.cached else set()
        return name
