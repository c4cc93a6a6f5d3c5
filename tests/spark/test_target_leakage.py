"""The check for target leakage on a prepared Spark DataFrame."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from support.jobs import run_job

import foldwise as fw
from foldwise.relational import Aggregate, GroupBy, Join, Scan, col, prepare

ROWS = np.arange(40)
FRAME = pd.DataFrame({"x": np.sin(ROWS), "y": np.where(ROWS % 9, np.cos(ROWS), np.nan)})


def test_aggregate_of_target_raises(spark):
    means = [Scan("days"), GroupBy("shop"), Aggregate({"mean": col("y").mean()})]
    days = spark.createDataFrame(FRAME.assign(shop=ROWS % 3))
    data = prepare(Join(means, on="shop"), {"days": days})
    with pytest.raises(fw.FoldwiseError, match="TargetEncoder"):
        run_job(fw.cross_val_score, Ridge(), data, target="y")
