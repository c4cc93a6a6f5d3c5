"""R2 from relational steps alone, as in the paper's Figure 20. Pass `spark` to run it there."""

import sys

import numpy as np
import pandas as pd
from sklearn.metrics import r2_score

import foldwise as fw
from foldwise.relational import Aggregate, ConcatFeatures, Map, Scan, col, nth, prepare

y, p = col("y"), col("p")
steps = [
    ConcatFeatures([Scan("y_true"), Map({"y": nth(0)})], [Scan("y_pred"), Map({"p": nth(0)})]),
    Map({"y": y, "p": p, "y2": y * y, "e2": (y - p) * (y - p)}),
    Aggregate({"n": y.count(), "y": y.sum(), "y2": col("y2").sum(), "e2": col("e2").sum()}),
]


def r2(y_true, y_pred, backend="pandas"):
    tables = {"y_true": pd.DataFrame(y_true), "y_pred": pd.DataFrame(y_pred)}
    sums = fw.read(prepare(steps, tables, backend=backend)).to_pandas().iloc[0]
    return 1 - sums.e2 / (sums.y2 - sums.y**2 / sums.n)


if __name__ == "__main__":
    truth, noise = np.random.default_rng(0).normal(size=(2, 10_000))
    print("relational steps:", r2(truth, truth + noise / 2, *sys.argv[1:]))
    print("scikit-learn:    ", r2_score(truth, truth + noise / 2))
