"""A value is parsed the same way in prediction as in training, for any two file formats."""

import json
from operator import attrgetter

import category_encoders
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from support.formats import write_format
from support.jobs import run_job

import foldwise as fw
from foldwise.relational import Scan, prepare

FORMATS = ["csv", "jsonl", "parquet", "frame"]
ROW_COUNT = 60


def extract_hour():
    return FunctionTransformer(pd.DataFrame.apply, kw_args={"func": attrgetter("dt.hour")})


def extract_codes():
    return FunctionTransformer(pd.DataFrame.apply, kw_args={"func": attrgetter("cat.codes")})


def create_encoder():
    return OneHotEncoder(handle_unknown="ignore", sparse_output=False)


def create_model(*steps):
    return make_pipeline(*steps, Ridge(1e-9))


def generate_columns(generator):
    """Yield a column of each type, with a transformer that is sensitive to its exact values."""

    def sample(values, dtype=None, nullable=True):
        column = pd.Series(generator.choice(np.array(values, object), ROW_COUNT), dtype=dtype)
        has_missing = nullable and generator.random() < 0.5
        return column.mask(generator.random(ROW_COUNT) < 0.2) if has_missing else column

    def encode():
        imputer = SimpleImputer(strategy="most_frequent")
        return make_pipeline(*[imputer][: generator.integers(2)], create_encoder())

    def scale():
        return make_pipeline(SimpleImputer(), StandardScaler())

    yield sample(generator.normal(size=20).round(3), "float64"), scale()
    yield sample(generator.normal(size=20) * 1e-7, "float64"), scale()
    yield sample(range(-5, 2000, 97), "int64"), scale()
    yield sample([1, 2, 30], "int64"), encode()
    yield sample([True, False], "object").infer_objects(), create_encoder()
    yield sample(["red", "Zürich", "a,b", 'say "x"', "None"], "str"), encode()
    yield sample([" left", "right ", "plain"], "str"), encode()
    yield sample(["02116", "00501", "94110"], "str"), encode()
    yield sample(["NA", "DE", "FR"], "str"), encode()
    yield sample(["low", "high"], "object"), encode()
    zone = generator.choice([None, "UTC", "America/New_York", "Asia/Kolkata"])
    unit = str(generator.choice(["ms", "us", "ns"]))
    timestamps = pd.date_range("2024-03-09", periods=20, freq="5h", tz=zone, unit=unit)
    yield sample(list(timestamps), timestamps.dtype), make_pipeline(extract_hour(), scale())


@pytest.mark.parametrize(
    ("seed", "training_format"), list(enumerate([*FORMATS, "scikit-learn"] * 2))
)
def test_predictions_equal_across_formats(tmp_path, training_format, seed):
    generator = np.random.default_rng(seed)
    frame, branches = pd.DataFrame(), []
    for index, (column, transformer) in enumerate(generate_columns(generator)):
        # A model without a recipe cannot tell its time zone, which has a test of its own.
        if training_format != "scikit-learn" or not isinstance(column.dtype, pd.DatetimeTZDtype):
            frame[f"c{index}"] = column
            branches.append((transformer, [f"c{index}"]))
    frame["y"] = generator.normal(size=ROW_COUNT)
    pipeline = make_pipeline(make_column_transformer(*branches, sparse_threshold=0), Ridge())
    if training_format == "scikit-learn":
        table = frame.drop(columns="y")
        model = pipeline.fit(table, frame.y)
    else:
        data = write_format(frame, tmp_path, training_format)
        table = fw.read(data).to_pandas().drop(columns="y")
        model = run_job(fw.fit, pipeline, data, target="y")
    # A few rows show less about their types than the training data did.
    rows = generator.permutation(ROW_COUNT)[: [ROW_COUNT, 2][seed % 2]]
    expected = model.predict(table.iloc[rows])
    for data_format in FORMATS:
        data = write_format(frame.iloc[rows].reset_index(drop=True), tmp_path, data_format)
        np.testing.assert_allclose(run_job(fw.predict, model, data), expected, err_msg=data_format)


@pytest.fixture
def write_text(tmp_path):
    def write(text, name="data.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def create_hourly_frame(zone):
    timestamps = pd.date_range("2024-03-08", periods=96, freq="h", tz=zone)
    return pd.DataFrame({"time": timestamps, "y": timestamps.hour})


@pytest.mark.parametrize("data_format", FORMATS)
def test_timestamps_convert_to_training_zone(tmp_path, data_format):
    frame = create_hourly_frame("America/New_York")
    model = run_job(fw.fit, create_model(extract_hour()), frame, target="y")
    in_tokyo = frame.assign(time=frame.time.dt.tz_convert("Asia/Tokyo"))
    predictions = run_job(fw.predict, model, write_format(in_tokyo, tmp_path, data_format))
    assert predictions == pytest.approx(frame.y, abs=1e-6)


def test_declared_datetime_keeps_training_zone(tmp_path):
    frame = create_hourly_frame("America/New_York")
    model = run_job(fw.fit, create_model(extract_hour()), frame, target="y")
    source = fw.read(write_format(frame, tmp_path, "csv"), dtypes={"time": "datetime"})
    assert run_job(fw.predict, model, source) == pytest.approx(frame.y, abs=1e-6)


@pytest.mark.parametrize("data_format", ["csv", "frame"])
@pytest.mark.parametrize("zones", [(None, "Asia/Tokyo"), ("Asia/Tokyo", None)])
def test_time_zone_on_one_side_only_raises(tmp_path, data_format, zones):
    training_frame, new_frame = map(create_hourly_frame, zones)
    model = run_job(fw.fit, create_model(extract_hour()), training_frame, target="y")
    with pytest.raises(fw.DataError, match=r"'time'.* time zone"):
        run_job(fw.predict, model, write_format(new_frame, tmp_path, data_format))


def test_sklearn_model_requires_time_zone_for_text(tmp_path):
    frame = create_hourly_frame("America/New_York")
    model = create_model(extract_hour()).fit(frame[["time"]], frame.y)
    path = write_format(frame, tmp_path, "csv")
    with pytest.raises(fw.DataError, match=r"dtypes=.*datetime64\[us, <time zone>\]"):
        run_job(fw.predict, model, path)
    source = fw.read(path, dtypes={"time": "datetime64[us, America/New_York]"})
    assert run_job(fw.predict, model, source) == pytest.approx(frame.y, abs=1e-6)


LABEL_COLUMNS = {
    "padded": [" a", " b", " c"],
    "zero-padded": ["007", "010", "123"],
    "percent": ["5%", "10%", "20%"],
    "date": ["2024-01-01", "2024-01-02", "2024-01-03"],
    "pandas missing": ["a", "None", "b"],
}


@pytest.mark.parametrize("values", LABEL_COLUMNS.values(), ids=LABEL_COLUMNS)
@pytest.mark.parametrize(
    "options", [{}, {"dtype": {"x": str}}, {"skipinitialspace": True}], ids=str
)
def test_sklearn_model_matches_training_frame(write_text, values, options):
    path = write_text("y,x\n" + "".join(f"{y},{x}\n" for y, x in enumerate(values)) * 5)
    frame = pd.read_csv(path, **options)
    model = create_model(create_encoder()).fit(frame[["x"]], frame.y)
    assert run_job(fw.predict, model, path) == pytest.approx(frame.y, abs=1e-6)


@pytest.mark.parametrize(
    "estimator",
    [
        create_model(category_encoders.OneHotEncoder()),
        create_model(category_encoders.CatBoostEncoder()),
        create_model(fw.Project(["x"]), create_encoder()),
        HistGradientBoostingRegressor(categorical_features=["x"], min_samples_leaf=1, max_iter=2),
    ],
    ids=["category_encoders", "CatBoost", "Project", "native categories"],
)
def test_other_encoders_provide_labels(write_text, estimator):
    path = write_text("x,n,y\n" + "007,01,1\n010,02,5\n123,01,9\n" * 20)
    frame = pd.read_csv(path, dtype={"x": str})
    model = clone(estimator).fit(frame[["x", "n"]], frame.y)
    assert run_job(fw.predict, model, path) == pytest.approx(model.predict(frame[["x", "n"]]))


def test_sklearn_model_without_names_reads_padded_integers_and_booleans(write_text):
    model = LinearRegression().fit([[1, 0], [2, 1], [3, 0]], [1, 12, 3])
    predictions = run_job(fw.predict, model, write_text("a,b\n007,true\n010,false\n"))
    assert predictions == pytest.approx([17, 10])


@pytest.mark.parametrize("steps", [[], [FunctionTransformer(np.abs)]], ids=["numeric", "opaque"])
def test_sklearn_model_raises_for_percent_sign(write_text, steps):
    model = create_model(*steps).fit(pd.DataFrame({"x": [1, 2]}), [1, 2])
    path = write_text("x\n13%\n20%\n")
    with pytest.raises(fw.DataError, match=r"'13%'.*dtypes="):
        run_job(fw.predict, model, path)
    assert run_job(fw.predict, model, fw.read(path, dtypes={"x": float})) == pytest.approx([13, 20])


def test_opaque_sklearn_model_raises_for_padded_integers(write_text):
    model = create_model(FunctionTransformer(np.abs)).fit(pd.DataFrame({"x": [1, 2]}), [1, 2])
    with pytest.raises(fw.DataError, match=r"'007' is ambiguous.*dtypes="):
        run_job(fw.predict, model, write_text("x\n007\n"))


def test_score_matches_padded_classes_of_sklearn_model(write_text):
    path = write_text("x,y\n" + "0, low\n1, high\n" * 5)
    frame = pd.read_csv(path)
    assert run_job(fw.score, RidgeClassifier().fit(frame[["x"]], frame.y), path, target="y") == 1


@pytest.mark.parametrize("data_format", FORMATS)
def test_integers_regain_zero_padding_of_training(tmp_path, write_text, data_format):
    path = write_text("x,y\n" + "00501,1\n02116,5\n94110,9\n" * 5, "training.csv")
    model = run_job(fw.fit, create_model(create_encoder()), path, target="y")
    data = write_format(pd.DataFrame({"x": [501, 2116, None], "y": 0}), tmp_path, data_format)
    assert run_job(fw.predict, model, data) == pytest.approx([1, 5, 5])


@pytest.mark.parametrize("encoder", [create_encoder(), category_encoders.HashingEncoder()])
def test_integers_raise_where_zero_padding_is_not_recoverable(write_text, encoder):
    path = write_text("x,y\n" + "007,1\n7,5\n" * 5)
    model = run_job(fw.fit, create_model(encoder), path, target="y")
    with pytest.raises(fw.DataError, match=r"'x'.*leading zeros"):
        run_job(fw.predict, model, pd.read_csv(path))


def test_trained_decimal_comma_ignored_in_other_dialects(write_text):
    path = write_text("x;y\n1,25;1,25\n2,5;2,5\n", "training.csv")
    model = run_job(fw.fit, LinearRegression(), path, target="y")
    for data in [
        write_text("x;n\n1,125;1\n"),
        write_text('{"x": 1.125}\n', "data.jsonl"),
        fw.read(write_text("x,n\n1.125,1\n", "point.csv"), decimal="."),
        pd.DataFrame({"x": ["1,125"]}),
    ]:
        assert run_job(fw.predict, model, data) == pytest.approx([1.125])
    for data in [write_text("x,n\n1.125,1\n"), pd.DataFrame({"x": ["1.125"]})]:
        with pytest.raises(fw.DataError, match="column 'x'"):
            run_job(fw.predict, model, data)


def test_prediction_drops_units_like_training(write_text):
    path = write_text("x,y\n13%,13\n20,20\n")
    model = run_job(fw.fit, LinearRegression(), fw.read(path, dtypes={"x": float}), target="y")
    assert run_job(fw.predict, model, path) == pytest.approx([13, 20])


@pytest.mark.parametrize("training_format", ["csv", "frame"])
def test_missing_marker_has_meaning_of_training(tmp_path, training_format):
    frame = pd.DataFrame({"x": [1, 3] * 600 + [-999], "y": [1, 3] * 600 + [2]})
    source = fw.read(write_format(frame, tmp_path, training_format), missing=["-999"])
    model = run_job(fw.fit, SimpleImputer(), source, target="y")
    expected = 2 if training_format == "csv" else -999  # a stored number is never a marker
    for data_format in FORMATS:
        assert (
            run_job(fw.transform, model, write_format(frame, tmp_path, data_format))[-1] == expected
        )


@pytest.mark.parametrize("data_format", [*FORMATS, "iterable"])
@pytest.mark.parametrize("categories", [["low", "mid", "high"], [30, 10, 20]], ids=str)
def test_category_codes_match_training(tmp_path, categories, data_format):
    frame = pd.DataFrame({"x": pd.Categorical(categories, categories, True), "y": [0, 1, 2]})
    model = run_job(fw.fit, create_model(extract_codes()), frame, target="y")
    data = write_format(pd.DataFrame({"x": categories[:0:-1], "y": 0}), tmp_path, data_format)
    assert run_job(fw.predict, model, data) == pytest.approx([2, 1])


def test_prepared_source_category_codes_match_training(tmp_path):
    frame = pd.DataFrame({"x": pd.Categorical([*"cab"], [*"cab"]), "y": [0, 1, 2]})
    model = run_job(fw.fit, create_model(extract_codes()), frame, target="y")
    source = prepare([Scan("rows")], {"rows": pd.DataFrame({"x": [*"bza"]})}, store=tmp_path)
    assert run_job(fw.predict, model, source) == pytest.approx([2, 3, 1])


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_nullable_dtypes_match_training_file(write_text, backend):
    path = write_text("a,b,c,y\n" + "true, x,01,1\n,z,02,5\nfalse,,,9\n" * 5)
    model = run_job(fw.fit, create_model(create_encoder()), path, target="y")
    frame = pd.read_csv(path, dtype_backend=backend)
    assert run_job(fw.predict, model, frame) == pytest.approx([1, 5, 9] * 5)


def test_recipe_of_first_release_is_applied():
    model = create_model(create_encoder()).fit(pd.DataFrame({"x": ["007", "010"]}), [1, 5])
    column = {"dtype": "str", "kind": "text", "spelling": "words", "unit": ""}
    columns = {"options": {"missing": []}, "columns": {"x": column}}
    model.foldwise_recipe_ = {"columns": columns, "features": ["x"]}
    for values in (["007", " 010"], [7, 10]):
        assert run_job(fw.predict, model, pd.DataFrame({"x": values})) == pytest.approx([1, 5])


def test_recipe_is_plain_json():
    frame = pd.DataFrame({"a": pd.Categorical([1, 2]), "b": ["01", "02"], "y": [1, 2]})
    recipe = run_job(fw.fit, create_encoder(), frame, target="y").foldwise_recipe_
    assert json.loads(json.dumps(recipe)) == recipe
