import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.neighbors import KNeighborsClassifier
from support.jobs import run_job

import foldwise as fw
from foldwise.selection import agents, report
from foldwise.selection.posterior import Posterior

SHIPPED = fw.Study.load()
FIRST_FORMAT = Path(__file__).with_name("format-1")


def make_study_with_winner(study, winner):
    """Return `study` with accuracy 1 for the preprocessor `winner` and 0.5 for all others."""
    accuracy = np.where(study.results.preprocessor == winner, 1.0, 0.5)
    results = study.results.assign(test_accuracy=accuracy, train_seconds=1.5 - accuracy)
    return replace(study, results=results)


def test_shipped_study_complete_and_credited():
    assert len(SHIPPED.results) == 54 * len(SHIPPED.datasets) == 54 * 214
    assert (SHIPPED.datasets.credit != "").all()
    assert not np.isnan(SHIPPED.get_accuracy()).any()


def test_format_1_study_loads():
    """The first release wrote this directory. Do not regenerate it."""
    study = fw.Study.load(FIRST_FORMAT)
    assert study.get_measure("test_accuracy").shape == (1, 6, 9)
    wine = load_wine(as_frame=True).frame
    keywords = {"target": "target", "budget": 0, "studies": FIRST_FORMAT, "shipped": False}
    gains = run_job(fw.recommend, KNeighborsClassifier(), wine, **keywords).ranking.gain
    recorded = study.results.query("classifier == 'KNN'").set_index("preprocessor").test_accuracy
    assert dict(gains) == pytest.approx(dict(recorded - recorded["none"]))


def test_newer_or_corrupt_study_raises(tmp_path):
    shutil.copytree(FIRST_FORMAT, tmp_path, dirs_exist_ok=True)
    (tmp_path / "results.csv").write_text("dataset\nwine\n")
    with pytest.raises(fw.DataError, match="is damaged"):
        fw.Study.load(tmp_path)
    (tmp_path / "study.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(fw.DataError, match="newer foldwise"):
        fw.Study.load(tmp_path)


def test_user_study_extends_shipped_study(tmp_path):
    make_study_with_winner(SHIPPED, "RBFS").save(tmp_path)
    keywords = {"target": "target", "budget": 0}
    wine = load_wine(as_frame=True).frame
    before, after = (
        run_job(
            fw.recommend, KNeighborsClassifier(), wine, studies=studies, **keywords
        ).ranking.gain
        for studies in ([], [tmp_path])
    )
    assert before["RBFS"] + 0.2 < after["RBFS"] < 0.45


def test_family_splits_disjoint_and_complete():
    pairs = list(agents.split_families(SHIPPED))
    assert all(set(train.datasets.family).isdisjoint(test.datasets.family) for train, test in pairs)
    assert sorted(pd.concat(test.datasets.dataset for _, test in pairs)) == sorted(
        SHIPPED.datasets.dataset
    )


def test_report_matches_synthetic_results():
    page = report.render_report(
        make_study_with_winner(SHIPPED.select_families(["iris", "wine"]), "PCA")
    )
    assert "| PCA" + " | 2, 2, 2" * 7 in page
    assert "| SS" + " | 0, 0, 0" * 7 in page
    assert re.search(r"\| Mean( \| [^|]+, 0.0%){3} \| [^|]+, 50.0% ", page)
    for agent, regret in {
        "None": "50.0%",
        "Random": "44.4%",
        "Mode": "0.0%",
        "Oracle": "0.0%",
        "Metamodel": "0.0%",
    }.items():
        assert f"| {agent} | {regret} ({regret} to {regret})" in page
    assert page.count("data:image/svg+xml") == 2


def test_interval_resamples_families():
    values = np.repeat([0.0, 1.0] * 10, 50)
    by_family, by_row = (
        agents.estimate_ratio(values, 1, np.arange(1000) // size) for size in (50, 1)
    )
    assert by_family == pytest.approx((0.5, 0.28, 0.72), abs=0.04)
    assert by_row == pytest.approx((0.5, 0.47, 0.53), abs=0.01)


def test_posterior_updates_correlated_choice():
    lead = np.linspace(-0.2, 0.2, 21)
    posterior = Posterior.from_study(
        np.zeros(3), np.column_stack([0 * lead, lead, lead]), np.full(21, 1 / 21)
    )
    scores = np.array([np.arange(1000) < 700, np.arange(1000) < 800], float)
    assert posterior.gains == pytest.approx(0)
    assert posterior.update(np.array([0, 1]), scores).gains == pytest.approx(
        [0, 0.1, 0.1], abs=0.005
    )
