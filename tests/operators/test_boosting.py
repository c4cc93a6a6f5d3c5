import pickle
import stat
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.operators import Case, check_case, check_scores, fit_in_batches, format_case_id
from support.tables import (
    NULLABLE_COLUMNS,
    NUMERIC_COLUMNS,
    TEXT_COLUMNS,
    make_table,
    make_table_subset,
)
from xgboost import XGBClassifier, XGBRegressor, XGBRFRegressor

import foldwise as fw
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import BudgetError
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import create_operator

BASE_PARAMS = {"n_estimators": 4, "n_jobs": 1, "random_state": 3}
LGBM_PARAMS = {**BASE_PARAMS, "verbose": -1}
# With a bin for every value, XGBoost's sketch is exact.
XGB_PARAMS = {**BASE_PARAMS, "max_bin": 1024}


def compute_gradients(y, scores):
    return scores - y, np.ones_like(scores)


def make_encoded_pipeline(step, sparse_threshold=1.0):
    columns = make_column_transformer(
        (OneHotEncoder(), TEXT_COLUMNS), remainder="passthrough", sparse_threshold=sparse_threshold
    )
    return make_pipeline(columns, step)


CASES = [
    Case(LGBMClassifier(**LGBM_PARAMS), NUMERIC_COLUMNS + NULLABLE_COLUMNS, "label"),
    Case(
        LGBMClassifier(class_weight="balanced", **LGBM_PARAMS),
        NUMERIC_COLUMNS,
        "colour",
        weighted=True,
    ),
    Case(
        LGBMClassifier(class_weight={"yes": 3}, subsample_for_bin=150, **LGBM_PARAMS),
        NUMERIC_COLUMNS,
        "binary",
    ),
    Case(
        LGBMRegressor(objective="poisson", subsample=0.7, subsample_freq=1, **LGBM_PARAMS),
        NULLABLE_COLUMNS,
        "count",
    ),
    Case(
        LGBMRegressor(objective=compute_gradients, min_child_samples=3, **LGBM_PARAMS),
        NUMERIC_COLUMNS,
        "amount",
    ),
    Case(
        make_encoded_pipeline(LGBMRegressor(**LGBM_PARAMS)),
        NUMERIC_COLUMNS + TEXT_COLUMNS,
        "amount",
        weighted=True,
    ),
    Case(
        make_encoded_pipeline(LGBMClassifier(**LGBM_PARAMS), 0),
        NUMERIC_COLUMNS + TEXT_COLUMNS,
        "binary",
    ),
    Case(
        XGBRegressor(**XGB_PARAMS),
        NUMERIC_COLUMNS + NULLABLE_COLUMNS,
        "amount",
        weighted=True,
        tolerance=1e-5,
    ),
    Case(
        XGBRegressor(objective=compute_gradients, **XGB_PARAMS),
        NUMERIC_COLUMNS,
        "amount",
        tolerance=1e-5,
    ),
    Case(
        XGBRegressor(missing=3, **XGB_PARAMS),
        ["count", "late"],
        ["amount", "normal"],
        tolerance=1e-5,
    ),
    Case(XGBRFRegressor(subsample=1, **XGB_PARAMS), NUMERIC_COLUMNS, "amount", tolerance=1e-5),
    Case(
        make_encoded_pipeline(XGBRegressor(**XGB_PARAMS)),
        NUMERIC_COLUMNS + TEXT_COLUMNS,
        "amount",
        tolerance=1e-5,
    ),
]


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_operator_matches_library(case):
    check_case(case)


def make_labeled_frame(classes):
    frame = make_table_subset(NUMERIC_COLUMNS + TEXT_COLUMNS).astype(
        dict.fromkeys(TEXT_COLUMNS, "category")
    )
    return frame.assign(y=pd.qcut(make_table().amount, classes, labels=False)).sort_values("y")


CLASSIFIERS = [
    XGBClassifier(enable_categorical=True, **XGB_PARAMS),
    LGBMClassifier(min_data_per_group=5, **LGBM_PARAMS),
]


@pytest.mark.parametrize("model", CLASSIFIERS, ids=["xgboost", "lightgbm"])
@pytest.mark.parametrize("classes", [2, 4])
def test_categorical_columns_in_sorted_table(model, classes):
    frame = make_labeled_frame(classes)
    frame["colour"] = frame.colour.cat.reorder_categories(["red", "amber", "green", "blue"])
    fw.check_operator(model, frame, target="y", batch_counts=[5], tolerance=1e-5)


@pytest.mark.parametrize("model", CLASSIFIERS, ids=["xgboost", "lightgbm"])
def test_categories_differing_between_files(model, tmp_path):
    frame = make_labeled_frame(3)
    for index in range(4):
        frame[100 * index :][:100].to_csv(tmp_path / f"{index}.csv", index=False)
    fitted = fit_in_batches(
        model,
        fw.read(tmp_path, dtypes=dict.fromkeys(TEXT_COLUMNS, "category"), batch_rows=90),
        "y",
        None,
    )
    X, expected = frame.drop(columns="y"), clone(model)
    expected.fit(X, frame.y)
    np.testing.assert_allclose(fitted.predict_proba(X), expected.predict_proba(X), atol=1e-5)
    assert fitted.get_params().keys() == expected.get_params().keys()
    assert b"foldwise." not in pickle.dumps(fitted)


@pytest.mark.parametrize("model", [XGBClassifier(**BASE_PARAMS), LGBMClassifier(**LGBM_PARAMS)])
def test_string_column_raises_library_error(model):
    with pytest.raises(ValueError, match="colour"):
        fit_in_batches(model, make_labeled_frame(2).astype(dict.fromkeys(TEXT_COLUMNS, "str")), "y")


def test_xgboost_rejects_string_labels():
    with pytest.raises(ValueError, match="Invalid classes"):
        fit_in_batches(
            XGBClassifier(**BASE_PARAMS), make_table_subset(NUMERIC_COLUMNS, "label"), "label"
        )


@pytest.mark.parametrize("model", [XGBClassifier(), LGBMClassifier()])
def test_oversized_gradients_raise_before_training(model):
    frame = pd.DataFrame({"x": 0.0, "y": np.arange(400_000) % 4_000})
    with pytest.raises(BudgetError, match="each of 4000 classes of all 400,000 rows"):
        fit_in_batches(model, frame, "y", None, memory="8GB")


def test_gradients_can_use_extra_memory():
    y = Table.from_pandas(pd.Series([0, 1, 2]))
    context = FitContext(Batch(Table.from_array(np.ones((3, 41))), np.arange(3), y), 535_000_000)
    operator = create_operator(LGBMClassifier())
    operator.check_memory(replace(context, extra_memory=130_000_000), 4_900_000, 3)
    with pytest.raises(BudgetError, match="each of 3 or more classes"):
        operator.check_memory(context, 4_900_000)


def test_lightgbm_sample_estimate_omits_zeros():
    y, operator = Table.from_pandas(pd.Series([0, 1, 0])), create_operator(LGBMClassifier())
    one_hot, dense = (
        FitContext(Batch(Table.from_array(X), np.arange(3), y), 500_000_000)
        for X in (np.eye(3, 360), np.ones((3, 360)))
    )
    operator.check_memory(one_hot, 200_000)
    with pytest.raises(BudgetError, match="its bins and buffers"):
        operator.check_memory(dense, 200_000)


def test_lightgbm_sample_beyond_estimate_raises(monkeypatch):
    monkeypatch.setattr("foldwise.monoids.operators.lightgbm._SAMPLE_COPY_BYTES", 10**10)
    with pytest.raises(BudgetError, match="have filled memory="):
        fit_in_batches(LGBMClassifier(), make_table_subset(NUMERIC_COLUMNS, "label"), "label")


@pytest.mark.parametrize("is_failing", [False, True])
def test_page_files_private_and_removed(is_failing, tmp_path):
    def check_page_mode(y, scores):
        [page] = tmp_path.glob("_foldwise/scratch/*/*/pages*")
        assert stat.S_IMODE(page.parent.stat().st_mode) == 0o700
        if is_failing:
            raise ArithmeticError
        return compute_gradients(y, scores)

    model = XGBRegressor(objective=check_page_mode, **BASE_PARAMS)
    with pytest.raises(ArithmeticError) if is_failing else nullcontext():
        fit_in_batches(
            model, make_table_subset(NUMERIC_COLUMNS, "amount"), "amount", store=tmp_path
        )
    assert not any(tmp_path.rglob("pages*"))


@pytest.mark.parametrize(
    "model", [XGBRegressor(tree_method="exact"), LGBMRegressor(linear_tree=True)]
)
def test_unsupported_parameters_fall_back_to_memory(model):
    assert create_operator(model).fidelity == "in-memory"


@pytest.mark.parametrize("model", CLASSIFIERS, ids=["xgboost", "lightgbm"])
def test_cross_validation_matches_sklearn(model):
    check_scores(model, make_labeled_frame(3), "y", rtol=1e-5, scoring="neg_log_loss")
