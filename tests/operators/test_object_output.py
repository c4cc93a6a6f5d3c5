"""Numbers that scikit-learn returns as objects reach the next step as objects."""

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.jobs import run_job

import foldwise as fw

FRAME = pd.DataFrame({"color": list("rgb") * 8, "size": [4, 5, 6, 4] * 6})
NEW_ROWS = pd.DataFrame({"color": ["r", "new", "g"], "size": [4, 5, 9]})


def fit_pipeline(**options):
    encoder = OneHotEncoder(sparse_output=False, **options)
    pipeline = make_pipeline(SimpleImputer(strategy="most_frequent"), encoder)
    return run_job(fw.fit, pipeline.set_output(transform="pandas"), FRAME, rows=10), pipeline.fit(
        FRAME
    )


@pytest.mark.filterwarnings("ignore:Found unknown categories")
def test_unknown_category_after_mixed_imputer_is_encoded():
    model, expected = fit_pipeline(drop="first", handle_unknown="ignore")
    actual = run_job(fw.predict, model, NEW_ROWS, method="transform")
    np.testing.assert_array_equal(actual, expected.transform(NEW_ROWS))


def test_unknown_category_after_mixed_imputer_is_named_in_error():
    model, _ = fit_pipeline()
    with pytest.raises(ValueError, match=r"unknown categories.*9"):
        run_job(fw.predict, model, NEW_ROWS.assign(color="r"), method="transform")
