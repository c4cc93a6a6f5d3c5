"""Object columns that contain both numbers and strings."""

import category_encoders as ce
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler
from support.jobs import run_job

import foldwise as fw

# In batches of four: only numbers, only text, and both.
VALUES = [1.5, 2, 1.5, np.nan, "a", "2", "a", np.nan, "c", 1.5, 2.0, "a"]
X, Y = pd.DataFrame({"size": pd.Series(VALUES, dtype=object)}), np.arange(12) % 2


@pytest.mark.parametrize(
    "estimator",
    [
        SimpleImputer(strategy="most_frequent"),
        MissingIndicator(),
        ce.OneHotEncoder(),
        ce.CountEncoder(),
        ce.TargetEncoder(),
        make_pipeline(SimpleImputer(strategy="constant"), ce.CatBoostEncoder(), StandardScaler()),
    ],
)
def test_operator_matches_library(estimator):
    fitted = run_job(fw.fit, estimator, (X, Y), rows=4)
    expected = clone(estimator).fit(X, Y).transform(X)
    output = run_job(fw.transform, fitted, X, rows=4)
    pd.testing.assert_frame_equal(pd.DataFrame(output), pd.DataFrame(expected))


@pytest.mark.parametrize("rows", [4, 12])
def test_sorting_mixed_types_error_names_column(rows):
    with pytest.raises(fw.FoldwiseError, match="Column 'size' mixes float and int and str"):
        run_job(fw.fit, OrdinalEncoder(), X, rows=rows)
