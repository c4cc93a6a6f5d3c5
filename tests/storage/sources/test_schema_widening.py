"""A wrongly inferred type costs a restart and at most one extra pass."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from sklearn.preprocessing import StandardScaler
from support.jobs import run_job

import foldwise as fw
from foldwise.storage.sources.files import FileSource

JOB = """
import sys, psutil
from sklearn.preprocessing import StandardScaler
from foldwise import fit
memory = psutil.Process().memory_info().rss + int(sys.argv[3])
scaler = fit(StandardScaler(), sys.argv[1], memory=memory, orchestrate=False, store=sys.argv[2])
peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024
print(memory, peak, scaler.mean_[0] * scaler.n_samples_seen_)
"""


@pytest.mark.parametrize(("late_columns", "full_scan_count"), [(1, 0), (12, 1)])
def test_late_fractions(tmp_path, monkeypatch, late_columns, full_scan_count):
    frame = pd.DataFrame(np.arange(12 * 80_000).reshape(-1, 12) % 1009, dtype=object).add_prefix(
        "x"
    )
    for column in range(late_columns):
        frame.iloc[45_000 + 2500 * column, column] = 0.5
    frame.to_csv(tmp_path / "late.csv", index=False)
    assert fw.read(tmp_path / "late.csv").schema.dtypes["x0"] == "int64"
    calls, original = [], FileSource.infer_full_schema
    monkeypatch.setattr(
        FileSource, "infer_full_schema", lambda *arguments: calls.append(original(*arguments))
    )
    scaler = run_job(fw.fit, StandardScaler(), tmp_path / "late.csv", rows=2000)
    assert scaler.mean_ == pytest.approx(frame.astype(float).mean(), 1e-12)
    assert len(calls) == full_scan_count


@pytest.mark.parametrize(
    ("name", "extra_memory"), [("a.csv", "150000000"), ("a.csv.zst", "200000000")]
)
def test_schema_widening_stays_within_budget(tmp_path, name, extra_memory):
    table = pa.table({"n": np.zeros(500_000, int), "x": np.random.default_rng(0).random(500_000)})
    rows = pa.BufferOutputStream()
    pa.csv.write_csv(table, rows, pa.csv.WriteOptions(include_header=False))
    with pa.output_stream(tmp_path / name) as file:
        for part in [b"n,x\n", *[rows.getvalue()] * 5, b"0.5,1\n", rows.getvalue()]:
            file.write(part)
    command = [sys.executable, "-c", JOB, tmp_path / name, tmp_path / "store", extra_memory]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    memory, peak, total = map(float, result.stdout.split())
    assert peak < memory
    assert total == pytest.approx(0.5)
