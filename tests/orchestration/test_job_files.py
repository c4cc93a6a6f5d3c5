"""Validation of job files by `foldwise serve`."""

from dataclasses import fields
from datetime import timedelta

import pytest
import yaml
from support.project import CHURN_PIPELINE

from foldwise.cli import main
from foldwise.flows.deployment.credentials import reject_credentials
from foldwise.flows.deployment.job_file import read_job_file
from foldwise.flows.orchestration import serving
from foldwise.storage.sources.options import ReadOptions

VALID_JOB = {"job": "fit", "data": "days", "target": "left", "models": "models"}
READ_OPTIONS = {
    "format": "csv",
    "encoding": "cp1252",
    "delimiter": ";",
    "quote": "'",
    "escape": "\\",
    "skip_lines": 2,
    "header": False,
    "names": ["key", "token"],
    "ragged": "skip",
    "missing": ["?"],
    "decimal": ",",
    "date_format": "day first",
    "dtypes": {"key": "str"},
    "empty_rows": "skip",
    "skip_rows_with": ["Total"],
    "batch_rows": 100,
    "storage_options": {"anon": True, "client_kwargs": {"region_name": "eu-west-1"}},
}


@pytest.fixture
def get_error(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        serving, "_use_server", lambda port: pytest.fail("The job file passed validation.")
    )

    def run_serve(text):
        (file := tmp_path / "job.yaml").write_text(text)
        assert main(["serve", str(file)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line.removeprefix(f"foldwise: error: {file}: ")

    return run_serve


def make_job_text(**changes):
    return yaml.safe_dump({k: v for k, v in (VALID_JOB | changes).items() if v is not None})


def test_job_file_accepts_every_read_option(tmp_path):
    assert READ_OPTIONS.keys() == {option.name for option in fields(ReadOptions)}
    (file := tmp_path / "nightly.yaml").write_text(
        make_job_text(reading=READ_OPTIONS, interval="6h", pipeline=CHURN_PIPELINE, target=3)
    )
    job = read_job_file(file)
    assert (job.config.name, job.config.interval) == ("nightly", timedelta(hours=6))
    assert job.parameters == {
        "data": ["days"],
        "target": "3",
        "models": "models",
        "pipeline": CHURN_PIPELINE,
        "reading": READ_OPTIONS,
    }


@pytest.mark.parametrize(
    ("changes", "expected_prefix"),
    [
        ({"job": None}, "job: this key is required"),
        ({"job": "train"}, "job: Input should be 'fit', 'cv', 'search' or 'predict'"),
        ({"models": None, "modles": "m"}, "modles: there is no such key; use models"),
        ({"delimiter": ";"}, "delimiter: there is no such key; use reading.delimiter"),
        ({"reading": {"delimeter": ";"}}, "reading.delimeter: there is no such key"),
        ({"reading": {"delimiter": "ab"}}, "reading: The option delimiter takes one"),
        ({"reading": {"skip_lines": "many"}}, "reading.skip_lines: "),
        ({"data": []}, "data: "),
        ({"name": "a/b"}, "name: "),
        ({"target": None}, "target: name the column"),
        ({"memory": "plenty"}, "memory: 'plenty' is not a size"),
        ({"interval": "weekly"}, "interval: write it like"),
        ({"interval": 60, "cron": "0 3 * * *"}, "interval: give either"),
        ({"cron": "at three"}, "cron: write five fields"),
        ({"timezone": "Mars/Olympus"}, "timezone: there is no such zone"),
        ({"pipeline": "absent.py:pipeline"}, "pipeline: There is no file absent.py"),
        ({"scoring": "accuracy"}, "scoring: name held-out data"),
        ({"job": "search", "scoring": "acuracy"}, "scoring: "),
        ({"job": "search", "cv": 1}, "cv: "),
        ({"job": "search", "grid": 5}, "grid: "),
        (
            {"job": "predict", "target": None, "models": None, "model": "m", "output": "o.xls"},
            "output: Cannot tell",
        ),
    ],
)
def test_invalid_value_error_names_key(get_error, changes, expected_prefix):
    assert get_error(make_job_text(**changes)).startswith(expected_prefix)


def test_invalid_yaml_error_has_one_line(get_error):
    assert get_error("job: fit\ndata: [hunter2\n").startswith("line 3 is not YAML")
    assert get_error("").startswith("expected lines of `key: value`")


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("data", {"data": ["days", "s3://name:hunter2/x@bucket/days"]}),
        ("data", {"data": "https://hunter2@files.example/a.csv"}),
        ("validation", {"validation": "https://files.example/a.csv?a=1&X-Amz-Signature=hunter2"}),
        ("store", {"store": "simplecache::sftp://name:hunter2@files.example/store"}),
        ("models", {"models": "az://models?sig=hunter2"}),
        ("reading.storage_options", {"reading": {"storage_options": {"secret": "hunter2"}}}),
        (
            "reading.storage_options",
            {"reading": {"storage_options": {"client_kwargs": {"aws_access_key_id": "hunter2"}}}},
        ),
        ("grid", {"job": "search", "grid": {"embed__api_key": ["hunter2"]}}),
        ("grid", {"job": "search", "grid": [{"embed__api_key": ["hunter2"]}]}),
    ],
)
def test_credential_error_omits_value(get_error, key, changes):
    line = get_error(make_job_text(**changes))
    assert line.startswith(f"{key}: ")
    assert "put it in the environment" in line
    assert "hunter2" not in line


@pytest.mark.parametrize(
    "value",
    [
        "abfs://container@account.example/days",
        "sftp://name@files.example:22/days",
        "http://127.0.0.1:9000/days/a@b.csv?raw=true",
        "days/at 12:30@home.csv",
        {"words__token_pattern": [r"\w+"], "words__tokenizer": [None]},
    ],
)
def test_non_credential_accepted(value):
    assert reject_credentials(value) == value
