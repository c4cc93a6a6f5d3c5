"""Nested fits and the evaluation jobs give the same results on both backends."""

import numpy as np
import pandas as pd
from sklearn.ensemble import StackingRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.jobs import run_job
from support.tables import NUMERIC_COLUMNS, make_table_subset

import foldwise as fw

FRAME = make_table_subset(NUMERIC_COLUMNS[:2], "amount")
X = FRAME.drop(columns="amount")


def run_on_both(job, model, data=FRAME, **options):
    options |= {"target": "amount", "collect": False}
    source = fw.read(data, batch_rows=250) if data is FRAME else data
    return [run_job(job, model, source, backend=name, **options) for name in ("spark", "pandas")]


def test_nested_fit(spark):
    model = make_pipeline(StandardScaler(), StackingRegressor([("ridge", Ridge())], Ridge(), cv=2))
    np.testing.assert_array_equal(*(fitted.predict(X) for fitted in run_on_both(fw.fit, model)))


def test_evaluation_jobs(spark, tmp_path):
    FRAME.to_parquet(path := tmp_path / "data.parquet")
    model, (_, test) = Ridge().fit(X, FRAME.amount), fw.train_test_split(path)
    pd.testing.assert_frame_equal(*(item.scores for item in run_on_both(fw.evaluate, model, test)))
    results = run_on_both(fw.permutation_importance, model, n_repeats=1, random_state=0)
    np.testing.assert_array_equal(*(result.importances for result in results))
    curves = run_on_both(fw.learning_curve, Ridge(), train_sizes=[0.5], cv=2)
    np.testing.assert_array_equal(*(curve[2] for curve in curves))
    actual, expected = run_on_both(fw.cross_val_predict, Ridge(), cv=2)
    np.testing.assert_array_equal(actual.toPandas().prediction, expected)


def test_split_of_data_frame_separates_equal_rows_in_any_order(spark):
    rows = pd.DataFrame({"a.b": np.arange(400) % 2})
    train, _ = fw.train_test_split(spark.createDataFrame(rows))
    _, test = fw.train_test_split(spark.createDataFrame(rows[::-1]))
    train_counts, test_counts = (side.to_pandas()["a.b"].value_counts() for side in (train, test))
    assert (train_counts + test_counts).tolist() == [200, 200]
    assert test_counts.between(30, 70).all()
