import json
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest
from sklearn.datasets import load_iris, load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from support.server import get_last_run, has_ended, running_server, server, wait_until  # noqa: F401

import foldwise as fw
from foldwise.cli import main
from foldwise.flows.runtime.options import Options
from foldwise.selection import candidates
from foldwise.selection.corpus import list_datasets
from foldwise.selection.trial import Split
from foldwise.selection.worker import PipelineLimits, Worker


# Memory for one worker, whatever earlier tests have left in this process.
def get_one_worker_budget():
    return psutil.Process().memory_info().rss + 1_500_000_000


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    load_wine(as_frame=True).frame.to_parquet(directory / "wine.parquet")
    iris = load_iris(as_frame=True).frame
    iris.iloc[:, [0, 4]].rename(columns={"target": "kind"}).to_csv(
        directory / "=one.csv", index=False
    )
    iris.assign(target=iris.iloc[:, 0]).to_csv(directory / "lengths.csv", index=False)
    (directory / "index.csv").write_text(
        "name,family,target,origin\nwine,grapes,,UCI\n=one,grapes,kind,\n"
    )
    (directory / "README.md").write_text("Not a data set.")
    return directory


@pytest.fixture(scope="module")
def completed_study(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("studied")
    keywords = {"rows": 120, "store": directory / "store", "memory": get_one_worker_budget()}
    return (
        fw.study(corpus, output=directory / "found", orchestrate=False, **keywords),
        directory,
        keywords,
    )


@pytest.mark.filterwarnings("ignore:FastICA did not converge")
def test_results_match_scikit_learn(corpus, completed_study):
    results = completed_study[0].results.query("dataset == 'wine'")
    [wine] = (dataset for dataset in list_datasets(str(corpus), "target") if dataset.name == "wine")
    training, test = wine.sample_and_split(120, 0, Options(store=completed_study[1] / "store"))
    assert (len(training), len(test), len(results)) == (84, 36, 54)
    assert training.merge(test).empty
    X, X_test = (part.drop(columns="target").to_numpy() for part in (training, test))
    for row in results.query("classifier in ['KNN', 'SVC', 'GNB']").itertuples():
        steps = (
            candidates.make_preprocessor(row.preprocessor, 0),
            candidates.CLASSIFIERS[row.classifier](),
        )
        model = make_pipeline(*filter(None, steps)).fit(X, training.target)
        assert row.test_accuracy == model.score(X_test, test.target)
        assert row.train_accuracy == model.score(X, training.target)
        assert row.train_seconds > 0 < row.test_seconds


def test_failures_recorded_without_stopping(completed_study):
    study = completed_study[0]
    failed = study.results.query("status != 'finished'")
    assert set(failed.dataset) == {"=one"}
    assert failed.query("preprocessor == 'FA'").error.str.contains("minimum of 2").sum() == 6
    assert list(study.skipped) == ["lengths"]
    assert "classification only" in study.skipped["lengths"]


def test_saved_study_round_trips_with_escaped_text(completed_study):
    study, directory, _ = completed_study
    loaded = fw.Study.load(directory / "found")
    np.testing.assert_allclose(
        loaded.get_measure("test_accuracy"), study.get_measure("test_accuracy"), 1e-5
    )
    assert loaded.datasets[["dataset", "family", "credit"]].values.tolist() == [
        ["'=one", "grapes", ""],
        ["wine", "grapes", "UCI"],
    ]
    assert "Table 2" in (directory / "found" / "report.md").read_text()


@pytest.mark.usefixtures("server")
def test_second_run_shows_cached_tasks(corpus, completed_study, server, capsys):  # noqa: F811
    _, directory, _ = completed_study
    options = f"--rows 120 --store {directory / 'store'} --output {directory / 'again'} --json"
    assert main(["study", str(corpus), *options.split()]) == 0
    assert json.loads(capsys.readouterr().out)["datasets"] == 2
    first, second = ((directory / name / "results.csv").read_text() for name in ("found", "again"))
    assert first == second
    record = get_last_run(server, "foldwise-study")
    assert [state for name, state in record.states.items() if name.startswith("try")] == [
        "Cached"
    ] * 18
    assert ("clean(wine)", "try PCA(wine)") in record.edges
    assert "Figure 1" in record.get_artifact("report")


def test_killed_study_stops_worker_and_resumes(corpus, completed_study, tmp_path, monkeypatch):
    store = tmp_path / "store"
    options = f"--rows 120 --store {store} --no-orchestrate --memory 1.6GB --output {tmp_path}"
    process = psutil.Popen([sys.executable, "-m", "foldwise", "study", corpus, *options.split()])
    try:
        results = store / "_foldwise" / "results"
        assert wait_until(
            lambda: (
                sum(b"train_seconds" in path.read_bytes() for path in results.glob("[0-9a-f]" * 32))
                >= 3
            )
        )
        [worker] = process.children()
    finally:
        process.kill()
        process.wait()
    assert wait_until(lambda: has_ended(worker))
    choices, run = [], Worker.run_pipelines
    monkeypatch.setattr(
        Worker, "run_pipelines", lambda *args: choices.append(args[1]) or run(*args)
    )
    resumed = fw.study(
        corpus, rows=120, store=store, orchestrate=False, memory=get_one_worker_budget()
    )
    assert 0 < len(choices) <= 15
    np.testing.assert_array_equal(
        resumed.get_measure("test_accuracy"), completed_study[0].get_measure("test_accuracy")
    )


@pytest.mark.parametrize(
    ("limits", "slow", "status"),
    [
        (PipelineLimits(0.5, 10**9), RandomForestClassifier(10**4), "time"),
        (PipelineLimits(60, 400 * 10**6), GaussianProcessClassifier(), "memory"),
    ],
)
def test_worker_kills_pipeline_at_limit(limits, slow, status, monkeypatch):
    X = np.random.default_rng(0).normal(size=(6000, 3))
    split = Split(X, X[:, 0] > 0, X[:50], X[:50, 0] > 0)
    monkeypatch.setattr(candidates, "CLASSIFIERS", {"slow": lambda: slow, "quick": GaussianNB})
    with closing(Worker(limits)) as worker:
        stopped, finished = worker.run_pipelines("SS", split, 0)
    assert (stopped["status"], finished["status"]) == (status, "finished")
    assert finished["test_accuracy"] > 0.9


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"folder": "nowhere"}, "There is no directory nowhere"),
        ({"rows": 3}, "rows must be at least"),
        ({"pipeline_memory": "900TB"}, "pipeline_memory=.* exceeds"),
    ],
)
def test_invalid_settings_raise(corpus, tmp_path, keywords, message):
    with pytest.raises(fw.FoldwiseError, match=message):
        fw.study(**{"folder": corpus, **keywords}, store=tmp_path, orchestrate=False)


@pytest.mark.parametrize("name", ["results.csv", "datasets.csv", "report.md"])
def test_output_never_replaces_user_files(completed_study, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(fw.DataError, match=f"would replace its {name}"):
        fw.study(tmp_path, output=tmp_path, orchestrate=False)
    with pytest.raises(fw.DataError, match=f"would replace its {name}"):
        completed_study[0].save(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_saved_study_not_listed_as_dataset(completed_study, tmp_path):
    (tmp_path / "iris.csv").write_text("width,target\n1,a\n")
    completed_study[0].save(tmp_path)
    completed_study[0].save(tmp_path)
    assert [member.name for member in list_datasets(str(tmp_path), "target")] == ["iris"]
