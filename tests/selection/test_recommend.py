import json
import subprocess
import sys
import time

import joblib
import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression, Perceptron, Ridge
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, PolynomialFeatures, StandardScaler
from sklearn.svm import SVC
from support.doc_examples import extract_python_examples
from support.jobs import run_job
from support.server import get_last_run, running_server, server  # noqa: F401
from support.tables import load_flights, make_table

import foldwise as fw
from foldwise.cli import main
from foldwise.selection import candidates

WINE = load_wine(as_frame=True).frame

RECOMMEND_AND_FIT = """
import sys, foldwise as fw
from sklearn.linear_model import LogisticRegression
keywords = {"target": "target", "memory": "520MB", "orchestrate": False, "store": "store"}
advice = fw.recommend(LogisticRegression(), "wide.parquet", **keywords)
peak = fw.last_report().peak_memory
# On a slow machine the race can end with FastICA, which would make 200 passes of equal memory.
if hasattr(advice.preprocessor, "max_iter"):
    advice.pipeline.set_params(preprocess__max_iter=3)
fw.fit(advice.pipeline, "wide.parquet", **keywords)
print(max(peak, fw.last_report().peak_memory), *advice.ranking.index[advice.ranking.note != ""])
"""


def run_recommend(classifier, data, target="target", **keywords):
    return run_job(fw.recommend, classifier, data, target=target, **keywords)


def make_xor_frame(rows=600, width=4):
    """Return data whose class is the sign of a product, which no linear model can learn."""
    X = np.random.default_rng(0).normal(size=(rows, width))
    return pd.DataFrame(X).add_prefix("x").assign(target=X[:, 0] * X[:, 1] > 0)


def test_metamodel_recommends_scaling_for_knn():
    result = run_recommend(KNeighborsClassifier(), WINE, budget=0)
    assert isinstance(result.preprocessor, StandardScaler | MinMaxScaler)
    assert (len(result.ranking), result.ranking.rounds.sum()) == (9, 0)
    assert result.ranking.gain.is_monotonic_decreasing
    assert result.ranking.loc["none", ["gain", "cost"]].tolist() == [0, 1]
    assert cross_val_score(result.pipeline, WINE.drop(columns="target"), WINE.target).mean() > 0.9


def test_halving_finds_polynomial_features_in_few_fits():
    result, repeated = (run_recommend(LogisticRegression(), make_xor_frame()) for _ in range(2))
    assert isinstance(result.preprocessor, PolynomialFeatures)
    assert result.ranking.gain.iloc[0] > 0.15
    assert result.ranking.rounds.sum() <= 15
    pd.testing.assert_frame_equal(result.ranking, repeated.ranking)


def test_unstudied_classifier_runs_trials_and_skips_failed_choices():
    with pytest.warns(UserWarning, match="does not know MultinomialNB"):
        result = run_recommend(MultinomialNB(), WINE, budget=0)
    assert result.ranking.rounds.iloc[0] > 0
    assert result.ranking.note["SS"].startswith("failed: Negative values")
    assert run_job(fw.fit, result.pipeline, WINE, target="target").classes_.tolist() == [0, 1, 2]


def test_perceptron_ranking_uses_final_model():
    data = make_xor_frame(300).assign(
        target=lambda frame: frame.x0 + frame.x1**3 / 3 + frame.x2 % 1 > 1
    )
    X, y = data.drop(columns="target"), data.target
    scores = [
        make_pipeline(candidates.make_preprocessor(name, 0), Perceptron()).fit(X, y).score(X, y)
        for name in ("none", "MMS", "SS", "PCA")
    ]
    model = run_job(fw.fit, run_recommend(Perceptron(), data).pipeline, data, target="target")
    assert model.score(X, y) >= max(scores) - 0.01 > min(scores)


def test_halving_respects_time_budget():
    class SlowClassifier(GaussianNB):
        def fit(self, X, y):
            time.sleep(0.2)
            return super().fit(X, y)

    assert 1 <= run_recommend(SlowClassifier(), WINE, budget=0.7).ranking.rounds.sum() <= 3


def test_recommended_pipeline_matches_scikit_learn():
    frame = make_table().drop(columns=["amount", "binary", "weight"])
    frame = frame.assign(id=range(400), day=pd.date_range("2020-01-01", periods=400))
    result = run_recommend(GaussianNB(), frame, "label", rows=90)
    X = frame.drop(columns="label")
    model = run_job(fw.fit, result.pipeline, frame, target="label", rows=90)
    np.testing.assert_array_equal(model.predict(X), result.pipeline.fit(X, frame.label).predict(X))


def test_array_input():
    X, y = load_wine(return_X_y=True)
    result = run_recommend(SVC(), (X, y), None)
    assert run_job(fw.fit, result.pipeline, (X, y)).score(X, y) > 0.95


def test_recommended_pipeline_fits_memory_budget(tmp_path):
    make_xor_frame(12_000, 300).to_parquet(tmp_path / "wide.parquet", row_group_size=2000)
    process = subprocess.run(
        [sys.executable, "-c", RECOMMEND_AND_FIT], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    peak, *excluded = process.stdout.split()
    assert int(peak) < 520e6
    assert "PF" in excluded


def test_in_memory_classifier_limits_choices():
    data = make_xor_frame(100_000, 50)
    memory = psutil.Process().memory_info().rss + 200_000_000
    with pytest.warns(UserWarning, match="cannot train on all rows in this memory after any"):
        result = run_recommend(SVC(), data, rows=10_000, budget=0, memory=memory)
    assert set(result.ranking.query("note == ''").index) == {"SP", "FA"}
    assert result.ranking.index[0] in ("SP", "FA")


@pytest.mark.parametrize(
    ("classifier", "keywords", "message"),
    [
        (SVC(), {"target": "alcohol"}, "'alcohol' holds quantities.*classification only"),
        (SVC(), {"target": "proline"}, "'proline' holds quantities"),
        (Ridge(), {}, "Ridge is not a classifier"),
        (SVC, {}, "takes a classifier first"),
        (SVC(), {"target": None}, "Name the one column"),
        (SVC(), {"budget": -1}, "not a number of seconds"),
        (SVC(), {"sample_weight": "ash"}, "takes no sample_weight"),
        (SVC(), {"studies": ["nowhere"]}, "There is no study in nowhere"),
        (SVC(C=-1), {}, "SVC failed: The 'C' parameter"),
        (SVC(), {"data": WINE[:20]}, "at least 10 rows and two classes"),
        (SVC(), {"data": WINE.assign(ash=np.inf)}, "'ash'.*infinite"),
    ],
)
def test_invalid_input_raises(classifier, keywords, message):
    with pytest.raises(fw.FoldwiseError, match=message):
        run_recommend(classifier, **{"data": WINE, **keywords})


def test_command_runs_flow_and_saves_model(tmp_path, capsys, server):  # noqa: F811
    make_xor_frame().to_csv(tmp_path / "data.csv", index=False, sep=";")
    line = f"recommend {tmp_path}/data.csv --target target --classifier lr --delimiter ; --json"
    assert main([*line.split(), "--output", str(tmp_path / "model.joblib")]) == 0
    assert json.loads(capsys.readouterr().out)["preprocessor"] == "PolynomialFeatures"
    assert (
        joblib.load(tmp_path / "model.joblib").score(
            make_xor_frame().iloc[:, :4], make_xor_frame().target
        )
        > 0.9
    )
    record = get_last_run(server, "foldwise-recommend")
    assert record.states["race(round 1)"] == "Completed"
    assert "PolynomialFeatures" in record.get_artifact("report")


@pytest.mark.usefixtures("server")
def test_manual_examples_run(tmp_path):
    load_flights()[::1000].to_csv(tmp_path / "flights.csv", index=False)
    script = extract_python_examples("docs/preprocessor-advice.md")
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "advice: " in process.stdout
    assert (tmp_path / "my-study" / "report.md").exists()
