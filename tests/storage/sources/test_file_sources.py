"""Directories, URLs, partition keys, and the metadata that a source caches between jobs."""

import functools
import http.server
import os
import threading

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from foldwise.backends.errors import DataError
from foldwise.storage.sources import read
from foldwise.storage.sources.formats.listing import File
from foldwise.storage.store.store import Store

FRAME = pd.DataFrame({"a": range(2000), "b": np.arange(2000) / 8, "c": ["x", "y"] * 1000})


@pytest.fixture
def open_attached(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("store"))

    def open_attached(data, **options):
        source = read(data, **options)
        source.attach(store.results, store.get_spill_namespace("job"))
        return source

    return open_attached


@pytest.fixture
def opened_files(monkeypatch):
    names, original = [], File.open
    monkeypatch.setattr(
        File, "open", lambda f: names.append(os.path.basename(f.path)) or original(f)
    )
    return names


def save(frame, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    (frame.to_parquet if path.suffix == ".parquet" else frame.to_csv)(path, index=False)
    return path


def get_keys(source):
    return [partition.key for partition in source.iter_partitions()]


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_files_with_different_column_order_and_dtypes(extension, tmp_path):
    directory = tmp_path / "data [1]"
    second_frame = FRAME.assign(a=FRAME["a"] + 0.5)
    paths = [
        save(FRAME, directory / f"1.{extension}"),
        save(second_frame[["c", "b", "a"]], directory / f"3.{extension}"),
    ]
    save(FRAME[:0], directory / f"0.{extension}")
    for name in (f"2.{extension}", "_SUCCESS", ".1.crc"):
        (directory / name).touch()
    (directory / "README.md").write_text("About")
    for data in (directory, paths, f"{tmp_path}/*/*.{extension}"):
        assert_frame_equal(
            read(data).to_pandas(), pd.concat([FRAME, second_frame], ignore_index=True)
        )


@pytest.mark.parametrize("extension", ["csv", "parquet"])
@pytest.mark.parametrize("incomplete_name", ["1", "2"])
def test_missing_column_error_names_file(extension, incomplete_name, tmp_path):
    for name in "12":
        save(
            FRAME[["a", "c"]] if name == incomplete_name else FRAME,
            tmp_path / f"{name}.{extension}",
        )
    with pytest.raises(DataError, match=f"{incomplete_name}.{extension} lacks the column 'b'"):
        read(tmp_path).to_pandas()


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_hive_directories_become_columns(extension, tmp_path):
    for partition_path in (
        "year=2023/city=New%20York",
        "year=2024/city=__HIVE_DEFAULT_PARTITION__",
    ):
        save(FRAME[:2], tmp_path / partition_path / f"part.{extension}")
    actual = read(tmp_path).to_pandas()
    assert actual["year"].tolist() == [2023, 2023, 2024, 2024]
    assert actual["city"].fillna("?").tolist() == ["New York", "New York", "?", "?"]


def test_absent_or_mixed_format_files_raise(tmp_path):
    with pytest.raises(DataError, match=r"no data file at .*absent\.csv"):
        read(tmp_path / "absent.csv")
    save(FRAME, tmp_path / "a.csv"), save(FRAME, tmp_path / "a.parquet")
    with pytest.raises(DataError, match="differ in format"):
        read(tmp_path)


def test_parquet_types(tmp_path):
    table = pa.table(
        {
            "gap": [*range(1999), None],
            "id": [2**60 + 1] * 1999 + [None],
            "flag": [True] * 1999 + [None],
            "kind": pa.array(["b", "a"] * 1000).dictionary_encode(),
            "price": pa.array(["0.10"] * 2000).cast(pa.decimal128(5, 2)),
            "day": pa.array([1] * 2000, pa.date32()),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    dtypes = ["float64", "Int64", "object", "category", "float64", "datetime64[us]"]
    for data in (tmp_path, table):
        source = read(data, batch_rows=300)
        assert list(source.schema.dtypes.values()) == dtypes
        for partition in source.iter_partitions():
            assert [str(c.dtype) for c in partition.read(source.schema.names).columns] == dtypes
        actual = source.to_pandas()
        assert (int(actual["id"][0]), actual["price"][0]) == (2**60 + 1, 0.1)


@pytest.mark.parametrize("name", ["a.parquet", "a.csv.gz"])
def test_partition_reads_reuse_open_file(name, tmp_path, opened_files):
    partitions = list(read(save(FRAME, tmp_path / name), batch_rows=20).iter_partitions())
    opened_files.clear()
    swapped = [partitions[index ^ 1] for index in range(len(partitions))]
    assert sum(partition.read(["a"]).row_count for partition in swapped) == len(FRAME)
    assert len(opened_files) <= 2


def test_keys_depend_on_content_and_options(tmp_path):
    path = save(FRAME, tmp_path / "a.csv")
    before, status = get_keys(read(path)), path.stat()
    assert get_keys(read(path)) == before != get_keys(read(path, missing=["x"]))
    save(FRAME.assign(c="z"), tmp_path / "b.csv").replace(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert get_keys(read(path)) != before


def test_keys_change_with_inferred_number_format(tmp_path):
    (tmp_path / "1.csv").write_text('x,y\n"1,234",1\n')
    before = get_keys(read(tmp_path, batch_rows=1))
    (tmp_path / "2.csv").write_text('x,y\n"1,5",1\n')
    assert before[0] not in get_keys(read(tmp_path, batch_rows=1))


def test_file_modified_during_job_raises(tmp_path, open_attached):
    source = open_attached(save(FRAME, tmp_path / "a.csv"))
    [partition] = source.iter_partitions()
    save(FRAME[:5], tmp_path / "a.csv")
    with pytest.raises(DataError, match="changed while"):
        partition.read(["a"])
    assert len(open_attached(source).to_pandas()) == 5


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_rerun_opens_only_new_files(extension, tmp_path, open_attached, opened_files):
    for number in range(3):
        save(FRAME.assign(a=0.5) if number == 2 else FRAME, tmp_path / f"{number}.{extension}")
    first = open_attached(tmp_path, batch_rows=500)
    first.to_pandas()
    before = get_keys(first)
    save(FRAME, tmp_path / f"3.{extension}")
    opened_files.clear()
    second = open_attached(tmp_path, batch_rows=500)
    assert second.schema.dtypes["a"] == "float64"
    assert get_keys(second)[: len(before)] == before
    second.infer_full_schema()
    assert set(opened_files) == {
        f"0.{extension}",
        f"3.{extension}",
    }  # the first file gives the head
    (tmp_path / f"2.{extension}").unlink()
    assert open_attached(tmp_path, batch_rows=500).to_pandas()["a"].dtype == "int64"


def test_new_small_file_changes_few_partition_keys(tmp_path):
    for number in range(0, 800, 2):
        (tmp_path / f"{number:03}.csv").write_text(f"a,b\n{number},x\n")
    before = get_keys(read(tmp_path, batch_rows=20))
    (tmp_path / "301.csv").write_text("a,b\n301,x\n")
    source = read(tmp_path, batch_rows=20)
    assert 20 <= len(before) <= 80
    assert len(set(get_keys(source)) - set(before)) <= 3
    assert source.to_pandas()["a"].tolist() == sorted([*range(0, 800, 2), 301])


def test_url_credentials_not_exposed(tmp_path):
    save(FRAME, tmp_path / "a.csv")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"http://me:hunter2@127.0.0.1:{server.server_port}/a.csv?token=hunter2"
            source = read(url)
            assert_frame_equal(source.to_pandas(), FRAME)
            with pytest.raises(DataError) as caught:
                read(url.replace("a.csv", "b.csv"))
        finally:
            server.shutdown()
    assert "hunter2" not in source.name + str(caught.value) + str(source.recipe())


def test_s3_source():
    moto = pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        storage_options = {"endpoint_url": endpoint, "key": "one", "secret": "hunter2"}
        bucket = fsspec.filesystem("s3", **storage_options)
        bucket.mkdir("data")
        bucket.pipe("data/csv/a.csv", FRAME.to_csv(index=False).encode())
        bucket.pipe("data/parquet/a.parquet", FRAME.to_parquet())
        for directory in ("csv", "parquet"):
            source = read(f"s3://data/{directory}", storage_options=storage_options, batch_rows=300)
            assert_frame_equal(source.to_pandas(), FRAME)
        other = read(
            "s3://data/parquet", storage_options=storage_options | {"key": "two"}, batch_rows=300
        )
        partitions = list(source.iter_partitions())
        assert get_keys(other) == [partition.key for partition in partitions]
        bucket.pipe("data/parquet/a.parquet", FRAME[::-1].to_parquet())
        with pytest.raises(DataError, match="changed while"):
            partitions[0].read(["a"])
    finally:
        server.stop()


@pytest.mark.parametrize("memory_limit", [1, 40_000])
def test_row_group_read_in_column_chunks(tmp_path, memory_limit):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(1_500, 6))).add_prefix("x")
    frame = frame.assign(word=random.choice(list("abc"), 1_500), id=frame.x0.map("id {}".format))
    frame.to_parquet(tmp_path / "wide.parquet", row_group_size=1_000)
    source = read(tmp_path / "wide.parquet", batch_rows=300)
    source.set_read_limits(2, memory_limit)
    assert_frame_equal(source.to_pandas(), frame)


@pytest.mark.parametrize("marker", ["-999", "-999.0"])
def test_numeric_missing_marker_matches_integer_and_float(tmp_path, marker):
    (tmp_path / "a.csv").write_text("whole,broken\n1,0.5\n-999,-999.0\n")
    expected = pd.read_csv(tmp_path / "a.csv", na_values=[marker])
    assert_frame_equal(read(tmp_path / "a.csv", missing=[marker]).to_pandas(), expected)
