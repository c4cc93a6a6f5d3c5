import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.jobs import run_job

import foldwise as fw


@pytest.mark.usefixtures("spark")
def test_executors_detect_dependence_in_rare_group():
    def center_rare_group(X):
        return (X[["x"]] - X.x[X.group == 1].mean()).where(X.group == 1, 0)

    X = pd.DataFrame({"x": np.arange(400.0) ** 2, "group": 1 * (np.arange(400) % 200 == 150)})
    pipeline, y = make_pipeline(FunctionTransformer(center_rare_group), Ridge()), X.x.rename("y")
    model = run_job(fw.fit, pipeline, (X, y), rows=200, backend="spark")
    predictions = run_job(fw.predict, model, X, rows=200, backend="spark").toArrow()["prediction"]
    np.testing.assert_allclose(predictions, pipeline.fit(X, y).predict(X))
