"""The pass counts that `explain` reports."""

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.jobs import run_job

import foldwise as fw


@pytest.mark.parametrize(("collect", "label", "total"), [(False, "3 to 4", 4), (True, "1", 2)])
def test_xgboost_passes_count_toward_total(collect, label, total):
    xgboost = pytest.importorskip("xgboost")
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=["a", "b", "y"])
    pipeline = make_pipeline(StandardScaler(), xgboost.XGBRegressor(n_estimators=2))
    explanation = run_job(fw.explain, pipeline, frame, target="y", collect=collect)
    assert [step.passes for step in explanation.steps] == ["1", label]
    assert explanation.passes == total
