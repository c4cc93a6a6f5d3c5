"""Train one tree workload with either library, and print its result as JSON."""

import json
import os
import sys

import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

library, workload, encoding, path, test_path = sys.argv[1:]
ROUNDS, LEAF_COUNTS, FOLD_COUNT = [20, 40, 60], [15, 31], 3


def build_model():
    """Return the estimator, and its grid if the workload is a search."""
    if workload.startswith("forest"):
        leaf_rows = 500 if workload == "forest-500" else 50
        return RandomForestClassifier(
            20, min_samples_leaf=leaf_rows, n_jobs=2, random_state=0
        ), None
    if workload == "search-lightgbm":
        from lightgbm import LGBMClassifier

        model = LGBMClassifier(random_state=0, verbose=-1)
        return model, {"model__n_estimators": ROUNDS, "model__num_leaves": LEAF_COUNTS}
    grid = {"model__max_iter": ROUNDS, "model__max_leaf_nodes": LEAF_COUNTS}
    return HistGradientBoostingClassifier(random_state=0), grid if "search" in workload else None


encoder = {
    "ordinal": OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    "one-hot": OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype="uint8"),
}[encoding]
text = make_column_selector(dtype_exclude="number")
model, grid = build_model()
columns = make_column_transformer((encoder, text), remainder="passthrough")
pipeline = Pipeline([("columns", columns), ("model", model)])
search_options = {"cv": FOLD_COUNT, "refit": False, "scoring": "neg_log_loss"}

if library == "sklearn":
    X = pd.read_csv(path, engine="pyarrow")
    y = X.pop("label")
    # Boosting uses both cores by itself.
    fitted = (GridSearchCV(pipeline, grid, **search_options) if grid else pipeline).fit(X, y)
else:
    import foldwise as fw

    options = {"target": "label", "memory": "1GB", "store": os.environ["STORE"]}
    if grid:
        fitted = fw.search(pipeline, grid, path, **search_options, **options)
    else:
        fitted = fw.fit(pipeline, path, **options)

if grid:
    print(json.dumps([fitted.best_params_, fitted.best_score_]))
else:
    test = pd.read_csv(test_path)
    print(json.dumps([fitted.score(test.drop(columns="label"), test.label)]))
