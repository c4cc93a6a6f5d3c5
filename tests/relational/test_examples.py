"""The relational examples and docs/relational.md run, and match scikit-learn's results."""

import doctest
import runpy
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import cross_val_score
from support.doc_examples import ROOT, extract_python_examples
from support.jobs import run_job
from support.relational import backend  # noqa: F401
from support.spark import spark  # noqa: F401
from support.tables import load_flights

import foldwise as fw
from foldwise.flows.relational import prepare as prepare_module
from foldwise.relational import prepare


def load_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_figure_20(backend):  # noqa: F811
    y_true, y_pred = np.random.default_rng(0).normal(3, size=(2, 500))
    assert load_example("r2_score")["r2"](y_true, y_pred, backend) == pytest.approx(
        r2_score(y_true, y_pred), 1e-7
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_figure_21():
    namespace, rows = load_example("mixed_columns"), load_flights()[::200]
    train, test = namespace["split"](rows)
    model = run_job(fw.fit, namespace["pipeline"], train, target="late")
    rows = rows.dropna(subset="arr_delay")
    X = rows.drop(columns=["year", "arr_delay", "arr_time", "air_time"])
    is_training, y = rows.day <= 24, rows.arr_delay > 15
    expected = clone(namespace["pipeline"]).fit(X[is_training], y[is_training])
    np.testing.assert_allclose(model[-1].coefs_[0], expected[-1].coefs_[0], 1e-7, 1e-10)
    assert run_job(fw.score, model, test, target="late") == expected.score(
        X[~is_training], y[~is_training]
    )


def test_joined_flights_cross_validation_matches_sklearn(backend, tmp_path):  # noqa: F811
    namespace = load_example("flights_joined")
    load_flights()[::100].to_csv(tmp_path / "flights.csv", index=False)
    tables = namespace["tables"] | {"flights": tmp_path / "flights.csv"}
    joined = prepare(namespace["steps"], tables, backend=backend)
    # The default solver for sparse input does not converge fully.
    pipeline = namespace["pipeline"].set_params(columntransformer__sparse_threshold=0)
    scores = run_job(fw.cross_val_score, pipeline, joined, target="arr_delay", cv=3)

    merged, weather, planes = map(pd.read_csv, tables.values())
    merged = merged.merge(weather, "left", ["origin", "time_hour"], suffixes=("", "_weather"))
    merged = merged.merge(planes, "left", "tailnum", suffixes=("", "_planes"))
    local = pd.to_datetime(merged.time_hour).dt.tz_convert("America/New_York")
    merged = merged.assign(age=merged.year - merged.year_planes, weekday=local.dt.day_of_week + 1)
    merged = merged.dropna(subset="arr_delay")
    expected = cross_val_score(pipeline, merged, merged.arr_delay, cv=3)
    np.testing.assert_allclose(scores, expected, 1e-7)


def test_documented_examples_run(monkeypatch):
    monkeypatch.setattr(fw, "cross_val_score", partial(run_job, fw.cross_val_score))
    namespace = {}
    exec(extract_python_examples("docs/relational.md"), namespace)
    assert namespace["scores"].min() > 0.5
    assert namespace["busiest"].to_pandas().visits.is_monotonic_decreasing


def test_docstring():
    failed, attempted = doctest.testmod(prepare_module)
    assert attempted
    assert not failed
