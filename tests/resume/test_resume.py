"""Jobs that are interrupted at a chosen write to the store, and then resumed."""

import errno
import gzip
import itertools
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, SGDClassifier
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from support.s3 import s3  # noqa: F401
from support.tables import NUMERIC_COLUMNS, make_table_subset

import foldwise as fw
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.runtime.node_runner import NodeRunner
from foldwise.flows.training.reductions import SequentialReduction, TreeReduction
from foldwise.storage.store.filesystem import LocalBackend
from foldwise.storage.store.store import Store

FRAME = make_table_subset(NUMERIC_COLUMNS, "binary")
BATCH_COUNT = 4
SETTINGS = {"power": 1}
LEARNERS = {
    "iterative": LogisticRegression(),
    "sequential": SGDClassifier(max_iter=3, tol=None, random_state=0),
}


@pytest.fixture
def data(tmp_path):
    FRAME.to_csv(tmp_path / "data.csv", index=False)
    return tmp_path / "data.csv"


def run(job, model, data, store, **keywords):
    source = fw.read(data, batch_rows=len(FRAME) // BATCH_COUNT)
    keywords = {"target": "binary", "orchestrate": False, "collect": False, **keywords}
    return job(make_pipeline(StandardScaler(), model), source, store=store, **keywords)


def fit(model, data, store, **keywords):
    return run(fw.fit, model, data, store, **keywords)[-1].coef_.tobytes()


def list_files(store, directory=""):
    return [path for path in (store / "_foldwise" / directory).rglob("*") if path.is_file()]


class FaultInjector:
    """Record the trained batches, and fail every write once `limit` results are written."""

    def __init__(self, monkeypatch):
        self.configure(np.inf, None)
        replace = os.replace

        def publish(temp_path, path):
            if self.write_count >= self.limit:
                raise self.error
            self.write_count += "/results/" in str(path)
            replace(temp_path, path)

        monkeypatch.setattr(os, "replace", publish)
        for reduction_class, name in (
            (TreeReduction, "train"),
            (SequentialReduction, "train"),
        ):
            monkeypatch.setattr(
                reduction_class, name, self._count_calls(getattr(reduction_class, name))
            )

    def configure(self, limit, error):
        for thread in threading.enumerate():  # workers outlive Ctrl-C
            if thread.name.startswith("foldwise_"):
                thread.join()
        self.limit, self.error, self.write_count, self.trained_batches = limit, error, 0, []

    def _count_calls(self, method):
        def call_and_record(reduction, inputs):
            self.trained_batches += [reduction] * bool(inputs)
            return method(reduction, inputs)

        return call_and_record


@pytest.fixture
def faults(monkeypatch):
    return FaultInjector(monkeypatch)


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    ("error", "error_class", "message"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, None),
        (
            OSError(errno.ENOSPC, "full"),
            fw.StoreError,
            "^The store at .* is out of space.*resume it.$",
        ),
        (
            OSError(errno.EIO, "gone"),
            fw.StoreError,
            "^The store at .* does not answer.*resume it.$",
        ),
    ],
    ids=["Ctrl-C", "full disk", "lost store"],
)
def test_resume_continues_mid_epoch(
    learner, error, error_class, message, data, faults, monkeypatch
):
    monkeypatch.setenv("FOLDWISE_STORE_PATIENCE", "0")
    model, store = LEARNERS[learner], data.parent / "store"
    expected = fit(model, data, data.parent / "undisturbed")
    faults.configure(faults.write_count - 2, error)
    with pytest.raises(error_class, match=message):
        fit(model, data, store)
    faults.configure(np.inf, None)
    assert not [path for path in list_files(store) if path.parent.name == "drafts"]
    assert fit(model, data, store) == expected
    assert 0 < len(faults.trained_batches) < BATCH_COUNT
    assert list_files(store, "jobs") == list_files(store, "scratch") == []


def test_partial_transform_resumes(data, monkeypatch):
    model, keywords = LEARNERS["sequential"], {"regime": "partial-transform"}
    expected = fit(model, data, data.parent / "undisturbed", **keywords)
    original, batches = NodeRunner.run_nodes, itertools.count(1)

    def run_nodes(runner, nodes):
        if next(batches) == BATCH_COUNT:
            raise KeyboardInterrupt
        original(runner, nodes)

    monkeypatch.setattr(NodeRunner, "run_nodes", run_nodes)
    with pytest.raises(KeyboardInterrupt):
        fit(model, data, data.parent / "store", **keywords)
    assert fit(model, data, data.parent / "store", **keywords) == expected
    assert next(batches) == BATCH_COUNT + 2


def test_resume_reuses_generated_seeds(data, faults):
    def validate(folds):
        model, splitter = SGDClassifier(max_iter=2, tol=None), KFold(folds, shuffle=True)
        result = run(fw.cross_validate, model, data, store, cv=splitter, return_estimator=True)
        return result["estimator"][0][-1].random_state

    store = data.parent / "store"
    validate(2)  # the second run writes only what depends on the seed
    faults.configure(np.inf, None)
    first = validate(2)
    faults.configure(faults.write_count - 1, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        validate(2)
    faults.configure(np.inf, None)
    other_job = validate(3)
    faults.configure(np.inf, None)
    assert len({first, other_job, validate(2)}) == 3
    assert len(faults.trained_batches) < BATCH_COUNT


def test_concurrent_jobs_share_store(data):
    models = [*LEARNERS.values()] * 2
    expected = [fit(model, data, data.parent / "alone") for model in models]
    with ThreadPoolExecutor(len(models)) as pool, warnings.catch_warnings():
        assert list(pool.map(lambda model: fit(model, data, data.parent / "s"), models)) == expected


def test_corrupt_entries_recomputed(data, faults):
    model, store = LEARNERS["sequential"], data.parent / "store"
    expected = fit(model, data, store)
    for index, path in enumerate(list_files(store, "results")):
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) * (index % 2))
    initial_count = len(faults.trained_batches)
    assert fit(model, data, store) == expected
    assert len(faults.trained_batches) == 2 * initial_count


def raise_to_power(X):
    return X ** SETTINGS["power"]


def test_changed_data_parameter_or_code_invalidates_cache(data, monkeypatch):
    def fit_coefficients(store, alpha):
        model = make_pipeline(FunctionTransformer(raise_to_power), Ridge(alpha))
        keywords = {"target": "normal", "orchestrate": False, "store": data.parent / store}
        return fw.fit(model, data, **keywords)[-1].coef_.tobytes()

    def change_digit():
        status = data.stat()
        data.write_text(data.read_text().replace("1", "2", 1))
        os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))

    FRAME[NUMERIC_COLUMNS].to_csv(data, index=False)
    changes = [(int, 1), (int, 2), (change_digit, 2), (lambda: SETTINGS.update(power=2), 2)]
    monkeypatch.setitem(SETTINGS, "power", 1)
    results = set()
    for index, (change, alpha) in enumerate(changes):
        change()
        results.add(actual := fit_coefficients("store", alpha))
        assert actual == fit_coefficients(f"empty {index}", alpha)
    assert len(results) == len(changes)


def test_file_modified_during_job_raises(data, monkeypatch):
    write = LocalBackend.write

    def write_and_change(backend, entries):
        if any(path.startswith("results/") for path in entries):
            with data.open("a") as file:
                file.write("1,1,1,1,yes\n")
        write(backend, entries)

    monkeypatch.setattr(LocalBackend, "write", write_and_change)
    with pytest.raises(fw.DataError, match="changed while"):
        fit(LEARNERS["iterative"], data, data.parent / "store")


def test_s3_data_and_store_survive_outage(data, s3, monkeypatch):  # noqa: F811
    model, bucket = LEARNERS["sequential"], s3.create_bucket()
    expected = fit(model, data, data.parent / "local")
    fsspec.filesystem("s3").put_file(data, url := f"{bucket}/data.csv")
    commit_batch, call_counter = SequentialReduction.commit_batch, itertools.count(1)

    def commit_after_outage(reduction, index):
        if next(call_counter) == 2 * BATCH_COUNT:
            s3.failures = 3
        return commit_batch(reduction, index)

    monkeypatch.setattr(SequentialReduction, "commit_batch", commit_after_outage)
    assert fit(model, url, bucket) == expected
    assert next(call_counter) > 2 * BATCH_COUNT
    assert Store(bucket).backend.list_files("jobs") == []
    s3.requests.clear()
    assert fit(model, url, bucket) == expected
    assert len(s3.requests) < 60


@pytest.mark.parametrize("name", ["data.parquet", "data.csv.gz"])
def test_data_outage_is_retried_and_never_scored_as_nan(name, data, s3, monkeypatch):  # noqa: F811
    def validate(store, failures):
        outages = iter([failures])

        def scan_in_outage(*arguments):
            s3.failures = next(outages, s3.failures)
            return scan(*arguments)

        monkeypatch.setattr(Dataset, "scan_batch", scan_in_outage)
        return run(fw.cross_val_score, RidgeClassifier(), url, data.parent / store, cv=2).tolist()

    scan = Dataset.scan_batch
    content = gzip.compress(data.read_bytes()) if "csv" in name else FRAME.to_parquet()
    fsspec.filesystem("s3").pipe_file(url := f"{s3.create_bucket()}/{name}", content)
    assert validate("disturbed", 4) == validate("undisturbed", 0)
    monkeypatch.setenv("FOLDWISE_STORE_PATIENCE", "0")
    with pytest.raises(fw.StoreError, match=f"{name} does not answer"):
        validate("lost", np.inf)
