"""The default pipelines of trees train out of core on every kind of column."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.preprocessing import OrdinalEncoder
from support.jobs import call_without_warnings, run_job

import foldwise as fw

ROWS = np.arange(900)
FRAME = pd.DataFrame(
    {
        "number": np.where(ROWS % 11, ROWS % 13, np.nan),
        "nullable": pd.array(np.where(ROWS % 5, ROWS % 3, None), "Int64"),
        "city": pd.Series(ROWS % 300).astype(str).radd("c").mask(ROWS % 17 == 0),
        "level": pd.Categorical(ROWS % 4),
        "day": pd.Series(pd.to_datetime(ROWS % 40, unit="D")).mask(ROWS % 19 == 0),
        "note": [f"row number {row} of many" for row in ROWS],
    }
)


@pytest.mark.parametrize(
    ("model", "size", "y"),
    [
        ("boosting", {"model__max_iter": 3}, np.where(FRAME.number > 6, "high", "low")),
        (
            "forest",
            {"model__n_estimators": 2, "model__max_features": None},
            FRAME.number.fillna(0.5),
        ),
    ],
)
def test_tree_pipeline_trains_out_of_core(model, size, y):
    data = FRAME.assign(y=y)
    pipeline = fw.default_pipeline(data, target="y", model=model).set_params(**size)
    actual = run_job(fw.fit, pipeline, data, target="y", rows=500, collect=False)
    expected = call_without_warnings(clone(pipeline).fit, FRAME, y)
    new_rows = FRAME.assign(city="unseen")
    assert actual.score(new_rows, y) == pytest.approx(expected.score(new_rows, y), abs=0.01)
    assert actual.score(new_rows, y) > 0.95


@pytest.mark.parametrize("values", [[1, 2], [1, 2, None], [0.5, 1], [True, False], [True, None]])
def test_encoder_keeps_dtype_of_numeric_categories(values):
    frame = pd.DataFrame({"level": pd.Categorical(values)})
    actual, expected = run_job(fw.fit, OrdinalEncoder(), frame), OrdinalEncoder().fit(frame)
    assert actual.categories_[0].dtype == expected.categories_[0].dtype
    np.testing.assert_array_equal(actual.transform(frame), expected.transform(frame))


def test_unknown_model_raises():
    with pytest.raises(fw.FoldwiseError, match="model='trees' is not one of 'linear', "):
        fw.default_pipeline(FRAME, target="number", model="trees")
