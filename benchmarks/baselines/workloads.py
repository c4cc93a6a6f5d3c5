"""The scikit-learn pipelines that every library runs. Each script prints its result as JSON."""

import json
import os

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, OrdinalEncoder, StandardScaler

TARGET = "label"
# Lale cannot find the most frequent value by batches.
CONSTANT_FILL = {"strategy": "constant", "fill_value": "missing"}
ONE_EPOCH = {"max_iter": 1, "tol": None, "shuffle": False, "random_state": 0}


def read_column_names(path):
    """Return the names of the numeric features and of the text features."""
    with open(os.path.join(path, "00.csv") if os.path.isdir(path) else path) as file:
        names = [name.strip('"') for name in file.readline().strip().split(",")]
    text = [name for name in names if name.startswith(("protocol", "service", "flag", "user"))]
    return [name for name in names if name not in (*text, TARGET)], text


def build_pipeline(workload, path):
    numbers, text = read_column_names(path)
    if workload in ("fit", "fit-all", "xgboost", "lightgbm"):
        scale, encode = "passthrough", OrdinalEncoder()
    elif workload == "cv-fit":
        scale = "passthrough"
        encode = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
    else:
        # On the large tables, scikit-learn's two workers fit in 24 GB only with small codes.
        dtype = np.uint8 if workload in ("cv", "cv-logistic") else np.float64
        scale, encode = StandardScaler(), OneHotEncoder(handle_unknown="ignore", dtype=dtype)
    branches = [
        ("numbers", Pipeline([("impute", SimpleImputer()), ("scale", scale)]), numbers),
        (
            "text",
            Pipeline([("impute", SimpleImputer(**CONSTANT_FILL)), ("encode", encode)]),
            text,
        ),
    ]
    select = SelectKBest(k=10) if workload in ("fit", "cv-fit") else "passthrough"
    return Pipeline(
        [
            ("columns", ColumnTransformer(branches)),
            ("select", select),
            ("model", _build_model(workload)),
        ]
    )


def build_grid():
    return {
        "columns__numbers__scale": [StandardScaler(), MinMaxScaler()],
        "model__alpha": np.logspace(0, 5.5, 12),
    }


def _build_model(workload):
    if workload == "xgboost":
        from xgboost import XGBClassifier

        return XGBClassifier(n_estimators=20, random_state=0)
    if workload == "lightgbm":
        from lightgbm import LGBMClassifier

        return LGBMClassifier(n_estimators=20, random_state=0, verbose=-1)
    if workload in ("fit", "fit-all", "cv-fit", "cv-sgd"):
        return SGDClassifier(**ONE_EPOCH)
    return LogisticRegression() if workload == "cv-logistic" else RidgeClassifier(copy_X=False)


def print_result(result):
    print(json.dumps(np.ravel(result).tolist()))
