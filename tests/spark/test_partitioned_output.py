"""After a failure at any step, partitioned output has the old or the new rows, or is unreadable."""

import os
import stat
import uuid
from contextlib import suppress
from itertools import count

import fsspec
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support.s3 import s3  # noqa: F401

import foldwise as fw
from foldwise.backends.columnar.table import Table
from foldwise.storage.output.partitioned import check_parts_exist, open_partitioned_output
from foldwise.storage.output.writers import write_tables

NEW = [10, 11]
PREVIOUS_VALUES = {"nothing": [], "a file": [0], "fewer parts": [0], "more parts": [0, 1, 2]}


def put(value, url):
    write_tables([Table.from_pandas(pd.DataFrame({"x": [value]}))], url)


def publish(values, url):
    with open_partitioned_output(url, len(values)) as urls:
        for value, part in zip(values, urls, strict=True):
            put(value, part)


def read(url):
    """Return the values at `url`, or None if reading raises DataError."""
    with suppress(fw.DataError):
        return fw.read(str(url)).to_pandas().x.tolist()


def list_files(url):
    filesystem, path = fsspec.url_to_fs(str(url))
    filesystem.invalidate_cache()
    return [name.removeprefix(f"{path}/") for name in filesystem.find(path)]


def inject_failure(patch, step, is_permanent):
    """Fail file system operation number `step`. `is_permanent` fails later ones too, like a kill."""
    steps = count()

    def patch_operation(owner, name):
        original = getattr(owner, name)

        def run_operation(*arguments, **keywords):
            if (index := next(steps)) == step or (is_permanent and index > step):
                raise OSError("The storage is down.")
            return original(*arguments, **keywords)

        patch.setattr(owner, name, run_operation)

    for name in ("rename", "replace", "remove", "unlink", "rmdir"):
        patch_operation(os, name)
    for name in ("pipe_file", "cp_file", "rm_file", "rm"):
        patch_operation(MemoryFileSystem, name)
    return steps


def publish_with_failure(url, step, is_permanent=True):
    """Publish NEW, and return whether the injected failure was reached."""
    with (
        pytest.MonkeyPatch.context() as patch,
        suppress(OSError),
        open_partitioned_output(url, 2) as urls,
    ):
        for value, part in zip(NEW, urls, strict=True):
            put(value, part)
        steps = inject_failure(patch, step, is_permanent)
    return next(steps) > step


@pytest.mark.parametrize("is_permanent", [False, True])
@pytest.mark.parametrize("previous", PREVIOUS_VALUES)
@pytest.mark.parametrize("location", ["local", "remote"])
def test_failure_at_any_step_leaves_complete_result(tmp_path, location, previous, is_permanent):
    old = PREVIOUS_VALUES[previous] or None
    for step in count():
        directory = f"{tmp_path if location == 'local' else 'memory:/'}/{uuid.uuid4().hex}"
        url = f"{directory}/out.csv"
        if old:
            put(0, url) if previous == "a file" else publish(old, url)
        if not publish_with_failure(url, step, is_permanent):
            break
        actual = read(url)
        assert actual in (old, NEW, None)
        if actual != NEW:
            (temp_name,) = {
                name.split("/")[0] for name in list_files(directory) if ".draft/" in name
            }
            assert read(f"{directory}/{temp_name}") == NEW
        if location == "local" and not is_permanent:
            assert actual in (old, NEW)
        publish([7], url)
        assert read(url) == [7]
    assert step >= 2
    assert read(url) == NEW
    assert len(list_files(directory)) == len(NEW)


@pytest.mark.parametrize("kind", ["csv", "csv.gz", "parquet", "jsonl"])
def test_other_readers_reject_unfinished_directory(spark, tmp_path, kind):
    url = f"memory://{uuid.uuid4().hex}/out.{kind}"
    publish([0, 1], url)
    assert publish_with_failure(url, 3)
    assert read(url) is None
    fsspec.filesystem("memory").get(f"{url}/", str(tmp_path), recursive=True)
    pandas_readers = {
        "parquet": pd.read_parquet,
        "jsonl": lambda path: pd.read_json(path, lines=True),
    }
    with pytest.raises((ValueError, OSError)):
        list(map(pandas_readers.get(kind, pd.read_csv), tmp_path.glob(f"*.{kind}")))
    with pytest.raises(Exception, match=r"part-0-unfinished|not a gzip file"):
        spark.read.format(kind.removesuffix(".gz").removesuffix("l")).load(str(tmp_path)).collect()


def test_new_parts_have_new_names(tmp_path):
    publish([0, 1], tmp_path / "out.csv")
    listed = set(list_files(tmp_path))
    publish(NEW, tmp_path / "out.csv")
    assert listed.isdisjoint(list_files(tmp_path))


def test_failed_write_keeps_previous_parts(tmp_path):
    publish([0], url := tmp_path / "out.csv")
    expect_error = pytest.raises(fw.DataError, match="the driver cannot see it")
    with expect_error, open_partitioned_output(url, 2) as urls:
        put(1, urls[0])
        check_parts_exist(urls)
    assert (read(url), len(list_files(tmp_path))) == ([0], 1)


def test_unrelated_files_never_replaced(tmp_path):
    publish([0], url := tmp_path / "out.csv")
    expect_error = pytest.raises(fw.DataError, match="a directory with other files")
    with expect_error as raised, open_partitioned_output(url, 1) as urls:
        put(1, urls[0])
        (url / "README").touch()
    assert read(raised.value.__notes__[0].split()[-1].removesuffix(".")) == [1]
    with (
        pytest.raises(fw.DataError, match="a directory with other files"),
        open_partitioned_output(url, 1),
    ):
        pytest.fail("The work began.")
    assert (read(url), len(list_files(url))) == ([0], 2)


def test_replacement_keeps_symlink_and_mode_and_removes_temp_files(tmp_path):
    publish([0], original := tmp_path / "elsewhere" / "real.csv")
    original.chmod(0o700)
    (link := tmp_path / "out.csv").symlink_to(original)
    with open_partitioned_output(link, 2) as urls:
        put(1, urls[1])
        fsspec.filesystem("file").touch(f"{os.path.dirname(urls[0])}/.killed.draft")
    assert link.is_symlink()
    assert (read(original), len(list_files(original.parent))) == ([1], 1)
    assert stat.S_IMODE(original.stat().st_mode) == 0o700


def test_parts_replace_file_and_previous_parts_on_s3(s3):  # noqa: F811
    bucket = s3.create_bucket()
    put(0, url := f"{bucket}/out.csv")
    for values in ([1, 2], [3], [4, 5, 6]):
        publish(values, url)
        assert (read(url), len(list_files(bucket))) == (values, len(values))
