"""Results of `predict` and `transform` on a frame, which are written to a preallocated buffer."""

import category_encoders as ce
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    PolynomialFeatures,
    StandardScaler,
)
from support.jobs import run_job

import foldwise as fw

FRAME = pd.DataFrame({"x": np.arange(10.0), "n": np.arange(10), "word": list("ababababcc")})
NUMBERS = FRAME[["x", "n"]]


@pytest.mark.parametrize("rows", [3, 10])
def test_output_shares_no_memory_with_input(rows):
    frame = FRAME.copy()
    output = run_job(fw.transform, FunctionTransformer().fit(frame), frame, rows=rows)
    pd.testing.assert_frame_equal(output, FRAME)
    output.loc[0] = -1.0, -1, "changed"
    pd.testing.assert_frame_equal(frame, FRAME)


def test_predict_returns_writable_array():
    model = Ridge().fit(NUMBERS, FRAME.x)
    predictions = run_job(fw.predict, model, NUMBERS, rows=3)
    np.testing.assert_allclose(predictions, model.predict(NUMBERS))
    assert predictions.flags.writeable


def test_late_batch_changes_output_dtype():
    encoder = ce.OrdinalEncoder(handle_unknown="return_nan").fit(FRAME[:8])
    output = run_job(fw.transform, encoder, FRAME, rows=2)
    pd.testing.assert_frame_equal(output, encoder.transform(FRAME))


def test_output_above_budget_raises_after_first_batch():
    tall = np.broadcast_to(np.ones(40), (5_000_000, 40))
    with pytest.raises(fw.FoldwiseError, match=r"takes 34.4 GB.*output="):
        run_job(fw.transform, PolynomialFeatures().fit(tall[:1]), tall, rows=100, memory="8GB")


@pytest.mark.parametrize("wrap", [np.asarray, lambda array: pd.DataFrame(array, copy=False)])
def test_input_mutation_invalidates_cached_result(wrap, tmp_path):
    array, job = np.ones((3000, 3)), {"orchestrate": False, "store": tmp_path}
    for value in (1, 3001):
        array[-1, -1] = value
        assert fw.fit(StandardScaler(), wrap(array), **job).mean_[-1] == array[:, -1].mean()


@pytest.mark.parametrize("priority", ["resource-aware", "step", "batch"])
@pytest.mark.parametrize("name", ["out.parquet", "out.csv"])
def test_output_file_preserves_batch_order(tmp_path, priority, name):
    frame = pd.DataFrame({"x": np.arange(300.0), "n": np.arange(300)})
    model, output = StandardScaler().fit(frame), tmp_path / name
    run_job(fw.transform, model, frame, rows=7, output=output, priority=priority)
    np.testing.assert_allclose(fw.read(output).to_pandas(), model.transform(frame))


@pytest.mark.parametrize(
    "output", ["{}/data.csv", "file://{}/data.csv", "{}/link.csv", "~/data.csv"]
)
def test_output_equal_to_input_is_rejected(tmp_path, monkeypatch, output):
    monkeypatch.setenv("HOME", str(tmp_path))
    NUMBERS.to_csv(data := tmp_path / "data.csv", index=False)
    (tmp_path / "link.csv").symlink_to(data)
    with pytest.raises(fw.DataError, match="would replace the data"):
        run_job(fw.predict, Ridge().fit(NUMBERS, FRAME.x), data, output=output.format(tmp_path))
    pd.testing.assert_frame_equal(pd.read_csv(data), NUMBERS)


def test_empty_input_error_names_no_step():
    model = make_pipeline(make_column_transformer((StandardScaler(), ["x"])), Ridge())
    with pytest.raises(fw.DataError, match=r"^(?!Step).*has no rows.* to use"):
        run_job(fw.predict, model.fit(NUMBERS, FRAME.n), NUMBERS[:0])


def test_keep_column_colliding_with_output_raises(tmp_path):
    with pytest.raises(fw.FoldwiseError, match="already has a column 'x'"):
        run_job(
            fw.transform,
            StandardScaler().fit(NUMBERS),
            NUMBERS,
            keep=["x"],
            output=tmp_path / "a.jsonl",
        )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("training_dtype", "input_dtype"), [(bool, int), (int, bool), (bool, float)]
)
def test_booleans_match_numeric_categories(training_dtype, input_dtype):
    flags = pd.DataFrame({"flag": [True, False, True]})
    model = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(
        flags.astype(training_dtype)
    )
    expected = model.transform(flags.astype(input_dtype))
    assert expected.sum() == 3
    np.testing.assert_array_equal(run_job(fw.transform, model, flags.astype(input_dtype)), expected)
