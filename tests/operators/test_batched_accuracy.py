"""The paper's RQ4: batching does not change the accuracy on the ten data sets of its Table 6."""

import pandas as pd
import pytest
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import ShuffleSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from support.datasets import get_dataset_path
from support.jobs import call_without_warnings, run_job

import foldwise as fw


@pytest.mark.parametrize("index", range(10))
@pytest.mark.usefixtures("one_worker")
def test_batched_accuracy_equals_in_memory_accuracy(index):
    name = pd.read_csv(get_dataset_path("corpus", "index.csv")).query("table6").name.iloc[index]
    frame = pd.read_parquet(get_dataset_path("corpus", f"{name}.parquet"))
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    columns = make_column_transformer(
        (SimpleImputer(), make_column_selector(dtype_include="number")),
        remainder=make_pipeline(SimpleImputer(strategy="most_frequent"), encoder),
    )
    pipeline = make_pipeline(columns, SelectKBest(), RandomForestClassifier(10, random_state=0))
    cv = ShuffleSplit(2, test_size=0.2, random_state=0)
    expected = call_without_warnings(
        cross_val_score, pipeline, frame.drop(columns="target"), frame.target, cv=cv
    )
    batched = call_without_warnings(
        run_job, fw.cross_val_score, pipeline, frame, target="target", cv=cv, rows=len(frame) // 3
    )
    assert batched.tolist() == expected.tolist()
