"""Spark jobs: task records, resuming, cache invalidation and error messages."""

import importlib.util
import subprocess
import sys
import threading
import time

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from support.jobs import ONE_EPOCH, RecordingTracker, run_job
from support.s3 import s3  # noqa: F401
from support.tables import NUMERIC_COLUMNS, make_table_subset

import foldwise as fw
from foldwise.backends.errors import ClusterError
from foldwise.cli import main
from foldwise.flows.deployment import parameters, runs
from foldwise.flows.runtime.tracker import Tracker
from foldwise.monoids.monoid import ReductionTree

FRAME = make_table_subset(NUMERIC_COLUMNS, "amount")


@pytest.fixture
def path(spark, tmp_path):
    FRAME.to_parquet(tmp_path / "rows.parquet")
    return str(tmp_path / "rows.parquet")


def get_persisted_rdds(spark):
    return dict(spark.sparkContext._jsc.getPersistentRDDs())


def test_pass_is_one_task_and_interrupted_epoch_resumes(spark, tmp_path, monkeypatch):
    class InterruptingTracker(RecordingTracker):
        def report_progress(self, label, done, total):
            if "partial_fit" in label and done == 1:
                raise KeyboardInterrupt

    rows = spark.range(0, 200, 1, 2).selectExpr("id % 7 AS x", "sin(id) AS y")
    pipeline = make_pipeline(StandardScaler(), SGDRegressor(**ONE_EPOCH))
    expected = run_job(fw.fit, pipeline, rows.toArrow(), target="y", collect=False, rows=100)
    keywords, before = (
        {"target": "y", "collect": False, "store": tmp_path},
        get_persisted_rdds(spark).keys(),
    )
    stopped = InterruptingTracker(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        fw.fit(pipeline, rows, **keywords)
    assert stopped.names[0] == "scan INP(d*)"
    assert [name for name in stopped.names if name.startswith("to_monoid")] == [stopped.names[1]]
    assert (stopped.names[0], stopped.names[1]) in stopped.edges
    assert get_persisted_rdds(spark).keys() <= before

    from foldwise.flows.spark.passes import SparkPass

    resumed, batches, note = RecordingTracker(monkeypatch), [], SparkPass._record_result
    monkeypatch.setattr(
        SparkPass,
        "_record_result",
        lambda self, result: batches.extend(result.row_counts) or note(self, result),
    )
    assert (fw.fit(pipeline, rows, **keywords)[-1].coef_ == expected[-1].coef_).all()
    assert batches == [1]
    assert "combine StandardScaler(d*)" in resumed.cached


def test_same_plan_on_new_rows_recomputes(spark, tmp_path):
    (tmp_path / "x.csv").write_text("1\n2\n")
    rows = spark.read.csv(str(tmp_path / "x.csv"), "x double")
    keywords = {"store": tmp_path / "store", "orchestrate": False}
    assert fw.fit(StandardScaler(), rows, **keywords).mean_ == [1.5]
    (tmp_path / "x.csv").write_text("7\n8\n")
    assert fw.fit(StandardScaler(), rows, **keywords).mean_ == [7.5]


@pytest.mark.parametrize("losses", [1, 3])
def test_nondeterministic_rows_restart_job_after_partition_loss(spark, monkeypatch, losses):
    remaining_losses, before = iter(range(losses)), get_persisted_rdds(spark)

    class UnpersistingTracker(RecordingTracker):
        def run_task(self, name, needs, work):
            if (
                name.startswith("combine StandardScaler(")
                and next(remaining_losses, None) is not None
            ):
                for number, rdd in get_persisted_rdds(spark).items():
                    number in before or rdd.unpersist(True)
            return super().run_task(name, needs, work)

    UnpersistingTracker(monkeypatch)
    rows = spark.range(0, 50, 1, 1).selectExpr("double(reflect('java.lang.Math', 'random')) AS x")
    twice = make_pipeline(StandardScaler(), StandardScaler())
    if losses == 1:
        assert abs(run_job(fw.fit, twice, rows, orchestrate=True)[1].mean_[0]) < 1e-12
    else:
        with pytest.raises(fw.DataError, match="write it to Parquet"):
            run_job(fw.fit, twice, rows, orchestrate=True)


def test_cancellation_stops_spark_job(spark, monkeypatch):
    class CancellingTracker(RecordingTracker):
        def report_progress(self, label, done, total):
            raise InterruptedError

    def sleep_on_full_batch(X):
        time.sleep(60 * (len(X) > 100))
        return X

    CancellingTracker(monkeypatch)
    pipeline, started_at = (
        make_pipeline(FunctionTransformer(sleep_on_full_batch), StandardScaler()),
        time.monotonic(),
    )
    with pytest.raises(InterruptedError):
        run_job(fw.fit, pipeline, FRAME, backend="spark", orchestrate=True)
    assert time.monotonic() - started_at < 50


@pytest.mark.parametrize("seed", range(20))
def test_partitions_of_any_length_combine_in_fixed_tree(spark, seed):
    from foldwise.flows.spark.tree_reduce import combine_subtrees

    class Term(str):
        def combine(self, other):
            return Term(f"({self} {other})")

    random = np.random.default_rng(seed)
    count, tree = int(random.integers(1, 70)), ReductionTree()
    for index in range(count):
        tree.add(index, Term(index))
    bounds = [0, *sorted(random.integers(0, count, 5).tolist()), count]
    runs = map(range, bounds[:-1], bounds[1:], strict=True)
    chunks = [
        chunk
        for run in runs
        for chunk in combine_subtrees(run, ((index, Term(index)) for index in run))
    ]
    merged_tree = ReductionTree()
    for index in range(count):
        merged_tree.add(index, dict(combine_subtrees(range(count), chunks)).get(index))
    assert merged_tree.pop_total() == tree.pop_total()


def test_many_partitions_reduce_to_one_result(spark):
    from foldwise.backends.spark.rdd import Cluster
    from foldwise.flows.spark.tree_reduce import reduce_tree
    from foldwise.monoids.summaries.counts import ListMonoid

    runs = [range(2 * number, 2 * number + 2) for number in range(18)]
    numbers = Cluster(spark).create_collection(18, lambda number, inputs: runs[number])
    combined = reduce_tree(
        numbers, runs, lambda number, items: ((index, ListMonoid((index,))) for index in items)
    )
    assert [summary.items for summary in combined.collect()] == [tuple(range(36))]


def test_command_line_and_job_file_accept_backend(path, tmp_path, capsys):
    model, store = str(tmp_path / "model.joblib"), str(tmp_path / "store")
    joblib.dump(fitted := Ridge().fit(FRAME[NUMERIC_COLUMNS], FRAME.amount), model)
    flags = ["--backend", "spark", "--no-orchestrate", "--store", store]
    assert main(["predict", model, path, "--output", str(tmp_path / "a.csv.gz"), *flags]) == 0
    job = {"data": path, "model": model, "output": str(tmp_path / "b.csv"), "store": store}
    runs.run_deployed_job(parameters.Predict.from_settings(job | {"backend": "spark"}), Tracker())
    for pattern in ("a.csv.gz/part-000000-*.csv.gz", "b.csv/part-000000-*.csv"):
        written = pd.read_csv(*tmp_path.glob(pattern)).prediction
        np.testing.assert_allclose(written, fitted.predict(FRAME[NUMERIC_COLUMNS]))


def test_step_error_and_warning_propagate_unchanged(spark):
    training_frame = pd.DataFrame({"x": ["a", "b"]})
    rows = pd.DataFrame({"x": ["a"] * 2000 + ["new"]})
    with pytest.raises(ValueError, match=r"unknown categories \['new'\]") as raised:
        run_job(fw.transform, OneHotEncoder().fit(training_frame), rows, backend="spark")
    assert raised.value.__notes__ == ["Raised by OneHotEncoder."]
    with pytest.warns(UserWarning, match="unknown categories"):
        run_job(
            fw.transform,
            OneHotEncoder(handle_unknown="warn").fit(training_frame),
            rows,
            backend="spark",
        )


def test_oversized_summary_stays_on_executors(spark, monkeypatch):
    monkeypatch.setattr("foldwise.flows.runtime.budget.MemoryBudget.step_limit", 400_000)
    rows = spark.range(0, 40_000, 1, 2).selectExpr("'a' AS same", "md5(string(id)) AS user")
    source = fw.read(rows)
    with pytest.raises(fw.BudgetError, match="column 'user' has grown"):
        run_job(fw.fit, OneHotEncoder(), source)
    assert source.cluster.received_bytes < 100_000


def test_invalid_inputs_raise(spark, path):
    lock = threading.Lock()
    locked = make_pipeline(FunctionTransformer(lambda X: lock and X), StandardScaler())
    with pytest.raises(fw.FoldwiseError, match="cannot be sent to Spark's executors"):
        run_job(fw.fit, locked, path, backend="spark")
    with pytest.raises(fw.DataError, match="several columns named 'id'"):
        fw.read(spark.range(1).select("id", "id"))
    with pytest.raises(fw.DataError, match="streaming DataFrame"):
        fw.read(spark.readStream.format("rate").load())
    with pytest.raises(fw.DataError, match="has no rows"):
        run_job(fw.fit, SimpleImputer(), spark.range(0))
    with pytest.raises(ClusterError, match=r"^The Spark job failed: .*DIVIDE_BY_ZERO.*log\.$"):
        run_job(fw.fit, SimpleImputer(), spark.range(0, 1, 1, 1).selectExpr("1 / id AS x"))


def test_executor_version_mismatch_raises(path, monkeypatch):
    from foldwise.backends.spark import serialization

    older = serialization._get_library_versions() | {"numpy": "1.0"}
    monkeypatch.setattr(serialization, "_get_library_versions", lambda: older)
    with pytest.raises(ClusterError, match=r"has numpy .* and the driver 1\.0"):
        run_job(fw.fit, StandardScaler(), path, backend="spark")


def test_missing_dependency_error_names_remedy(monkeypatch, tmp_path):
    find = importlib.util.find_spec
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    for result, remedy in ((True, "default-jre-headless"), (None, r"pip install pyspark")):
        monkeypatch.setattr(
            importlib.util,
            "find_spec",
            lambda name, *more, result=result: result if name == "pyspark" else find(name, *more),
        )
        with pytest.raises(fw.FoldwiseError, match=remedy):
            run_job(fw.fit, StandardScaler(), FRAME, backend="spark")


def test_pandas_backend_avoids_pyspark_import():
    code = """
import sys, numpy, foldwise, sklearn.preprocessing as steps
model = foldwise.fit(steps.StandardScaler(), numpy.eye(3), orchestrate=False)
foldwise.transform(model, numpy.eye(3), orchestrate=False)
sys.exit("pyspark" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
