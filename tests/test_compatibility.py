"""Files written by the release at commit 6fb37ea still open and give the recorded values."""

import json
import shutil
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import foldwise as fw
from foldwise import cli

FIXTURES = Path(__file__).parent / "fixtures" / "6fb37ea"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
FRAME = pd.DataFrame(EXPECTED["frame"])
X = FRAME[["a", "b"]]


def load_model(name, directory="estimators"):
    return joblib.load(FIXTURES / directory / f"{name}.joblib")


@pytest.mark.parametrize("name", EXPECTED["predictions"])
def test_pickled_model_predicts_recorded_values(name):
    model, expected = load_model(name), EXPECTED["predictions"][name]
    np.testing.assert_allclose(model.predict(X), expected)
    np.testing.assert_allclose(fw.predict(model, X, orchestrate=False), expected)
    assert clone(model).get_params().keys() == model.get_params().keys()


def test_pickled_imputer_draws_recorded_values():
    incomplete = X.assign(b=X.b.mask(X.index % 4 == 0))
    np.testing.assert_allclose(
        load_model("drawing_imputer").transform(incomplete), EXPECTED["imputed"]
    )


def test_pickled_map_keeps_column_types():
    expected = EXPECTED["map_types"]
    empty_row = pd.DataFrame({name: [None] for name in expected["columns"]})
    assert load_model("map_types").transform(empty_row).iloc[0].tolist() == expected["empty_row"]


def test_pickled_splitter_and_scorer_give_recorded_values():
    search = load_model("search")
    assert [test.tolist() for _, test in search.cv.split(X)] == EXPECTED["test_folds"]
    assert search.scoring(search, X, FRAME.y) == pytest.approx(EXPECTED["fairness"])


def test_pickled_model_keeps_learning_curve():
    assert load_model("partial_transform").learning_curve_ == EXPECTED["learning_curve"]


@pytest.mark.parametrize("name", EXPECTED["text_recipes"])
def test_recipe_parses_text_as_recorded(name, tmp_path):
    model, expected = load_model(name, "recipes"), EXPECTED["text_recipes"][name]
    (path := tmp_path / "new.csv").write_text(expected["csv"])
    actual = fw.predict(model, fw.read(path, **expected["options"]), orchestrate=False)
    np.testing.assert_allclose(actual, expected["predictions"], rtol=1e-6)


@pytest.mark.parametrize("name", EXPECTED["frame_recipes"])
def test_recipe_keeps_time_zone(name):
    model, expected = load_model(name, "recipes"), EXPECTED["frame_recipes"][name]
    times = pd.to_datetime(expected["times"]).tz_localize(expected["zone"])
    for values in [times, times.tz_convert("America/Denver")] if times.tz else [times]:
        actual = fw.predict(model, pd.DataFrame({"x": values}), orchestrate=False)
        np.testing.assert_allclose(actual, expected["predictions"])


@pytest.mark.parametrize("version", [*EXPECTED["models"], "latest"])
def test_published_model_predicts_recorded_values(version, tmp_path):
    model = FIXTURES / "models" / (version if version == "latest" else f"{version}/model.joblib")
    X.to_csv(data := tmp_path / "new.csv", index=False)
    output = tmp_path / "predictions.csv"
    cli.main(["predict", str(model), str(data), "--output", str(output), "--no-orchestrate"])
    expected = EXPECTED["models"][max(EXPECTED["models"]) if version == "latest" else version]
    assert pd.read_csv(output).iloc[:, 0].tolist() == expected


def test_store_is_listed_used_and_pruned(tmp_path, capsys):
    store = shutil.copytree(FIXTURES / "store", tmp_path / "store")

    def run_store_command(*arguments):
        cli.main(["store", *arguments, "--store", str(store), "--json"])
        summary = json.loads(capsys.readouterr().out)
        return {name: summary[name] for name in EXPECTED["store"]["summary"]}

    shutil.copytree(store, copy := tmp_path / "copy")
    pipeline = make_pipeline(StandardScaler(), Ridge())
    model = fw.fit(pipeline, FRAME, target="y", store=copy, orchestrate=False)
    np.testing.assert_allclose(model[-1].coef_, EXPECTED["store"]["coefficients"])
    assert run_store_command("list") == EXPECTED["store"]["summary"]
    empty = EXPECTED["store"]["summary"] | {"results": 0, "unfinished_jobs": 0}
    assert run_store_command("prune", "--to", "0", "--stopped") == empty
