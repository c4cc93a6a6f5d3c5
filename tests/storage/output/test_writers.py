"""Output is written atomically and in order, with spreadsheet formulas escaped."""

import csv
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import joblib
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.storage.output import writers
from foldwise.storage.output.atomic_write import open_atomic
from foldwise.storage.sources import read

FRAME = pd.DataFrame(
    {
        "id": pd.array([None, None, "02116", 'a "b",\tc\nd'], "str"),
        "score": [0.1 + 0.2, np.nan, 1e-300, -2.5],
        "count": [2**60 + 1, 2, 3, 4],
        "when": pd.to_datetime(["2024-01-31 10:00"] * 4).as_unit("us"),
    }
)


def split_in_half(frame):
    return (Table.from_pandas(part) for part in (frame[:2], frame[2:]))


@pytest.fixture(params=["local", "memory"])
def directory(request, tmp_path):
    return str(tmp_path) if request.param == "local" else f"memory://{tmp_path.name}"


@pytest.mark.parametrize(
    "extension", ["parquet", "arrow", "csv", "tsv", "jsonl", "csv.gz", "csv.xz"]
)
def test_output_reads_back_equal(extension, directory):
    url = f"{directory}/new/out.{extension}"
    assert writers.write_tables(split_in_half(FRAME), url) == 4
    assert_frame_equal(read(url).to_pandas(), FRAME, check_exact=True)


@pytest.mark.parametrize("extension", ["parquet", "arrow"])
def test_leading_nulls_preserve_column_type(extension, tmp_path):
    frame = pd.DataFrame({"a": pd.Series([None, None, 1.5, 2.5], dtype=object)})
    writers.write_tables(
        split_in_half(frame.assign(b=pd.Categorical(list("wxyz")))), tmp_path / f"out.{extension}"
    )
    assert read(tmp_path).schema.dtypes == {"a": "float64", "b": "str"}


@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_interrupted_write_preserves_previous_file(extension, directory):
    def yield_then_interrupt():
        yield Table.from_pandas(FRAME[:1])
        raise KeyboardInterrupt

    url = f"{directory}/out.{extension}"
    writers.write_tables(split_in_half(FRAME), url)
    with pytest.raises(KeyboardInterrupt):
        writers.write_tables(yield_then_interrupt(), url)
    assert len(read(url).to_pandas()) == 4
    filesystem, path = fsspec.url_to_fs(directory)
    assert len(filesystem.ls(path)) == 1


def test_csv_escapes_formulas(tmp_path):
    frame = pd.DataFrame({"=a": ["=1+1", "@SUM(A1)", " -2+3", "-1", "<=50K"], "b": -1.5})
    writers.write_tables(split_in_half(frame), tmp_path / "out.csv")
    first, second = zip(*csv.reader((tmp_path / "out.csv").read_text().splitlines()), strict=True)
    assert first == ("'=a", "'=1+1", "'@SUM(A1)", " -2+3", "-1", "<=50K")
    assert set(second[1:]) == {"-1.5"}


def test_replaced_file_keeps_permissions(tmp_path):
    path = tmp_path / "model.joblib"
    path.touch(mode=0o600)
    with open_atomic(path) as file:
        joblib.dump({"a": 1}, file)
        assert path.stat().st_size == 0
    assert joblib.load(path) == {"a": 1}
    assert os.stat(path).st_mode & 0o777 == 0o600


def test_invalid_destination_raises_before_reading(tmp_path):
    (tmp_path / "directory.csv").mkdir()
    for name, message in [("out.xlsx", "end it in"), ("directory.csv", "is a directory")]:
        with pytest.raises(DataError, match=message):
            writers.write_tables(iter(lambda: pytest.fail("pulled"), None), tmp_path / name)


@pytest.mark.parametrize("values", [[1.5, np.nan, 3.0, np.nan], ["a", None, None, "b"]])
def test_single_column_keeps_missing_rows(values, tmp_path):
    frame = pd.DataFrame({"value": values})
    writers.write_tables(split_in_half(frame), path := tmp_path / "out.csv")
    assert_frame_equal(pd.read_csv(path), frame)
    assert_frame_equal(read(path).to_pandas(), frame)


def test_csv_rejects_list_column(tmp_path):
    with pytest.raises(DataError, match="'tags' holds lists"):
        writers.write_tables(
            split_in_half(pd.DataFrame({"tags": [[1], [2], [], [3]]})), tmp_path / "out.csv"
        )


def test_interrupt_waits_for_writer_thread(tmp_path, monkeypatch):
    started, write_table = threading.Event(), pq.ParquetWriter.write_table

    def write_slowly(writer, table):
        started.set()
        time.sleep(0.1)
        write_table(writer, table)

    monkeypatch.setattr(pq.ParquetWriter, "write_table", write_slowly)
    with (
        ThreadPoolExecutor(1) as pool,
        pytest.raises(KeyboardInterrupt),
        writers.open_writer(tmp_path / "out.parquet") as append,
    ):
        future = pool.submit(append, Table.from_pandas(FRAME))
        started.wait()
        raise KeyboardInterrupt
    assert future.exception() is None
    assert not list(tmp_path.iterdir())
