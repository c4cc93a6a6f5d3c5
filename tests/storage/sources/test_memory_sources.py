"""In-memory sources, and new data that is read with the training schema."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from foldwise.backends.errors import DataError
from foldwise.storage.sources import read
from foldwise.storage.sources.options import ReadKeywords, ReadOptions
from foldwise.storage.store.store import Store

MIXED_FRAME = pd.DataFrame(
    {
        "small": np.arange(4, dtype="int8"),
        "single": np.arange(4, dtype="float32"),
        "nullable": pd.array([None, None, 1, 2], "Int64"),
        "objects": pd.Series([None, None, "a", np.nan], dtype=object),
        "mixed": pd.Series([None, "a", 1, (2,)], dtype=object),
        "text": pd.array([None, None, "a", "NA"], "str"),
        "kind": pd.Categorical([None, "b", "a", "b"], ["b", "a"]),
        "level": pd.Categorical([None, 1, 2, 1]),
        "when": pd.to_datetime([None, *["2024-01-01"] * 3], utc=True),
        7: [True, False] * 2,
    }
)


def get_keys(data):
    return [partition.key for partition in read(data, batch_rows=1).iter_partitions()]


@pytest.mark.parametrize("batch_rows", [None, 1])
def test_frames_keep_dtypes(batch_rows):
    for data in (
        MIXED_FRAME.set_axis(list("wxyz")),
        (MIXED_FRAME[index : index + 1] for index in range(4)),
    ):
        assert_frame_equal(read(data, batch_rows=batch_rows).to_pandas(), MIXED_FRAME)


@pytest.mark.parametrize("name", MIXED_FRAME)
def test_keys_depend_on_partition_content(name):
    changed = MIXED_FRAME.copy()
    changed[name] = MIXED_FRAME[name].iloc[[0, 1, 2, 2]].set_axis(MIXED_FRAME.index)
    before, after = get_keys(MIXED_FRAME), get_keys(changed)
    assert before == get_keys(MIXED_FRAME.copy())
    assert before[:3] == after[:3]
    assert (before[3] == after[3]) == (name == "when")


def test_iterable_consumed_lazily_and_once(tmp_path):
    consumed, store = [], Store(tmp_path)

    def iter_frames():
        buffer = np.zeros((3, 1))
        for number in range(4):
            consumed.append(number)
            buffer[:] = number
            yield buffer

    iterable = iter_frames()
    source = read(iterable)
    source.attach(store.results, store.get_spill_namespace("first"))
    assert source.head().row_count == 3
    next(source.iter_partitions())
    assert consumed == [0]
    for _ in range(2):
        assert source.to_pandas()[0].tolist() == np.repeat(range(4), 3).tolist()
    store.get_spill_namespace("first").clear()
    with pytest.raises(DataError, match="earlier job"):
        source.attach(store.results, store.get_spill_namespace("second"))
    with pytest.raises(DataError, match="earlier job"):
        read(iterable)


def test_failed_iterable_raises_on_reuse():
    source = read(pd.DataFrame({"a": [1 / n]}) for n in (1, 0, 1))
    with pytest.raises(ZeroDivisionError):
        source.to_pandas()
    with pytest.raises(DataError, match="incomplete"):
        source.to_pandas()


@pytest.mark.parametrize(
    ("parts", "dtype", "values"),
    [
        ([[1], [2.5]], "float64", [1, 2.5]),
        ([[1], ["a"]], "str", ["1", "a"]),
        ([[np.nan], ["a"]], "str", [np.nan, "a"]),
        ([[1], [None]], "float64", [1, np.nan]),
    ],
)
def test_iterable_frames_get_common_dtype(parts, dtype, values):
    actual = read(pd.DataFrame({"a": part}) for part in parts).to_pandas()
    assert_frame_equal(actual, pd.DataFrame({"a": values}, dtype=dtype))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([pd.DataFrame({"a": [1.5]}), pd.DataFrame({"a": ["x"]})], "frame 1 but str in frame 2"),
        ([MIXED_FRAME, MIXED_FRAME.drop(columns="text")], "Frame 2 lacks the column 'text'"),
        (iter([]), "no rows"),
        ([1, 2], "Item 1"),
        ((MIXED_FRAME, [1]), "y has the shape"),
        (np.arange(3), "two dimensions"),
        (MIXED_FRAME[["text", "text"]], "several columns"),
        (3, "Cannot read"),
    ],
)
def test_invalid_data_raises(data, message):
    with pytest.raises(DataError, match=message):
        read(data).to_pandas()


@pytest.fixture
def read_with_recipe(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text(
        "code,land,n,size,day,y\nA1,Peru,1,0.5,31/01/2024,1\n007,NA,2,-9,01/02/2024,0\n"
    )
    recipe = json.loads(json.dumps(read(path, missing=["-9"]).recipe()))

    def read_with_recipe(data):
        if isinstance(data, str):
            path.write_text(data)
        return read(path if isinstance(data, str) else data, like=recipe).to_pandas()

    return read_with_recipe


def test_new_data_read_with_training_types(read_with_recipe):
    expected = pd.DataFrame(
        {
            "size": [2.0, np.nan],
            "code": ["12", "13"],
            "n": [np.nan, 8],
            "land": pd.array([None, None], "str"),
            "day": pd.to_datetime(["2024-03-02"] * 2),
        }
    )
    text = "size;CODE;n;land;day\n2;12;;NA;02/03/2024\n-9;13;08;;02/03/2024\n"
    assert_frame_equal(read_with_recipe(text), expected)
    assert_frame_equal(
        read_with_recipe(expected.assign(code=[12.0, 13], land=np.nan, day="02/03/2024")), expected
    )


def test_new_data_incompatible_with_training_raises(read_with_recipe):
    with pytest.raises(DataError, match="line 3, column 'n': 'two' is not a number"):
        read_with_recipe("n,size\n1,1\ntwo,2\n")
    with pytest.raises(DataError, match="column 'n': 'two' is not a number"):
        read_with_recipe(pd.DataFrame({"n": ["1", "two"]}))
    with pytest.raises(DataError, match=r"no header.*names"):
        read_with_recipe("1,2\n3,4\n")


def test_options_module_imports_no_heavy_library():
    code = "import sys, foldwise.storage.sources.options; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert not {b"numpy", b"pandas", b"pyarrow", b"fsspec"} & set(modules.split())


def test_read_keywords_match_read_options():
    assert list(ReadKeywords.__annotations__) == list(ReadOptions.__annotations__)


def test_target_may_be_as_wide_as_features():
    X, y = np.arange(6.0).reshape(3, 2), np.eye(3, 2)
    frames = pd.DataFrame(X, columns=["a", "b"]), pd.DataFrame(y, columns=["c", "d"])
    assert read((X, y)).to_pandas().shape == read(frames).to_pandas().shape == (3, 4)
    assert read((frames[0], frames[0])).to_pandas().shape == (6, 2)
