"""Output on Spark has the same values and report as on the pandas backend."""

import datetime

import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier
from support.jobs import run_job

import foldwise as fw

FRAME = pd.DataFrame(
    {
        "x": [1.0, 2, 3],
        "note": ["=A1", "@name", "-SUM(1)"],
        "time": datetime.datetime(2024, 3, 10, 2, 30),
    }
)
MODEL = DummyClassifier().fit(FRAME[["x"]], ["- 50000."] * 3)


@pytest.mark.parametrize("backend", ["pandas", "spark"])
def test_report_counts_escaped_cells(backend, request, tmp_path):
    if backend == "spark":
        request.getfixturevalue("spark")
    path = tmp_path / "output.csv"
    run_job(fw.predict, MODEL, FRAME, rows=2, keep=["note"], output=path, backend=backend)
    assert fw.last_report().escaped_cells == 2
    expected = [[note, "- 50000."] for note in ("'=A1", "@name", "'-SUM(1)")]
    assert fw.read(path).to_pandas().to_numpy().tolist() == expected


def test_naive_timestamps_not_shifted_into_session_zone(spark):
    original_zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    try:
        result = run_job(fw.predict, MODEL, FRAME, keep=["time"], backend="spark")
        assert result.selectExpr("CAST(time AS STRING)").first()[0] == "2024-03-10 02:30:00"
    finally:
        spark.conf.set("spark.sql.session.timeZone", original_zone)
