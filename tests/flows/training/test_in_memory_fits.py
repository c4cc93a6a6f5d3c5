"""In-memory fits and predictions stay within the budget, and Ctrl-C stops them."""

import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import warnings
from contextlib import nullcontext

import numpy as np
import psutil
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.cluster import Birch
from sklearn.ensemble import ExtraTreesClassifier, RandomForestRegressor
from sklearn.impute import KNNImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.jobs import run_job

import foldwise as fw
from foldwise.backends.runtime import allocator, child_process
from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.storage.store.chunked import get_chunked, put_chunked
from foldwise.storage.store.store import Store

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(300, 4))
y = X.sum(axis=1)


class AllocatingRegressor(RegressorMixin, BaseEstimator):
    """Predicts the mean, after holding `size` bytes for a while."""

    def __init__(self, size=0):
        self.size = size

    def fit(self, X, y):
        buffer = np.ones(self.size, np.uint8)
        time.sleep(0.3)
        self.mean_, self.process_id_ = np.mean(y) * buffer[:1].sum(), os.getpid()
        return self

    def predict(self, X):
        return np.full(len(X), self.mean_)


def get_budget(extra_bytes):
    allocator.release_free_memory()
    return psutil.Process().memory_info().rss + extra_bytes


def measure_peak_allocation(function, *arguments, **keywords):
    tracemalloc.start()
    try:
        return function(*arguments, **keywords), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_fit_above_budget_raises_before_limit():
    memory = get_budget(150_000_000)
    with pytest.raises(fw.BudgetError, match=r"AllocatingRegressor.* 300 rows takes more"):
        run_job(fw.fit, AllocatingRegressor(10**9), (X, y), memory=memory)
    assert not child_process.measure_children_memory()


class IncrementalAllocatingRegressor(AllocatingRegressor):
    def fit(self, X, y):
        return self.partial_fit(X, y)

    def partial_fit(self, X, y):
        self.mean_ = np.ones(self.size if len(X) > 64 else 1, np.uint8)[0]
        return self


@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (IncrementalAllocatingRegressor(10**9), {}),
        (IncrementalAllocatingRegressor(10**9), {"regime": "partial-transform"}),
        (fw.BatchedBaggingRegressor(IncrementalAllocatingRegressor(10**9)), {}),
    ],
)
def test_batch_fit_above_budget_raises(estimator, options):
    data = X.repeat(50, axis=0), y.repeat(50)
    with pytest.raises(fw.BudgetError, match="stopped"):
        run_job(fw.fit, estimator, data, memory=get_budget(150_000_000), **options)


def test_deeply_linked_model_fitted():
    model = run_job(
        fw.fit,
        Birch(threshold=0.01, branching_factor=2, n_clusters=None),
        X.repeat(3, 0) + GENERATOR.random((900, 4)),
    )
    assert len(model.subcluster_centers_) > 800


def test_report_counts_child_memory():
    baseline = get_budget(0)
    model = run_job(fw.fit, AllocatingRegressor(80_000_000), (X, y))
    assert model.process_id_ != os.getpid()
    assert fw.last_report().peak_memory > baseline + 70_000_000


def test_concurrent_folds_above_budget_run_sequentially():
    estimator = AllocatingRegressor(120_000_000)
    actual = run_job(fw.cross_val_score, estimator, (X, y), cv=2, memory=get_budget(250_000_000))
    assert np.allclose(actual, cross_val_score(AllocatingRegressor(1), X, y, cv=2))


def test_stopped_fit_falls_back_to_batches(monkeypatch):
    estimator = MLPRegressor(hidden_layer_sizes=4, max_iter=3, shuffle=False, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        expected = estimator.fit(X, y).predict(X)
        monkeypatch.setattr(MLPRegressor, "_fit", allocate_on_all_rows(MLPRegressor._fit))
        model = run_job(fw.fit, estimator, (X, y), memory=get_budget(150_000_000))
    assert fw.last_report().steps[0].fidelity == "sequential"
    assert np.allclose(model.predict(X), expected)


def allocate_on_all_rows(fit):
    def fit_with_allocation(self, features, *arguments, **keywords):
        if len(features) == len(X):
            np.ones(10**9, np.uint8)
        return fit(self, features, *arguments, **keywords)

    return fit_with_allocation


def test_child_returns_lambdas_warnings_and_exceptions():
    class WarningRegressor(KNeighborsRegressor):
        def fit(self, X, y):
            warnings.warn("from fit", UserWarning, stacklevel=1)
            self.process_id_ = os.getpid()
            return super().fit(X, y)

    estimator = WarningRegressor(weights=lambda distances: 1 / (1 + distances))
    with pytest.warns(UserWarning, match="from fit"):
        model = run_job(fw.fit, estimator, (X, y))
    assert model.process_id_ != os.getpid()
    assert (type(model), model.weights) == (WarningRegressor, estimator.weights)
    with pytest.raises(ValueError, match="Input X contains NaN"):
        run_job(fw.fit, KNeighborsRegressor(), (X * np.nan, y))


def test_unpicklable_result_computed_in_process():
    assert child_process.run_in_child(lambda: (threading.Lock(), os.getpid()))[1] == os.getpid()


def test_deadlocked_child_falls_back_to_process(monkeypatch):
    monkeypatch.setattr(child_process, "_DEADLOCK_TIMEOUT", 0.2)
    lock = threading.Lock()
    lock.acquire()
    threading.Timer(0.1, lock.release).start()
    assert child_process.run_in_child(lambda: lock.acquire() and os.getpid()) == os.getpid()


def test_chunked_forest_round_trip_without_copies(tmp_path):
    labels = GENERATOR.integers(0, 100, 2000)
    forest = ExtraTreesClassifier(12, random_state=0).fit(
        features := X.repeat(7, 0)[:2000] + GENERATOR.random((2000, 4)), labels
    )
    results = Store(tmp_path).results
    ref, write_peak = measure_peak_allocation(put_chunked, results, "key", forest)
    loaded, read_peak = measure_peak_allocation(get_chunked, results, "key", ref.size)
    assert np.array_equal(loaded.predict_proba(features), forest.predict_proba(features))
    assert max(write_peak, read_peak) < 0.7 * ref.size
    assert get_chunked(results, "key", ref.size - 1) is None
    results.remove(next(key for key in results.list_keys() if key != "key"))
    assert get_chunked(results, "key", ref.size) is None


@pytest.mark.parametrize(
    ("estimator", "train_rows", "test_rows"),
    [(GaussianNB(), 1000, 60_000), (KernelRidge(kernel="rbf"), 1000, 30_000)],
)
def test_predict_bounds_temporary_arrays(estimator, train_rows, test_rows):
    features = GENERATOR.normal(size=(test_rows, 2))
    estimator.fit(features[:train_rows], np.arange(train_rows) % 500)
    actual, peak = measure_peak_allocation(run_job, fw.predict, estimator, features)
    assert peak < 100_000_000  # one number per row and class, or training row, takes 240 MB
    assert np.allclose(actual[-500:], estimator.predict(features[-500:]))


def test_large_model_applied_within_budget():
    imputer = KNNImputer().fit(GENERATOR.random((400_000, 20)))
    features = np.where(np.eye(3, 20), np.nan, 0.5)
    with pytest.raises(fw.BudgetError, match="stopped"):  # it copies its 64 MB of rows three times
        run_job(fw.transform, imputer, features, memory=get_budget(110_000_000))
    imputer.fit(GENERATOR.random((60_000, 20)))
    actual = run_job(fw.transform, fw.declare_rowwise(imputer), features)
    assert np.allclose(actual, imputer.transform(features))


def test_solver_memory_checked_before_allocation(monkeypatch):
    monkeypatch.setattr(MemoryBudget, "step_limit", 20_000_000)
    data = np.arange(20_000)[:, None], np.arange(20_000) % 20
    pipeline = make_pipeline(OneHotEncoder(), LogisticRegression())
    tracemalloc.start()
    with pytest.raises(fw.BudgetError, match="400,020 coefficients"):
        run_job(fw.fit, pipeline, data, collect=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50_000_000  # the workspace of L-BFGS alone takes 80 MB


def test_oversized_network_rejected():
    with pytest.raises(fw.BudgetError, match=r"hidden_layer_sizes=\(90000, 90000\)"):
        run_job(
            fw.fit,
            MLPRegressor(hidden_layer_sizes=(90_000, 90_000)),
            (X, y),
            collect=False,
            memory="20GB",
        )


@pytest.mark.parametrize(
    ("estimator", "accepted_rows", "rejected_rows"),
    [(KernelRidge(), 2000, 7000), (RandomForestRegressor(10), 100_000, 600_000)],
)
def test_explain_predicts_model_size(estimator, accepted_rows, rejected_rows):
    features = GENERATOR.normal(size=(rejected_rows, 2))
    plans = [
        run_job(fw.explain, estimator, (part[:, :1], part[:, 1]), memory=get_budget(450_000_000))
        for part in (features[:accepted_rows], features)
    ]
    assert [plan.steps[0].fidelity for plan in plans] == ["in-memory", "refused"]


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_fork_warning_is_ignored_after_another_thread_restores_filters(monkeypatch):
    catch_warnings = warnings.catch_warnings
    monkeypatch.setattr(
        warnings,
        "catch_warnings",
        lambda **options: (
            nullcontext() if options == {"action": "ignore"} else catch_warnings(**options)
        ),
    )
    assert len(run_job(fw.fit, RandomForestRegressor(2), (X, y)).estimators_) == 2


INTERRUPTED_JOB = """
import signal, sys
import numpy as np
from sklearn.ensemble import GradientBoostingRegressor
import foldwise as fw
signal.signal(signal.SIGINT, signal.default_int_handler)
X = np.random.default_rng(0).normal(size=(20_000, 10))
estimator = GradientBoostingRegressor(n_estimators=10**5)
fw.cross_val_score(estimator, (X, X.sum(axis=1)), store=sys.argv[1], orchestrate=False)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signal_ends_job_and_children(signal_number, tmp_path):
    process = psutil.Popen(
        [sys.executable, "-c", INTERRUPTED_JOB, tmp_path], stderr=subprocess.DEVNULL
    )
    deadline = time.monotonic() + 60
    while not (children := [child for child in process.children() if child.cpu_times().user > 0.3]):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    process.send_signal(signal_number)
    _, running = psutil.wait_procs([process, *children], timeout=20)
    running = [item for item in running if item.status() != psutil.STATUS_ZOMBIE]
    for item in running:
        item.kill()
    assert not running
