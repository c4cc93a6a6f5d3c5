"""A `Source` survives a pickle round trip, before and after a job, or explains why it cannot."""

import pickle

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sklearn.linear_model import Ridge
from support.file_server import file_server  # noqa: F401

import foldwise as fw
from foldwise.relational import Filter, col, prepare

FRAME = pd.DataFrame({"x": np.arange(2000), "y": np.arange(2000) / 8})


@pytest.mark.parametrize("kind", ["a.csv.gz", "a.parquet", "http", "frame", "prepared"])
def test_unpickled_source_gives_same_rows_and_model(kind, file_server, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.chdir(file_server.directory)
    FRAME.to_csv("a.csv.gz", index=False)
    FRAME.to_parquet("a.parquet")
    if kind == "prepared":
        source = prepare([Filter(col("x") >= 0)], "a.parquet", store=tmp_path / "store")
    else:
        data = {"http": f"{file_server.url}/a.parquet", "frame": FRAME}.get(kind, kind)
        source = fw.read(data, batch_rows=700)
    monkeypatch.chdir(tmp_path)
    expected = Ridge().fit(FRAME[["x"]], FRAME["y"]).coef_
    for _ in range(2):
        source = pickle.loads(pickle.dumps(source))
        model = fw.fit(Ridge(), source, target="y", store=tmp_path / "store", orchestrate=False)
        np.testing.assert_allclose(model.coef_, expected)
        assert_frame_equal(source.to_pandas(), FRAME)


def test_unpickled_source_keeps_inferred_types(tmp_path):
    FRAME.to_csv(tmp_path / "1.csv", index=False)
    FRAME.assign(x=0.5).to_csv(tmp_path / "2.csv", index=False)
    source = fw.read(tmp_path)
    assert source.schema.dtypes["x"] == "int64"
    source.infer_full_schema()
    assert pickle.loads(pickle.dumps(source)).schema.dtypes["x"] == "float64"


def test_pickle_changes_with_file_content(tmp_path):
    """Prefect's default cache key is a hash of a task's pickled arguments."""
    pickles = set()
    for frame in (FRAME, FRAME[::-1][1:]):
        frame.to_parquet(tmp_path / "a.parquet", index=False)
        pickles.add(pickle.dumps(fw.read(tmp_path)))
    assert len(pickles) == 2


def test_pickle_holds_frame_once():
    frame = pd.DataFrame({"x": np.arange(100_000), "y": 0.5})
    assert len(pickle.dumps(fw.read(frame))) < 1.2 * len(pickle.dumps(frame))


def test_iterable_source_explains_pickling_error():
    with pytest.raises(TypeError, match=r"iterable cannot be pickled.*read\(\) in the task"):
        pickle.dumps(fw.read(iter([FRAME, FRAME])))
