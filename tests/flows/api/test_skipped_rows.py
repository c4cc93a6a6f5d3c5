"""The report counts the rows that a text reader skips, and jobs find JSON keys that occur late."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from support.jobs import run_job

import foldwise as fw

DATA_ROWS = "".join(f"{index},{index % 3},{index % 5}\n" for index in range(20))
# Two titles, and in the middle a blank line, an empty row, a title, the header and a ragged row.
IRREGULAR_CSV = (
    f"Sales\n\na,b,y\n{DATA_ROWS}\n,,\nPart two,,\na,b,y\n1,2,3,4\n{DATA_ROWS}"
    "Total,38,80\n\nSource: a survey\n\n\n"
)
SKIPPED_COUNT = IRREGULAR_CSV.count("\n") - 41
OPTIONS = {"ragged": "skip", "skip_rows_with": ["Total"]}


@pytest.mark.parametrize(("name", "batch_rows"), [("a.csv", None), ("a.csv", 7), ("a.csv.gz", 7)])
def test_report_counts_skipped_rows_also_from_store(name, batch_rows, tmp_path):
    content = IRREGULAR_CSV.encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    reports = []
    for model in (Ridge(), Ridge(), make_pipeline(SimpleImputer(), Ridge())):
        source = fw.read(tmp_path / name, batch_rows=batch_rows, **OPTIONS)
        fw.fit(model, source, target="y", store=tmp_path / "store", orchestrate=False)
        reports.append(fw.last_report())
    assert {(report.rows, report.skipped_rows) for report in reports} == {(40, SKIPPED_COUNT)}
    assert reports[1].reused and f"skipped rows: {SKIPPED_COUNT}" in str(reports[1])


def test_blank_line_count_across_blocks(tmp_path):
    (tmp_path / "a.csv").write_text("a,b\n1,2\n" + "\r\n" * 1_100_000 + "3,4\n", newline="")
    tables = [partition.read(["a"]) for partition in fw.read(tmp_path).iter_partitions()]
    assert [(table.row_count, table.skipped_rows) for table in tables] == [(2, 1_100_000)]


def test_predict_returns_result_for_empty_rows(tmp_path):
    frame = pd.DataFrame({"a": [np.nan, 1, 3, np.nan], "b": [np.nan, 2, 7, np.nan]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    model = make_pipeline(SimpleImputer(), Ridge()).fit(frame, [1, 2, 3, 4])
    for name in ("a.csv", "a.jsonl"):
        np.testing.assert_allclose(
            run_job(fw.predict, model, tmp_path / name), model.predict(frame)
        )


@pytest.fixture(scope="module")
def late_key_path(tmp_path_factory):
    records = [
        {"a": index % 3, "y": index % 7 + 0.5, "padding": "p" * 900} for index in range(2600)
    ]
    for record in records[2400:]:
        record["b"] = record["y"]
    path = tmp_path_factory.mktemp("late_key") / "data.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    assert "b" not in fw.read(path).schema.names
    return path


def test_late_json_key_as_feature(late_key_path):
    frame = pd.read_json(late_key_path, lines=True)
    pipeline = make_pipeline(make_column_transformer((SimpleImputer(), ["a", "b"])), Ridge())
    model = run_job(fw.fit, pipeline, late_key_path, target="y")
    expected = pipeline.fit(frame, frame["y"]).predict(frame)
    np.testing.assert_allclose(run_job(fw.predict, model, late_key_path), expected)


def test_late_json_key_is_found_by_name(late_key_path):
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["a"])), Ridge())
    run_job(fw.fit, pipeline, late_key_path, target="b")
    assert fw.last_report().rows == 200
    assert fw.read(late_key_path, dtypes={"b": "float32"}).schema.dtypes["b"] == "float32"
    assert "b" in fw.default_pipeline(late_key_path, target="y")[0].transformers[0][2]
    with pytest.raises(fw.DataError, match="no target column 'c'"):
        run_job(fw.fit, pipeline, late_key_path, target="c")
