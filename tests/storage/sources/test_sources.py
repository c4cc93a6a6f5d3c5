"""Every source type gives the same rows for any batch size."""

import gzip
import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest
from pandas.testing import assert_frame_equal

from foldwise.backends.columnar.columns import DictionaryColumn
from foldwise.storage.sources import read
from foldwise.storage.sources.source import SchemaChangedError


def make_frame(rows=300):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "count": random.integers(-50, 50, rows),
            "size": np.where(random.random(rows) < 0.2, np.nan, random.normal(size=rows)),
            "city": pd.array(random.choice(["Oslo", "Zürich", 'a,"b"', None], rows), "str"),
            "flag": random.random(rows) < 0.5,
        }
    )


def write(frame, path):
    name = path.name
    if name.endswith(".zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("data/a.csv", frame[:100].to_csv(index=False))
            archive.writestr("data/b.csv", frame[100:].to_csv(index=False))
            archive.writestr("README.txt", "About the data")
            archive.writestr("__MACOSX/data/._a.csv", "\0")
    elif name.endswith(".zst"):
        with pa.output_stream(path, compression="zstd") as stream:
            stream.write(frame.to_csv(index=False).encode())
    elif ".parquet" in name:
        frame.to_parquet(path, row_group_size=110)
    elif ".arrow" in name:
        pyarrow.feather.write_feather(frame, path, chunksize=110)
    elif ".jsonl" in name:
        rows = pa.Table.from_pandas(frame).to_pylist()
        text = "".join(json.dumps(row) + "\n" for row in rows).encode()
        path.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    else:
        frame.to_csv(path, index=False, sep="\t" if ".tsv" in name else ",")
    return path


EXTENSIONS = ["csv", "tsv", "csv.gz", "csv.bz2", "csv.xz", "csv.zst", "zip"]
EXTENSIONS += ["parquet", "arrow", "jsonl", "jsonl.gz"]
DATA_FACTORIES = {
    "frame": lambda frame, _: frame,
    "arrow table": lambda frame, _: pa.Table.from_pandas(frame),
    "iterable": lambda frame, _: (
        frame[offset : offset + 70] for offset in range(0, len(frame), 70)
    ),
} | {
    extension: lambda frame, directory, extension=extension: write(
        frame, directory / f"data.{extension}"
    )
    for extension in EXTENSIONS
}


@pytest.mark.parametrize("batch_rows", [None, 1, 37])
@pytest.mark.parametrize("kind", DATA_FACTORIES)
def test_rows_round_trip(kind, batch_rows, tmp_path):
    frame = make_frame(300 if batch_rows != 1 else 120)
    source = read(DATA_FACTORIES[kind](frame, tmp_path), batch_rows=batch_rows)
    assert source.schema.dtypes == frame.dtypes.astype(str).to_dict()
    assert_frame_equal(source.to_pandas(), frame, check_exact=True)
    head = source.head()
    assert_frame_equal(head.to_pandas(), frame[: head.row_count])


@pytest.mark.parametrize("kind", DATA_FACTORIES)
def test_partitions_readable_concurrently_in_any_order(kind, tmp_path):
    frame = make_frame()
    partitions = list(read(DATA_FACTORIES[kind](frame, tmp_path), batch_rows=20).iter_partitions())
    assert len({partition.key for partition in partitions}) == len(partitions) >= 13
    with ThreadPoolExecutor(3) as pool:
        for step in (1, -1):
            parts = list(pool.map(lambda p: p.read(["city", "count"]), partitions[::step]))[::step]
            assert all(
                isinstance(part["city"], DictionaryColumn) and part.row_count <= 30
                for part in parts
            )
            actual = pd.concat([part.to_pandas() for part in parts], ignore_index=True)
            assert_frame_equal(actual, frame[["city", "count"]])
    assert sum(partition.read([]).row_count for partition in partitions) == len(frame)


@pytest.mark.parametrize("kind", ["csv", "csv.gz", "jsonl", "iterable"])
def test_late_missing_value_widens_column_to_float(kind, tmp_path):
    frame = pd.DataFrame({"n": pd.array([*range(5000), None], "Int64"), "pad": "x" * 700})
    if kind == "iterable":
        source = read(iter([frame[:5000].astype({"n": int}), frame[5000:].astype({"n": float})]))
    else:
        source = read(DATA_FACTORIES[kind](frame, tmp_path), batch_rows=2000)
    assert source.schema.dtypes["n"] == "int64"
    with pytest.raises(SchemaChangedError):
        [partition.read(["n"]) for partition in source.iter_partitions()]
    source.infer_full_schema()
    assert {str(p.read(["n"])["n"].dtype) for p in source.iter_partitions()} == {"float64"}
    assert_frame_equal(source.to_pandas(), frame.astype({"n": float}))


def test_x_and_y():
    x, y = np.arange(12.0).reshape(6, 2), list("aabbcc")
    source = read((x, y), batch_rows=4)
    assert (source.form, source.target, source.schema.names) == (
        "array",
        "target",
        (0, 1, "target"),
    )
    assert source.to_pandas()["target"].tolist() == y
    frame = make_frame()
    source = read((frame, frame["count"]) for _ in range(2))
    assert (source.form, source.target) == ("frame", "count_")
    assert read(frame).target is None
    assert read(source) is source


def test_repr_shows_location_and_columns_without_credentials():
    assert repr(read(make_frame()[["count", "city"]])) == (
        "<Source a table of 300 rows (count: int64, city: str)>"
    )
    assert repr(read(np.ones((1, 30)))).endswith("7: float64, 22 more)>")
    url = "memory://user:secret@shown/data.csv"
    with fsspec.open(url, "w") as file:
        file.write("a\n1\n")
    assert repr(read(url)) == "<Source memory://shown/data.csv (a: int64)>"
