"""A prepared source: its keys, its files in the store, and its memory."""

import subprocess
import sys
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import Ridge
from support.relational import assert_frames_match, make_typed_frame

import foldwise as fw
from foldwise.relational import Filter, Join, Map, OrderBy, Project, Scan, col, prepare
from foldwise.storage.relational import prepared
from foldwise.storage.store.garbage_collection import GarbageCollector
from foldwise.storage.store.store import Store

LEFT = make_typed_frame()
RIGHT = pd.DataFrame({"j": range(-2, 3), "bonus": [5.0, 3, 8, 1, 2]})


@pytest.fixture
def executions(monkeypatch):
    calls, execute = [], prepared.execute
    monkeypatch.setattr(
        prepared, "execute", lambda *arguments: calls.append(1) or execute(*arguments)
    )
    return calls


@pytest.fixture
def tables(tmp_path):
    LEFT.to_parquet(tmp_path / "left.parquet")
    RIGHT.to_csv(tmp_path / "right.csv", index=False)
    return {"left": tmp_path / "left.parquet", "right": tmp_path / "right.csv"}


def prepare_join(tables, store, *extra_steps):
    steps = [Scan("left"), Join("right", "j"), OrderBy("id"), *extra_steps]
    return prepare(steps, tables, store=store, batch_rows=50)


def get_keys(source):
    return [partition.key for partition in source.iter_partitions()]


def check_fit(source, store, right=RIGHT):
    fitted = fw.fit(Ridge(), source, target="bonus", store=store, orchestrate=False)
    merged = LEFT.merge(right, on="j")
    np.testing.assert_allclose(
        fitted.coef_, Ridge().fit(merged[["i", "j"]], merged.bonus).coef_, 1e-7
    )


SELECT_NUMERIC = Project(["i", "j", "bonus"])


def test_unchanged_preparation_is_reused(tables, tmp_path, executions):
    check_fit(prepare_join(tables, tmp_path, SELECT_NUMERIC), tmp_path)
    assert not fw.last_report().reused
    check_fit(prepare_join(tables, tmp_path, SELECT_NUMERIC), tmp_path)
    assert fw.last_report().reused
    assert len(executions) == 1


def test_partition_keys_depend_only_on_rows(tables, tmp_path):
    source = prepare_join(tables, tmp_path / "one")
    repeated = prepare_join(tables, tmp_path / "other")
    assert len(get_keys(source)) == 3
    assert (source.identity, get_keys(source)) == (repeated.identity, get_keys(repeated))
    shorter = [
        prepare_join(tables, tmp_path / "one", Filter(col("id") < end)) for end in (110, 111)
    ]
    assert [get_keys(variant)[:2] for variant in shorter] == [get_keys(source)[:2]] * 2
    assert len({get_keys(variant)[2] for variant in (source, *shorter)}) == 3


def test_changed_file_replaces_previous_result(tables, tmp_path):
    source = prepare_join(tables, tmp_path, SELECT_NUMERIC)
    check_fit(source, tmp_path)
    (changed := RIGHT.assign(bonus=[1.0, 2, 3, 4, 9])).to_csv(tables["right"], index=False)
    check_fit(source, tmp_path, changed)
    assert len(GarbageCollector(Store(tmp_path)).list_job_directories()) == 1


def test_changed_frame_is_recomputed(tmp_path):
    right = RIGHT.copy()
    source = prepare_join({"left": LEFT, "right": right}, tmp_path, SELECT_NUMERIC)
    right.loc[0, "bonus"] = 99
    check_fit(source, tmp_path, right)


def test_iterable_input_supports_several_jobs(tmp_path):
    frames = (LEFT[start : start + 40] for start in (0, 120, 40, 80))
    source = prepare_join({"left": frames, "right": RIGHT}, tmp_path, SELECT_NUMERIC)
    check_fit(source, tmp_path)
    GarbageCollector(Store(tmp_path)).collect(0)
    check_fit(source, tmp_path)


def test_corrupt_batch_is_recomputed(tables, tmp_path, executions):
    source = prepare_join(tables, tmp_path, SELECT_NUMERIC)
    batch = next(tmp_path.glob("_foldwise/jobs/*/" + "?" * 32))
    batch.write_bytes(batch.read_bytes()[:-40])
    check_fit(source, tmp_path)
    assert len(executions) == 2


def test_dtypes_reflect_all_batches(tmp_path):
    flags = pd.DataFrame({"id": range(100), "count": 1, "known": True})
    steps = [Scan("left"), Project("id"), OrderBy("id"), Join("flags", "id", "left")]
    source = prepare(steps, {"left": LEFT, "flags": flags}, store=tmp_path, batch_rows=50)
    expected = LEFT[["id"]].sort_values("id").merge(flags, "left")
    assert source.schema.dtypes == expected.dtypes.astype(str).to_dict()
    assert_frames_match(source.to_pandas(), expected)


def test_column_type_inferred_after_leading_nulls(tmp_path):
    frame = pd.DataFrame({"id": range(3000), "note": [None] * 2999 + ["late"]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    for table in (frame.astype({"note": object}), fw.read(tmp_path / "t.csv", batch_rows=500)):
        assert_frames_match(prepare(Filter(col("note") == "late"), table).to_pandas(), frame[-1:])


@pytest.mark.parametrize("store", ["it's [a] *store*", "memory://prepared"])
def test_temporary_files_removed_after_error(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert_frames_match(
        prepare(OrderBy("id"), LEFT, store=store).to_pandas(), LEFT.sort_values("id")
    )
    with pytest.raises(fw.DataError, match="Overflow"):
        prepare(Map({"huge": col("i") * 2**62}), LEFT, store=store)
    assert not list(tmp_path.rglob("*.parquet"))


def test_small_budget_raises():
    with pytest.raises(fw.BudgetError, match="Set memory to at least"):
        prepare(OrderBy("id"), LEFT, memory="100MB")


BUDGET, ROWS = 580_000_000, 2_400_000  # about 1 GB of rows
JOB = f"""
import sys
from foldwise.relational import *
sizes = [Project("group"), GroupBy("group"), Aggregate({{"size": col("group").len()}})]
steps = [Join(sizes, "group"), OrderBy("id")]
source = prepare(steps, sys.argv[1], memory={BUDGET}, store=sys.argv[2])
done = 0
for partition in source.iter_partitions():
    table = partition.read(["id", "size"])
    assert (table["id"] == range(done, done := done + table.row_count)).all()
    assert (table["size"] == 4).all()
assert done == {ROWS}
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_large_table_stays_within_budget(tmp_path):
    ids = np.random.default_rng(0).permutation(ROWS)
    notes = pa.array([letter * 400 for letter in "abcd"])
    parts = (
        pa.table({"id": i, "group": i // 4, "note": notes.take(i % 4)}) for i in np.split(ids, 100)
    )
    with pq.ParquetWriter(tmp_path / "t.parquet", (first := next(parts)).schema) as writer:
        for part in chain([first], parts):
            writer.write_table(part)
    code = JOB + "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    peak = subprocess.check_output([sys.executable, "-c", code, tmp_path / "t.parquet", tmp_path])
    assert 200e6 < 1024 * int(peak) < BUDGET
