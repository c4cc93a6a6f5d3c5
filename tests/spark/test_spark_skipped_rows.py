"""Executors send the number of skipped rows to the report."""

from sklearn.linear_model import Ridge
from support.jobs import run_job

import foldwise as fw


def test_report_counts_skipped_rows(spark, tmp_path):
    rows = "".join(f"{index},{index % 3}\n" for index in range(10))
    (tmp_path / "a.csv").write_text(f"Sales\na,y\n{rows}\na,y\n{rows}\n")
    options = {"rows": 8, "backend": "spark"}
    model = run_job(fw.fit, Ridge(), tmp_path / "a.csv", target="y", **options)
    assert (fw.last_report().rows, fw.last_report().skipped_rows) == (20, 4)
    run_job(fw.predict, model, tmp_path / "a.csv", **options)
    assert (fw.last_report().rows, fw.last_report().skipped_rows) == (20, 4)
