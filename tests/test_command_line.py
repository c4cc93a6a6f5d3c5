"""The `foldwise` command: its jobs, output and errors."""

import json
import subprocess
import sys
import xml.etree.ElementTree as xml
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score
from support.jobs import FEATURES, make_preprocessed_pipeline
from support.tables import make_table_subset

import foldwise as fw
from foldwise.cli import main

FRAME = make_table_subset(FEATURES, "label")
PIPELINE = """
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import KFold
from support.jobs import make_preprocessed_pipeline
folds = KFold()
pipeline = make_preprocessed_pipeline(RidgeClassifier())
"""
PREPARATION = f"""
from foldwise.relational import Filter, col, prepare
def table():
    return prepare([Filter(col("label") != {FRAME.label.tolist()[0]!r})], "data.csv")
"""
WITHOUT_FOLDWISE = """
import sys, joblib, pandas
sys.modules["foldwise"] = None
print(*joblib.load("model.joblib").predict(pandas.read_parquet("new.parquet")))
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    FRAME.to_csv("data.csv", index=False)
    (tmp_path / "mine.py").write_text(PIPELINE)


@pytest.fixture
def run_command(capsys):
    def run_line(line, *extra_arguments):
        assert main([*line.split(), *extra_arguments, "--no-orchestrate"]) == 0
        return capsys.readouterr().out

    return run_line


def test_fit_and_predict(run_command):
    fitted = json.loads(
        run_command(
            "fit data.csv --target label --pipeline mine.py:pipeline --batch-rows 90 --json"
        )
    )
    assert (fitted["model"], fitted["report"]["rows"], fitted["report"]["passes"]) == (
        "model.joblib",
        400,
        1,
    )
    assert "saved out.parquet" in run_command(
        "predict model.joblib data.csv --output out.parquet --keep count"
    )
    expected = (
        make_preprocessed_pipeline(RidgeClassifier())
        .fit(FRAME[FEATURES], FRAME.label)
        .predict(FRAME[FEATURES])
    )
    assert pd.read_parquet("out.parquet").to_dict("list") == {
        "count": FRAME["count"].tolist(),
        "prediction": expected.tolist(),
    }
    run_command("predict model.joblib data.csv --output scores.csv --method decision_function")
    assert list(pd.read_csv("scores.csv")) == ["score_high", "score_low", "score_mid"]


def test_cv_and_search(run_command):
    common = "data.csv --target label --pipeline mine:pipeline --cv 3 --scoring f1_macro --scoring accuracy"
    expected = cross_val_score(
        make_preprocessed_pipeline(RidgeClassifier()),
        FRAME[FEATURES],
        FRAME.label,
        cv=3,
        scoring="f1_macro",
    )
    assert json.loads(run_command(f"cv {common} --json"))["scores"]["f1_macro"] == pytest.approx(
        expected
    )
    assert f"f1_macro: {expected.mean():.4f}" in run_command(f"cv {common}")
    grid = '{"ridgeclassifier__alpha": [1e6, 1]}'
    assert "best: {'ridgeclassifier__alpha': 1}" in run_command(
        f"search {common} --output best.joblib --grid", grid
    )
    assert joblib.load("best.joblib")[-1].alpha == 1


def test_explain_prints_steps_and_columns_and_writes_graph(run_command):
    FRAME.assign(price="1,234.5", **{"<b>": 1}).to_csv("data.csv", index=False)
    lines = [
        " ".join(line.split())
        for line in run_command(
            "explain data.csv --target label --pipeline mine.py:pipeline --graph graph.svg"
        ).splitlines()
    ]
    assert {
        "passes over the data: 1",
        "ridgeclassifier RidgeClassifier exact 1",
        "label str; target",
        "<b> int64; not used",
    } <= set(lines)
    assert any(line.startswith("price float64; ") and "thousands" in line for line in lines)
    assert "to_monoid RidgeClassifier(d1)" in xml.parse("graph.svg").getroot().itertext()


def test_default_pipeline_handles_all_column_types_and_loads_without_foldwise(run_command):
    generator, frame = np.random.default_rng(0), make_table_subset(["gapped", "city", "note"])
    days = pd.Series(
        pd.Timestamp("2024-01-01") + pd.to_timedelta(generator.integers(365, size=400), "D")
    )
    frame = frame.assign(
        day=days.mask(frame.index % 9 == 0),
        id=range(400),
        key=[f"k{row}" for row in range(400)],
        same=7,
        empty=np.nan,
    )
    frame["label"] = np.where(
        (days.dt.month > 6) | frame.note.str.contains("storm"), "late", "fine"
    )
    frame.to_csv("data.csv", index=False)
    run_command("fit data.csv --target label --batch-rows 150")
    branches = {name: columns for name, _, columns in joblib.load("model.joblib")[0].transformers}
    assert branches == {
        "numbers": ["gapped", "same", "empty"],
        "categories": ["city"],
        "dates": ["day"],
        "words0": ["note"],
    }
    fw.read("data.csv").to_pandas().to_parquet("new.parquet")
    subprocess_result = subprocess.run(
        [sys.executable, "-c", WITHOUT_FOLDWISE], capture_output=True, text=True, check=True
    )
    run_command("predict model.joblib data.csv --output out.csv")
    assert subprocess_result.stdout.split() == pd.read_csv("out.csv").prediction.tolist()
    assert (frame.label == subprocess_result.stdout.split()).mean() > 0.85


def test_predict_uses_training_column_types(run_command):
    pd.DataFrame({"code": ["02116", "2116", "A7"] * 20, "label": ["x", "y", "z"] * 20}).to_csv(
        "data.csv", index=False
    )
    run_command("fit data.csv --target label")
    pd.DataFrame({"extra": 1, "code": ["2116", "2116"]}).to_csv("new.csv", index=False, sep=";")
    run_command("predict model.joblib new.csv --output out.csv")
    assert pd.read_csv("out.csv").prediction.tolist() == ["y", "y"]


def test_progress_bars(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    line = "fit data.csv --target label --no-orchestrate --progress --store store"
    assert main(line.split()) == 0
    assert "Pass 1: to_monoid" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit missing.csv --target label", "missing.csv"),
        ("fit data.csv --target lable", "did you mean 'label'"),
        ("fit data.csv", "--target"),
        ("fit data.csv --target label --memory 10MB", "Set memory to at least"),
        ("fit data.csv --target label --pipeline mine.py:other", "defines no 'other'"),
        ("fit data.csv --target label --pipeline yours.py:pipeline", "no file yours.py"),
        ("cv data.csv --target label --scoring acuracy", "not a metric"),
        ("search data.csv --target label --grid {alpha}", "not JSON"),
        ("predict missing.joblib data.csv --output out.csv", "no model missing.joblib"),
        ("predict data.csv mine.py --output out.csv", "not a model file"),
        ("fit data.csv --target label --pipeline mine:pipeline --task regression", "--task is for"),
        ("cv data.csv --target label --cv mine:folds --shuffle", "--shuffle needs a number"),
        (
            'search data.csv --target label --grid {"alpha":[1]}',
            "no parameter 'alpha'; did you mean 'model__alpha'",
        ),
        ("cv data.csv --target label --scoring roc_auc_ovr", "Scoring: the metric needs"),
    ],
)
def test_error_is_printed_as_one_line(line, message, capsys):
    assert main([*line.split(), "--no-orchestrate"]) == 1
    [error] = capsys.readouterr().err.splitlines()
    assert error.startswith("foldwise: error: ")
    assert message in error


def test_output_equal_to_input_is_rejected(run_command, capsys):
    assert "model (RidgeClassifier): exact" in run_command("fit data.csv --target label")
    before = Path("data.csv").read_bytes()
    for line in (
        "fit data.csv --target label --output",
        "search data.csv --target label --output",
        "explain data.csv --target label --graph",
        "predict model.joblib *.csv --output",
        "recommend data.csv --target label --classifier GaussianNB --output",
    ):
        assert main([*line.split(), "./data.csv", "--no-orchestrate"]) == 1
        assert "would replace the data" in capsys.readouterr().err
    assert Path("data.csv").read_bytes() == before


def test_help_imports_no_numerical_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "foldwise", "fit", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--delimiter" in result.stdout
    assert not {"numpy", "prefect", "pandas", "inspect"} & {
        line.split()[-1] for line in result.stderr.splitlines()
    }


def test_data_argument_accepts_import_path(run_command, tmp_path):
    (tmp_path / "mine.py").write_text(f"{PIPELINE}{PREPARATION}")
    scores = json.loads(
        run_command("cv mine.py:table --target label --pipeline mine.py:pipeline --json")
    )
    rows = FRAME[FRAME.label != FRAME.label.iloc[0]]
    expected = cross_val_score(
        make_preprocessed_pipeline(RidgeClassifier()), rows[FEATURES], rows.label
    )
    assert scores["scores"]["score"] == expected.tolist()


class IncompatibleModel:
    def __reduce__(self):
        return range, ()


def test_model_from_other_library_versions_reports_cause(tmp_path, capsys):
    joblib.dump(IncompatibleModel(), model := tmp_path / "old.joblib")
    (data := tmp_path / "data.csv").write_text("x\n1\n")
    arguments = [model, data, "--output", tmp_path / "out.csv", "--no-orchestrate"]
    assert main(["predict", *map(str, arguments)]) == 1
    assert "old.joblib was saved with other versions" in capsys.readouterr().err
