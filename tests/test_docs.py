"""The manual's examples run, its links resolve, and its generated parts are current."""

import re
import runpy
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import joblib
import pandas as pd
import pytest
from support.doc_examples import ROOT, extract_code_blocks
from support.server import running_server, server  # noqa: F401
from support.tables import load_flights

import foldwise as fw
from foldwise.cli import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_first_example_writes_flights():
    exec(extract_code_blocks("python", "docs/getting-started.md")[0], {})
    assert "arr_delay" in pd.read_csv("flights.csv", nrows=1)


@pytest.mark.usefixtures("server")
def test_guide_examples_run():
    load_flights()[::20].to_csv("flights.csv", index=False)
    pages = (
        "docs/getting-started.md",
        "README.md",
        "docs/operators.md",
        "docs/trees.md",
        "docs/cross-validation.md",
        "docs/evaluation.md",
        "docs/adding-an-operator.md",
    )
    Path("manual.py").write_text("\n".join(extract_code_blocks("python", *pages)[1:]))
    result = subprocess.run([sys.executable, "manual.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "{'ridge__alpha': " in result.stdout
    assert Path("delays.parquet").exists()


def test_tutorial_runs(monkeypatch):
    load_flights()[::20].to_csv("flights.csv", index=False)
    for name in ("search", "fit", "evaluate", "predict"):
        monkeypatch.setattr(fw, name, partial(getattr(fw, name), orchestrate=False))
    # The tests before this one may have left the process larger than the example's budget.
    code = "\n".join(extract_code_blocks("python", "docs/tutorial.md")).replace('"1GB"', "None")
    Path("tutorial.py").write_text(code)
    evaluation = runpy.run_path("tutorial.py")["evaluation"]
    assert evaluation.scores.loc["roc_auc", "model"] > 0.65
    assert Path("evaluation.png").read_bytes().startswith(b"\x89PNG")
    probabilities = pd.read_parquet("late.parquet")["probability_True"]
    assert len(probabilities) == evaluation.rows
    assert probabilities.mean() == pytest.approx(0.24, abs=0.03)


@pytest.mark.usefixtures("server")
def test_demo_runs():
    demo = ROOT / "examples" / "flights.py"
    result = subprocess.run([sys.executable, demo], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "rows: 327,346 (9,430 more had no target)" in result.stdout
    assert "R2 by fold: [0.8" in result.stdout


def test_reading_examples_print_documented_output(capsys):
    Path("sales").mkdir()
    sales = pd.DataFrame({"store": [7, 12], "day": ["30/01/2024", "31/01/2024"], "amount": 2.5})
    for path in ("sales/north.csv.gz", "sales/south.csv.gz", "today.csv"):
        sales.to_csv(path, sep=";", decimal=",", index=False)
    exec("\n".join(extract_code_blocks("python", "docs/reading-data.md")), {})
    assert capsys.readouterr().out == "".join(extract_code_blocks("text", "docs/reading-data.md"))


def test_documented_commands_run(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my", raising=False)
    rows = load_flights()[::200]
    rows.to_csv("flights.csv", index=False)
    training = extract_code_blocks("python", "docs/getting-started.md")[1]
    Path("my.py").write_text(training.partition("model = ")[0])
    script = "".join(extract_code_blocks("sh", "docs/getting-started.md", "docs/reference.md"))
    for line in re.findall(r"(?m)^foldwise (.*)", script.replace("\\\n", "")):
        # The tests before this one may have left the process larger than the example's budget.
        arguments = shlex.split(line.replace("--memory 1GB", ""))
        assert main([*arguments, "--no-orchestrate"]) == 0, line
    for model, output in (
        ("model", pd.read_csv("delays.csv")),
        ("best", pd.read_parquet("delays.parquet")),
    ):
        expected = joblib.load(f"{model}.joblib").predict(rows)
        assert output.prediction.tolist() == pytest.approx(expected)


def test_relative_links_resolve():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            destination = page.parent / path if path else page
            assert destination.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", destination.read_text())
                anchors = [
                    re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
                ]
                assert anchor.removesuffix("-1") in anchors, (page.name, path, anchor)


@pytest.mark.parametrize("page", ["docs/adding-an-operator.md", "docs/relational.md"])
def test_self_contained_example_prints_documented_output(page, monkeypatch, capsys):
    for name in ("fit", "cross_val_score"):
        monkeypatch.setattr(fw, name, partial(getattr(fw, name), orchestrate=False, store="store"))
    Path("example.py").write_text(extract_code_blocks("python", page)[0])
    runpy.run_path("example.py")
    assert capsys.readouterr().out == extract_code_blocks("text", page)[0]


@pytest.mark.parametrize("script", ["api_reference.py", "operator_table.py"])
def test_generated_page_matches_source(script):
    generator = runpy.run_path(str(ROOT / "docs" / script))
    assert generator["PAGE"].read_text() == generator["render_page"](), "run make docs"


def test_speed_chart_matches_readme():
    generator = runpy.run_path(str(ROOT / "docs" / "speed_chart.py"))
    drawn = generator["PICTURE"].read_text()
    assert drawn == generator["draw_chart"](), "run python docs/speed_chart.py"
