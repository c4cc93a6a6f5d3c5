"""A listing returns every data file, in natural order, or raises an error."""

import os
import shutil
import uuid

import fsspec
import pandas as pd
import pytest
from support.file_server import file_server  # noqa: F401
from support.s3 import s3  # noqa: F401

from foldwise.backends.errors import DataError
from foldwise.storage.sources import read

TABLE_MARKERS = {
    "Delta Lake": "_delta_log/00000000000000000000.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-9c12d441-03fe-4693-9a96-a0705ddf69c1.metadata.json",
}


def write_files(root, *paths):
    """Write one row to each file, whose column `index` is the position in `paths`."""
    for index, path in enumerate(paths):
        filesystem, full_path = fsspec.url_to_fs(f"{root}/{path}")
        filesystem.makedirs(os.path.dirname(full_path), exist_ok=True)
        filesystem.pipe_file(full_path, f"index,label\n{index},x\n".encode())


def read_indices(data):
    return read(data).to_pandas()["index"].tolist()


@pytest.fixture(params=["local", "memory", "s3", "http"])
def storage(request, tmp_path):
    """The URL of an empty directory, and a function that writes files in it."""
    if request.param == "http":
        server = request.getfixturevalue("file_server")
        return server.url, lambda *paths: write_files(server.directory, *paths)
    url = str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"
    if request.param == "s3":
        url = request.getfixturevalue("s3").create_bucket()
    return url, lambda *paths: write_files(url, *paths)


@pytest.mark.parametrize(
    "name", ["license.csv", "readme_stats.csv", "license_2024.txt", "more.txt", "more.log", "zz"]
)
def test_data_file_with_document_like_name_is_read(tmp_path, name):
    write_files(tmp_path, "a.csv", name)
    assert read_indices(tmp_path) == [0, 1]


def test_json_file_beside_json_lines_is_read(tmp_path):
    for index, name in enumerate(["a.jsonl", "b.json", "manifest.json"]):
        (tmp_path / name).write_text(f'{{"index": {index}}}\n')
    assert read_indices(tmp_path) == [0, 1]


def test_listing_skips_documents_and_markers(storage):
    url, write = storage
    skipped_paths = ["README", "LICENSE.txt", "about.md", "manifest.json", "_SUCCESS", ".a.csv.crc"]
    write("a.csv", *skipped_paths, "_temporary/0/a.csv", ".ipynb_checkpoints/a.csv", "~$a.csv")
    assert read_indices(f"{url}/") == read_indices(f"{url}/*") == [0]


@pytest.mark.parametrize("path", ["_2024.csv", "_old/a.csv"])
def test_underscore_name_error_remedies(tmp_path, path):
    write_files(tmp_path, "a.csv", path)
    with pytest.raises(DataError, match=f"{path} may or may not be data"):
        read(tmp_path)
    assert read_indices(f"{tmp_path}/[!_]*") == [0]
    assert read_indices([tmp_path / "a.csv", tmp_path / path]) == [0, 1]
    assert read_indices(f"{tmp_path}/_*") == [1]


def test_glob_includes_matching_underscore_file(tmp_path):
    write_files(tmp_path, "_2024.csv", "a.csv")
    assert read_indices(f"{tmp_path}/*.csv") == [0, 1]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.csv", [0]),
        ("b*/*.csv", [1, 3]),
        ("**/a.csv", [0, 1, 2, 3]),
        ("**/c", [2]),
        ("b[2]", [3]),
    ],
)
def test_glob_matches_files_and_directories(storage, pattern, expected):
    url, write = storage
    write("a.csv", "b 1/a.csv", "b 1/c/a.csv", "b2/a.csv")
    assert read_indices(f"{url}/{pattern}") == expected


def test_relative_glob_in_directory_with_brackets(tmp_path, monkeypatch):
    write_files(tmp_path, "data [1]/a.csv", "data 1/a.csv")
    monkeypatch.chdir(tmp_path / "data [1]")
    assert read_indices("*.csv") == [0]


def test_numbers_in_paths_sort_numerically(tmp_path):
    paths = ["2/part.2.csv", "2/part.010.csv", "2/part.11.csv", "2/part.a.csv", "10/part.0.csv"]
    write_files(tmp_path / "data", *paths)
    archive = shutil.make_archive(tmp_path / "archive", "zip", tmp_path / "data")
    for data in (tmp_path / "data", f"{tmp_path}/data/*/*.csv", archive):
        assert read_indices(data) == [0, 1, 2, 3, 4]


def test_linked_directory_is_read_once(tmp_path):
    write_files(tmp_path, "data/a/1.csv", "other/1.csv", "data/.versions/1.csv")
    links = {"b": "../other", "c": ".versions", "0": "a", "a/cycle": ".."}
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    assert read_indices(tmp_path / "data") == read_indices(f"{tmp_path}/data/**/*.csv") == [0, 1, 2]
    assert read_indices(f"{tmp_path}/data/[ab]/*.csv") == [0, 1]


@pytest.mark.parametrize(("target", "message"), [("absent", "does not exist"), ("..", "contains")])
def test_unusable_link_raises_error(tmp_path, target, message):
    write_files(tmp_path, "data/a.csv")
    (tmp_path / "data" / "link").symlink_to(target)
    with pytest.raises(DataError, match=f"link is a link .*{message}"):
        read(tmp_path / "data")


@pytest.mark.parametrize("pattern", ["", "*/*.csv", "**/*.csv"])
def test_unreadable_directory_raises_error(tmp_path, monkeypatch, pattern):
    write_files(tmp_path, "a/1.csv", "private/1.csv")
    scandir = os.scandir

    def scan_unless_private(path):  # file modes do not restrict root
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_unless_private)
        with pytest.raises(DataError, match=r"Access to .*private is denied"):
            read(f"{tmp_path}/{pattern}")


@pytest.mark.parametrize("years", [(2023, 2024), (2024, 2024)])
def test_hive_columns_of_path_list_equal_those_of_directory(storage, years):
    url, write = storage
    write(*(paths := [f"year={years[0]}/month=2/a.csv", f"year={years[1]}/month=10/a.csv"]))
    expected = pd.DataFrame({"index": [0, 1], "label": "x", "year": years, "month": [2, 10]})
    for data in (f"{url}/", [f"{url}/{path}" for path in paths]):
        pd.testing.assert_frame_equal(read(data).to_pandas(), expected)


def test_single_partition_keeps_trained_hive_columns(tmp_path):
    write_files(tmp_path, "year=2023/a.csv", "year=2024/a.csv")
    assert "year" not in read(tmp_path / "year=2024").schema.names
    source = read(tmp_path / "year=2024" / "a.csv", like=read(tmp_path).recipe())
    assert source.to_pandas()["year"].tolist() == [2024]


@pytest.mark.parametrize("table_format", TABLE_MARKERS)
def test_table_format_is_rejected_by_name(storage, table_format):
    url, write = storage
    paths = ["lake/table/data/day=1/a.csv", "lake/table/data/day=2/a.csv"]
    write(*paths, "lake/other/a.csv", f"lake/table/{TABLE_MARKERS[table_format]}")
    patterns = ["lake", "lake/table", "lake/table/data/day=1", "lake/**/*.csv", "*/*/data/*/*.csv"]
    locations = [f"{url}/{pattern}" for pattern in patterns]
    if not url.startswith("http"):
        locations.append([f"{url}/{path}" for path in paths])
    for data in locations:
        with pytest.raises(DataError, match=f"lake/table holds a table in {table_format} format"):
            read(data)
    assert read_indices(f"{url}/lake/other") == [2]


@pytest.mark.parametrize("table_format", TABLE_MARKERS)
def test_table_format_is_rejected_through_link_or_archive(tmp_path, table_format):
    write_files(tmp_path / "table", "data/a.csv", TABLE_MARKERS[table_format])
    (tmp_path / "link").symlink_to(tmp_path / "table" / "data")
    for data in (tmp_path / "link", shutil.make_archive(tmp_path / "a", "zip", tmp_path / "table")):
        with pytest.raises(DataError, match=table_format):
            read(data)


def test_directory_named_metadata_is_not_iceberg(tmp_path):
    write_files(tmp_path, "data/a.csv", "metadata/columns.metadata.json")
    assert read_indices(tmp_path / "data") == [0]


def test_hive_column_uses_trained_date_format(tmp_path):
    (tmp_path / "day=31012024").mkdir()
    (tmp_path / "day=31012024" / "a.csv").write_text("x\n1\n")
    source = read(tmp_path, date_format="%d%m%Y")
    assert read(tmp_path, like=source.recipe()).to_pandas().equals(source.to_pandas())
