"""A type that is inferred from text holds for the whole column, or is an error with a remedy."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.formats import write_format
from support.jobs import run_job

import foldwise as fw

ROWS_BEYOND_SAMPLE = 3000
PADDING = "p" * 800


@pytest.fixture
def write_csv(tmp_path):
    def write(delimiter=",", **columns):
        path = tmp_path / "data.csv"
        pd.DataFrame(columns).assign(padding=PADDING).to_csv(path, sep=delimiter, index=False)
        return path

    return write


def read_values(path, name="x", **options):
    return fw.read(path, **options).to_pandas()[name].tolist()


@pytest.mark.parametrize(
    "prefix",
    [
        [],
        ["7"] * ROWS_BEYOND_SAMPLE,
        ["7", ""] * (ROWS_BEYOND_SAMPLE // 2),
        [""] * ROWS_BEYOND_SAMPLE,
    ],
    ids=["in sample", "after integers", "after integers and missing", "after missing"],
)
def test_bare_exponent_raises_with_working_remedies(write_csv, prefix):
    path = write_csv(x=[*prefix, "1E5", "10E4"])
    with pytest.raises(fw.DataError, match=r"'1E5' may be a code.*dtypes="):
        read_values(path)
    assert read_values(path, dtypes={"x": "str"})[-2:] == ["1E5", "10E4"]
    assert read_values(path, dtypes={"x": "float64"})[-2:] == [1e5, 1e5]


@pytest.mark.parametrize("values", [["1E5", "2D3", "4E1", "7B2"], ["01E5", "12E3"]])
def test_exponent_among_codes_is_text(write_csv, values):
    assert read_values(write_csv(x=values * 5)) == values * 5


@pytest.mark.parametrize("values", [["1e+05", "2"], ["1E5", "2.5"], ["1.0E5", "2"]])
def test_exponent_with_sign_or_fraction_is_number(write_csv, values):
    assert read_values(write_csv(x=values)) == list(map(float, values))


@pytest.mark.parametrize(
    ("delimiter", "other", "prefix_length"),
    [
        (",", "1", ROWS_BEYOND_SAMPLE),
        (",", "1.5", 0),
        (",", "1.125", 0),
        ("\t", "1", 0),
        (";", "1.5", 0),
    ],
)
def test_integer_pairs_raise_with_working_remedies(write_csv, delimiter, other, prefix_length):
    path = write_csv(delimiter, x=["5"] * prefix_length + ["1,10", "1,1"], other=other)
    with pytest.raises(fw.DataError, match=r"'x': '1,10' may be a list.*dtypes="):
        read_values(path)
    assert read_values(path, dtypes={"x": "str"})[-2:] == ["1,10", "1,1"]
    assert read_values(path, "other", dtypes={"x": "str"})[0] == float(other)


@pytest.mark.parametrize(("delimiter", "other"), [(";", "1"), (",", "0,05"), ("\t", "-2,5")])
def test_unambiguous_decimal_comma_reads_as_number(write_csv, delimiter, other):
    assert read_values(write_csv(delimiter, x=["1,5", "2,25"], other=other)) == [1.5, 2.25]


@pytest.mark.parametrize("labels", [["2002/03", "see note"], ["2002/03", "2003/04", "estimate"]])
@pytest.mark.parametrize("repeat_count", [5, 40])
def test_numbers_with_many_labels_read_as_text(write_csv, labels, repeat_count):
    values = [*map(str, range(1900, 2020)), *labels * repeat_count]
    assert read_values(write_csv(x=values)) == values


@pytest.mark.parametrize("words", [["oops", "n.d."], ["unknown"] * 40])
def test_numbers_with_rare_words_or_one_marker_raise(write_csv, words):
    path = write_csv(x=[*range(1900, 2020), *words])
    with pytest.raises(fw.DataError, match=rf"missing=\['{words[0]}'\]"):
        read_values(path)
    assert np.isnan(read_values(path, missing=words)[-1])


def test_totals_row_error_suggests_only_skipping(write_csv):
    path = write_csv(x=[*range(30), "Total"])
    with pytest.raises(fw.DataError, match=r"; pass skip_rows_with=\['Total'\] if [a-z ]+\.$"):
        read_values(path)
    assert read_values(path, skip_rows_with=["Total"]) == list(range(30))


@pytest.mark.parametrize(
    ("data_format", "dtype"),
    [
        ("csv", "boolean"),
        ("jsonl", "boolean"),
        ("parquet", "object"),
        ("frame", "boolean"),
        ("iterable", "object"),
    ],
)
def test_boolean_target_with_missing_values_fits_labeled_rows(tmp_path, data_format, dtype):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"x": generator.normal(size=400)})
    frame["y"] = (frame.x + generator.normal(size=400) > 0).astype(dtype)
    frame.loc[[*range(100, 200), 350], "y"] = None  # one batch has no label, two have all
    labeled = frame.dropna()
    estimator = LogisticRegression(tol=1e-10)
    model = run_job(
        fw.fit, estimator, write_format(frame, tmp_path, data_format), rows=100, target="y"
    )
    estimator.fit(labeled[["x"]], labeled.y.astype(bool))
    np.testing.assert_array_equal(model.classes_, estimator.classes_, strict=True)
    np.testing.assert_allclose(model.coef_, estimator.coef_, rtol=1e-5)
    accuracy = run_job(fw.score, model, write_format(frame, tmp_path, data_format), target="y")
    assert accuracy == pytest.approx(estimator.score(labeled[["x"]], labeled.y.astype(bool)))


def extract_codes(X):
    return X[["grade"]].apply(lambda column: column.cat.codes)


@pytest.mark.parametrize("data_format", ["csv", "jsonl", "frame", "iterable"])
def test_declared_category_has_same_codes_in_every_batch(tmp_path, data_format):
    grades = ["b", "d"] * (ROWS_BEYOND_SAMPLE // 2) + ["a", "d"] * 50 + ["c"] * 100
    frame = pd.DataFrame({"grade": grades, "padding": PADDING})
    frame["y"] = frame.grade.astype("category").cat.codes * 10.0
    data = write_format(frame, tmp_path, data_format)
    source = fw.read(data, dtypes={"grade": "category"}, batch_rows=1000)
    pipeline = make_pipeline(FunctionTransformer(extract_codes), LinearRegression())
    model = run_job(fw.fit, pipeline, source, target="y")
    assert (model[-1].intercept_, model[-1].coef_[0]) == pytest.approx((0, 10), abs=1e-8)
    new_rows = pd.DataFrame({"grade": ["d", "aa", "c"], "padding": PADDING})
    for dtypes in ({}, {"grade": "category"}):
        source = fw.read(write_format(new_rows, tmp_path, data_format), dtypes=dtypes)
        assert run_job(fw.predict, model, source) == pytest.approx([30, 40, 20])


def test_iterable_of_categorical_frames_has_one_set_of_categories():
    parts = [["b", "c"], ["a", "b"], ["c", "d"]]
    source = fw.read(pd.DataFrame({"grade": pd.Categorical(part)}) for part in parts)
    column = source.to_pandas().grade
    assert column.tolist() == [*"bcabcd"] and sorted(column.cat.categories) == [*"abcd"]
    for partition in source.iter_partitions():
        categories = partition.read(["grade"]).to_pandas().grade.cat.categories
        assert categories.equals(column.cat.categories)
