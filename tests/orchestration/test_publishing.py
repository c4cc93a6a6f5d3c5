"""Model publishing and incremental reads of deployed jobs, without a server."""

import json
import pickle
import re
import runpy
import shutil
from pathlib import Path

import fsspec
import joblib
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from support.project import CHURN_PIPELINE, DAY_ROWS, DEPLOYMENT_DOCS, get_documented_command
from support.s3 import SECRET, s3  # noqa: F401

from foldwise import FoldwiseError
from foldwise.flows.deployment.job_file import read_job_file
from foldwise.flows.deployment.object_loader import load_model, load_object
from foldwise.flows.deployment.parameters import PARAMETER_MODELS
from foldwise.flows.deployment.runs import run_deployed_job
from foldwise.flows.runtime.tracker import Tracker
from foldwise.storage.sources.files import _FileSet

JOB = {"data": "data/days", "target": "left", "pipeline": CHURN_PIPELINE, "models": "models"}


class WatchingTracker(Tracker):
    is_recording = True


def run_job(kind, **settings):
    run_deployed_job(PARAMETER_MODELS[kind].from_settings(settings), WatchingTracker())


def read_latest_record():
    return json.loads(Path("models/latest.json").read_text())


def test_version_has_record_and_latest_model_predicts(project):
    with pytest.raises(FoldwiseError, match="No model is published in models yet"):
        load_model("models/latest")
    run_job("fit", **JOB, validation="data/held-out.csv", scoring=["accuracy"])
    previous = read_latest_record()
    project.add_day()
    run_job("fit", **JOB, validation="data/held-out.csv")

    record, held_out = read_latest_record(), pd.read_csv("data/held-out.csv")
    version = Path("models", record["version"])
    assert len(project.versions) == 2
    assert json.loads((version / "record.json").read_text()) == record
    assert [file["url"] for file in record["data"]] == list(map(str, project.days))
    assert record["data"][:3] == previous["data"]
    assert len({file["fingerprint"] for file in record["data"]}) == 4
    assert record["parameters"]["pipeline"] == CHURN_PIPELINE
    assert record["libraries"]["scikit-learn"] == sklearn.__version__
    model = joblib.load(version / "model.joblib")
    assert record["scores"] == {"score": pytest.approx(model.score(held_out, held_out.left))}
    assert list(previous["scores"]) == ["accuracy"]

    run_job("predict", model="models/latest", data="data/held-out.csv", output="out.parquet")
    assert list(pd.read_parquet("out.parquet").prediction) == list(model.predict(held_out))


def test_documented_job_file_trains_on_example_data(project):
    shutil.rmtree("data")
    runpy.run_path(get_documented_command("python ")[1], run_name="__main__")
    (text,) = re.findall(r"```yaml\n(.*?)```", DEPLOYMENT_DOCS, re.DOTALL)
    # Other tests import the same module from the examples directory.
    (file := project.directory / "manual.yaml").write_text(
        text.replace("churn.py:pipeline", CHURN_PIPELINE)
    )
    job = read_job_file(file)
    run_job(job.config.job, **job.parameters)
    project.assert_matches_sklearn(load_model("models/latest"), CHURN_PIPELINE)
    assert list(read_latest_record()["scores"]) == ["score"]


def test_s3_data_store_and_models_contain_no_secret(project, s3):  # noqa: F811
    bucket, files = s3.create_bucket(), fsspec.filesystem("s3")
    files.put("data/days", f"{bucket}/days", recursive=True)
    paths = {"data": "days", "store": "store", "models": "models"}
    run_job("fit", **JOB | {key: f"{bucket}/{path}" for key, path in paths.items()})
    project.assert_matches_sklearn(load_model(f"{bucket}/models/latest"), CHURN_PIPELINE)
    record = json.loads(files.cat(f"{bucket}/models/latest.json"))
    assert record["data"][0]["url"] == f"{bucket}/days/0.csv"
    assert not any(SECRET.encode() in data for data in files.cat(files.find(bucket)).values())


def test_failure_after_training_publishes_nothing(project):
    run_job("fit", **JOB)
    previous = read_latest_record(), sorted(Path("models").rglob("*"))
    with pytest.raises(FoldwiseError, match="no data file"):
        run_job("fit", **JOB, validation="absent.csv")
    assert (read_latest_record(), sorted(Path("models").rglob("*"))) == previous


def test_search_publishes_best_model_and_scores(project):
    grid = {"model__alpha": [1, 1e5]}
    run_job("search", **JOB, grid=grid, cv=3)
    frame = pd.concat(map(pd.read_csv, project.days), ignore_index=True)
    expected = GridSearchCV(clone(load_object(CHURN_PIPELINE)), grid, cv=3).fit(frame, frame.left)
    assert read_latest_record()["best_params"] == expected.best_params_
    assert read_latest_record()["scores"]["mean_test_score"] == pytest.approx(expected.best_score_)
    assert load_model("models/latest")[-1].alpha == expected.best_params_["model__alpha"]


@pytest.mark.parametrize("fuse", [True, False])
def test_growing_directory_reads_only_new_files(project, monkeypatch, fuse):
    job = JOB | {"reading": {"batch_rows": DAY_ROWS}, "fuse": fuse}
    run_job("fit", **job)
    # The new day changes every mean and adds a new category.
    project.add_day(plan="student", months=70)
    opened, read = set(), _FileSet.read

    def record_read(data, group, names):
        opened.update(file.label for file, _ in group if names)
        return read(data, group, names)

    monkeypatch.setattr(_FileSet, "read", record_read)
    run_job("fit", **job)
    assert opened == {str(project.days[-1])}
    assert read_latest_record()["report"]["rows"] == 4 * DAY_ROWS
    incremental_model = load_model("models/latest")

    run_job("fit", **job, store="empty-store")
    assert opened == set(map(str, project.days))
    fresh_model = load_model("models/latest")
    assert pickle.dumps(incremental_model[-1].coef_) == pickle.dumps(fresh_model[-1].coef_)
    project.assert_matches_sklearn(incremental_model, CHURN_PIPELINE)
