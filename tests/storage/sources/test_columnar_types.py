"""Categories, stored indexes, INT96, decimals and corrupt content in Parquet and Arrow files."""

import struct
from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.jobs import run_job

import foldwise as fw
from foldwise.flows.api.default_pipeline import default_pipeline
from foldwise.relational import OrderBy, prepare
from foldwise.storage.sources.inference import arrow_tables, dtype_unification
from foldwise.storage.sources.source import SchemaChangedError


def extract_codes(X):
    return X.apply(lambda column: column.cat.codes)


def write_categories(directory, category_lists, ordered=False):
    """Write one file per list, each longer than the sample for type inference."""
    for index, categories in enumerate(category_lists):
        values = pd.Categorical(np.resize(categories, 1002), categories, ordered)
        pd.DataFrame({"grade": values}).to_parquet(directory / f"{index}.parquet")


def test_categories_of_several_files_equal_pandas(tmp_path):
    write_categories(tmp_path, [["m", "c"], ["z", "c"], ["a", "z"], ["b", "a", "m"]])
    expected, source = pd.read_parquet(tmp_path), fw.read(tmp_path, batch_rows=400)
    assert_frame_equal(source.to_pandas(), expected)
    for partition in source.iter_partitions():
        assert partition.read(["grade"])["grade"].cat.categories.tolist() == list("mczab")


def test_category_order_is_independent_of_read_order(tmp_path):
    write_categories(tmp_path, [["m"], ["z"], ["a", "z"]])
    source = fw.read(tmp_path, batch_rows=1002)
    for index in (2, 1):
        with pytest.raises(SchemaChangedError):
            list(source.iter_partitions())[index].read(["grade"])
        source.widen_schema(1)
    assert source.head()["grade"].cat.categories.tolist() == ["m", "z", "a"]


def test_earlier_subset_of_categories_changes_order(tmp_path):
    write_categories(tmp_path, [["m"], ["z"], ["a", "z"], ["z", "m"]])
    source = fw.read(tmp_path, batch_rows=1002)
    with pytest.raises(SchemaChangedError):
        list(source.iter_partitions())[2].read(["grade"])
    source.widen_schema(1)
    partitions = list(source.iter_partitions())
    grades = partitions[3].read(["grade"])["grade"]
    assert grades.cat.categories.tolist() == ["m", "a", "z"]
    assert set(grades) == {"z", "m"}
    with pytest.raises(SchemaChangedError):
        partitions[1].read(["grade"])


@pytest.mark.parametrize("index", [-2, 2])
def test_dictionary_index_out_of_range_raises(index):
    values = pa.DictionaryArray.from_arrays([0, index], ["a", "b"], safe=False)
    with pytest.raises(pa.ArrowInvalid, match="'grade': an index is outside"):
        arrow_tables.from_arrow_with_categories(pa.table({"grade": values}))


def test_category_codes_match_in_training_and_prediction(tmp_path):
    for index, grades in enumerate([list("cb"), list("ba")]):
        frame = pd.DataFrame({"grade": pd.Categorical(grades * 600, grades)})
        frame["y"] = frame["grade"].astype(str).map({"c": 0.0, "b": 10.0, "a": 20.0})
        frame.to_parquet(tmp_path / f"{index}.parquet")
    pipeline = make_pipeline(FunctionTransformer(extract_codes), LinearRegression())
    model = run_job(fw.fit, pipeline, tmp_path, rows=500, target="y")
    np.testing.assert_allclose(model[-1].coef_, [10])
    for dtype in ("category", "str"):
        pd.DataFrame({"grade": ["a", "c"]}, dtype=dtype).to_parquet(
            path := tmp_path / "new.parquet"
        )
        np.testing.assert_allclose(run_job(fw.predict, model, path), [20, 0], atol=1e-9)


def test_ordered_categories_merge_across_files(tmp_path):
    write_categories(tmp_path, [["low", "high"], ["low", "medium"], ["medium", "high"]], True)
    expected = pd.CategoricalDtype(["low", "medium", "high"], ordered=True)
    assert fw.read(tmp_path).to_pandas()["grade"].dtype == expected


def test_conflicting_category_orders_raise(tmp_path):
    write_categories(tmp_path, [["low", "high"], ["high", "low"]], True)
    with pytest.raises(fw.DataError, match=r"'grade' conflict .*'low' < 'high'"):
        fw.read(tmp_path).to_pandas()
    assert len(fw.read(tmp_path, dtypes={"grade": "str"}).to_pandas()) == 2004


def test_declared_categories_sorted(tmp_path):
    frame = pd.DataFrame({"grade": ["m"] * 1000 + ["z", None, "a"]})
    frame.to_parquet(path := tmp_path / "data.parquet")
    source = fw.read(path, dtypes={"grade": "category"}, batch_rows=500)
    assert_frame_equal(source.to_pandas(), frame.astype("category"))


def test_category_limit_falls_back_to_text(tmp_path, monkeypatch):
    monkeypatch.setattr(dtype_unification, "_MAX_MERGED_CATEGORIES", 3)
    write_categories(tmp_path, [["a", "b"], ["c", "d"]])
    assert_frame_equal(fw.read(tmp_path).to_pandas(), pd.read_parquet(tmp_path).astype("str"))


def test_arrow_stream_with_replaced_dictionaries(tmp_path):
    dictionaries = [["b", None, "b"], ["a", "c", "b"]]
    arrays = [pa.DictionaryArray.from_arrays([0, 1, 2], values) for values in dictionaries]
    table = pa.table({"grade": pa.chunked_array(arrays)})
    with pa.ipc.new_stream(path := tmp_path / "data.arrow", table.schema) as writer:
        writer.write_table(table)
    expected = pd.Series(pd.Categorical(["b", None, "b", "a", "c", "b"], list("bac")), name="grade")
    for batch_rows in (2, 6):
        assert_series_equal(fw.read(path, batch_rows=batch_rows).to_pandas()["grade"], expected)


def test_feather_keeps_non_text_categories_and_periods(tmp_path):
    frame = pd.DataFrame(
        {
            "size": pd.Categorical([3, 1, None], [3, 2, 1], ordered=True),
            "month": pd.period_range("2024-01", periods=3, freq="M"),
        }
    )
    frame.to_feather(path := tmp_path / "data.feather")
    assert_frame_equal(fw.read(path, batch_rows=2).to_pandas(), frame)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 3, 9, 4, 1, 8], name="id"),
        pd.RangeIndex(10, 22, 2, name="id"),
        pd.MultiIndex.from_arrays([[7, 3, 9, 4, 1, 8], list("aabbcc")], names=["id", "shop"]),
    ],
    ids=["stored", "range", "multi"],
)
def test_stored_index_is_read_only_where_named(index, tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2, 3, 5, 5, 6], "y": [2.5, 4, 7, 9, 9, 8]}, index)
    frame.to_parquet(path := tmp_path / "data.parquet", row_group_size=4)
    assert_frame_equal(fw.read(path, batch_rows=2).to_pandas(), frame)
    for estimator in (default_pipeline(path, target="y"), LinearRegression()):
        model = run_job(fw.fit, estimator, path, rows=2, target="y")
        assert model.feature_names_in_.tolist() == ["x"]
    run_job(fw.predict, model, path, rows=2, keep=["id"], output=tmp_path / "output.csv")
    assert pd.read_csv(tmp_path / "output.csv")["id"].tolist() == frame.reset_index()["id"].tolist()


def test_model_trained_on_index_column_predicts(tmp_path):
    frame = pd.DataFrame({"id": [7, 3, 9, 4], "x": [1.0, 2, 3, 5]})
    model = LinearRegression().fit(frame, [2, 4, 7, 9])
    frame.set_index("id").to_parquet(path := tmp_path / "data.parquet")
    np.testing.assert_allclose(run_job(fw.predict, model, path), model.predict(frame))


@pytest.mark.parametrize(("year", "unit"), [(2030, "ns"), (9999, "us"), (1, "us")])
def test_int96_unit_fits_all_rows(year, unit, tmp_path):
    values = [datetime(2023, 5, 1)] * 1500 + [None, datetime(year, 12, 31)]
    path = tmp_path / "data.parquet"
    pq.write_table(pa.table({"day": values}), path, use_deprecated_int96_timestamps=True)
    expected = pd.Series(values, dtype=f"datetime64[{unit}]", name="day")
    assert_series_equal(fw.read(path, batch_rows=500).to_pandas()["day"], expected)


@pytest.mark.parametrize("scale", [0, 10])
def test_decimal_ids_keep_all_digits(scale, tmp_path):
    expected = [1, 2, 2**60 + 1, 2**60 + 2]
    values = pa.array(map(Decimal, expected), pa.decimal128(38, scale))
    pq.write_table(pa.table({"id": values}), path := tmp_path / "data.parquet")
    assert fw.read(path, batch_rows=2).to_pandas()["id"].tolist() == expected


@pytest.mark.parametrize("decimal", [pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256])
def test_decimal_scale_zero_dtype(decimal):
    table = pa.table({"id": pa.array([7, 8], decimal(9, 0))})
    assert_frame_equal(fw.read(table).to_pandas(), pd.DataFrame({"id": [7, 8]}))


def test_long_decimals_can_be_declared_as_floats():
    table = pa.table({"amount": [Decimal(10**25), None]})
    actual = fw.read(table, dtypes={"amount": "float64"}).to_pandas()["amount"]
    np.testing.assert_array_equal(actual, [1e25, np.nan])


def test_boolean_target_with_nulls(tmp_path):
    table = pa.table({"x": [-2.0, -1, 0, 1, 2, 3], "y": [False, False, None, None, True, True]})
    pq.write_table(table, path := tmp_path / "data.parquet")
    model = run_job(fw.fit, LogisticRegression(), path, rows=2, target="y")
    assert model.classes_.tolist() == [False, True]
    assert model.predict(pd.DataFrame({"x": [-2.0, 3]})).tolist() == [False, True]


@pytest.mark.parametrize("batch_rows", [2, 100])
def test_empty_data_page_never_drops_rows(batch_rows, tmp_path):
    path, values = tmp_path / "data.parquet", [10, 20, 30, 40, 50, 60]
    table = pa.table([values], schema=pa.schema([pa.field("x", pa.int64(), nullable=False)]))
    pq.write_table(table, path, row_group_size=3, compression="none", use_dictionary=False)

    def encode_page(numbers):
        """Return a PLAIN data page with its Thrift compact header, whose integers are doubled."""
        sizes = (16 * len(numbers),) * 2 + (2 * len(numbers),)
        header = b"\x15\x00\x15%c\x15%c\x2c\x15%c\x15\x00\x15\x06\x15\x06\x00\x00" % sizes
        return header + struct.pack(f"<{len(numbers)}q", *numbers)

    content, pages = bytearray(path.read_bytes()), encode_page([]) + encode_page(values[3:])
    offset = pq.read_metadata(path).row_group(1).column(0).data_page_offset
    content[offset : offset + len(pages)] = pages
    path.write_bytes(content)
    with pytest.raises(fw.DataError, match=r"data\.parquet yields fewer rows"):
        fw.read(path, batch_rows=batch_rows).to_pandas()


@pytest.mark.parametrize("extension", ["parquet", "feather"])
def test_corrupt_file_raises_data_error(extension, tmp_path):
    frame = pd.DataFrame({"x": range(40), "word": ["é", "b"] * 20, "day": datetime(2024, 1, 1)})
    path, generator = tmp_path / f"data.{extension}", np.random.default_rng(0)
    getattr(frame.assign(grade=frame["word"].astype("category")), f"to_{extension}")(path)
    content, error_count = np.frombuffer(path.read_bytes(), np.uint8), 0
    for _ in range(60):
        corrupt = content.copy()
        corrupt[generator.integers(len(content), size=3)] = generator.integers(256, size=3)
        path.write_bytes(corrupt.tobytes())
        try:
            fw.read(path).to_pandas()
        except fw.DataError as error:
            assert path.name in str(error)
            error_count += 1
    assert error_count > 10


def test_relational_step_can_name_stored_index(tmp_path):
    frame = pd.DataFrame({"id": [7, 3, 9], "x": [1.0, 2, 3]})
    frame.set_index("id").to_parquet(path := tmp_path / "data.parquet")
    result = prepare(OrderBy("id"), path, store=tmp_path / "store")
    assert result.to_pandas()["x"].tolist() == [2, 1, 3]
