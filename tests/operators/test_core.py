import numpy as np
import pandas as pd
import pytest
from sklearn import feature_selection as selection
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Perceptron, Ridge, RidgeClassifier, SGDClassifier, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
)
from support.jobs import FEATURES, ONE_EPOCH
from support.operators import (
    Case,
    check_case,
    fit_in_batches,
    format_case_id,
    make_one_hot_pipeline,
)
from support.tables import NULLABLE_COLUMNS, NUMERIC_COLUMNS, TEXT_COLUMNS, make_table_subset

import foldwise as fw

COLORS = [["red", "green", "blue"]]


def make_sparse_pipeline(step):
    columns = make_column_transformer(
        (OneHotEncoder(), TEXT_COLUMNS), (StandardScaler(), NUMERIC_COLUMNS[:2])
    )
    return make_pipeline(columns, step)


CASES = [
    Case(SimpleImputer(), NUMERIC_COLUMNS + NULLABLE_COLUMNS),
    Case(SimpleImputer(add_indicator=True), NUMERIC_COLUMNS + NULLABLE_COLUMNS),
    Case(SimpleImputer(missing_values=3), ["count", "normal"]),
    Case(SimpleImputer(strategy="most_frequent"), NUMERIC_COLUMNS + NULLABLE_COLUMNS),
    Case(SimpleImputer(strategy="most_frequent", missing_values=2), ["count"]),
    Case(SimpleImputer(strategy="most_frequent", add_indicator=True), FEATURES),
    Case(SimpleImputer(strategy="most_frequent", missing_values="red"), ["colour"]),
    Case(SimpleImputer(strategy="constant"), NULLABLE_COLUMNS),
    Case(SimpleImputer(strategy="constant"), TEXT_COLUMNS),
    Case(SimpleImputer(strategy="constant"), FEATURES),
    Case(
        SimpleImputer(strategy="constant", fill_value=-1, keep_empty_features=True),
        NULLABLE_COLUMNS,
    ),
    Case(
        SimpleImputer(strategy="constant", fill_value="?").set_output(transform="pandas"),
        TEXT_COLUMNS,
    ),
    Case(make_one_hot_pipeline(SimpleImputer()), TEXT_COLUMNS),
    Case(StandardScaler(), NUMERIC_COLUMNS + NULLABLE_COLUMNS),
    Case(StandardScaler(), NUMERIC_COLUMNS + NULLABLE_COLUMNS, weighted=True),
    Case(StandardScaler(with_mean=False), NUMERIC_COLUMNS),
    Case(StandardScaler(with_std=False).set_output(transform="pandas"), NUMERIC_COLUMNS),
    Case(StandardScaler(with_mean=False, with_std=False), NULLABLE_COLUMNS),
    Case(make_one_hot_pipeline(StandardScaler(with_mean=False)), TEXT_COLUMNS, weighted=True),
    Case(MinMaxScaler(), NUMERIC_COLUMNS + NULLABLE_COLUMNS),
    Case(MinMaxScaler((-2, 5), clip=True), NUMERIC_COLUMNS),
    Case(OrdinalEncoder(), [*TEXT_COLUMNS, "count", "late"]),
    Case(OrdinalEncoder(dtype=np.int32, encoded_missing_value=-1), TEXT_COLUMNS),
    Case(OrdinalEncoder(min_frequency=8), TEXT_COLUMNS),
    Case(OrdinalEncoder(max_categories=3, min_frequency=0.02), [*TEXT_COLUMNS, "late"]),
    Case(
        OrdinalEncoder(categories=COLORS, handle_unknown="use_encoded_value", unknown_value=-7),
        ["colour"],
    ),
    Case(OneHotEncoder(), [*TEXT_COLUMNS, "count", "late"]),
    Case(OneHotEncoder(sparse_output=False, dtype=np.float32), TEXT_COLUMNS),
    Case(OneHotEncoder(sparse_output=False).set_output(transform="pandas"), TEXT_COLUMNS),
    Case(OneHotEncoder(drop="first"), TEXT_COLUMNS),
    Case(OneHotEncoder(drop="if_binary"), ["binary", "colour"]),
    Case(OneHotEncoder(drop=["green", "city 2"], min_frequency=5), TEXT_COLUMNS),
    Case(OneHotEncoder(max_categories=4, handle_unknown="infrequent_if_exist"), TEXT_COLUMNS),
    Case(OneHotEncoder(categories=COLORS, handle_unknown="ignore"), ["colour"]),
    Case(
        OneHotEncoder(categories=COLORS, handle_unknown="infrequent_if_exist", min_frequency=60),
        ["colour"],
    ),
    Case(selection.SelectKBest(k=2), NUMERIC_COLUMNS, "label"),
    Case(selection.SelectKBest(k="all").set_output(transform="pandas"), NUMERIC_COLUMNS, "binary"),
    Case(selection.SelectKBest(selection.chi2, k=1), ["skewed", "count"], "label"),
    Case(selection.SelectKBest(selection.f_regression, k=2), NUMERIC_COLUMNS, "amount"),
    Case(selection.SelectKBest(selection.r_regression, k=2), NUMERIC_COLUMNS, "amount"),
    Case(make_one_hot_pipeline(selection.SelectKBest(k=3)), ["colour"], "label"),
    Case(make_one_hot_pipeline(selection.SelectKBest(selection.chi2, k=3)), ["colour"], "label"),
    Case(
        make_one_hot_pipeline(selection.SelectKBest(selection.f_regression, k=3)),
        TEXT_COLUMNS,
        "amount",
    ),
    Case(selection.SelectPercentile(percentile=50), NUMERIC_COLUMNS, "label"),
    Case(selection.SelectFpr(), NUMERIC_COLUMNS, "label"),
    Case(selection.SelectFdr(selection.f_regression), NUMERIC_COLUMNS, "amount"),
    Case(selection.SelectFwe(), NUMERIC_COLUMNS, "binary"),
    Case(selection.GenericUnivariateSelect(mode="k_best", param=2), NUMERIC_COLUMNS, "label"),
    Case(Ridge(), NUMERIC_COLUMNS, "amount"),
    Case(Ridge(30, fit_intercept=False, solver="svd"), NUMERIC_COLUMNS, "amount", weighted=True),
    Case(Ridge(0), NUMERIC_COLUMNS[:2], "count"),
    Case(Ridge(np.array([0.1, 50])), NUMERIC_COLUMNS[:2], ["amount", "drifting"]),
    Case(Ridge(), NUMERIC_COLUMNS, ["amount"]),
    Case(Ridge(positive=True, tol=1e-12), NUMERIC_COLUMNS, "amount", tolerance=1e-4),
    Case(make_sparse_pipeline(Ridge(tol=1e-13)), NUMERIC_COLUMNS + TEXT_COLUMNS, "amount"),
    Case(RidgeClassifier(), NUMERIC_COLUMNS, "binary"),
    Case(RidgeClassifier(5, fit_intercept=False), NUMERIC_COLUMNS, "label"),
    Case(RidgeClassifier(class_weight="balanced"), NUMERIC_COLUMNS, "colour", weighted=True),
    Case(RidgeClassifier(class_weight={"yes": 4}), NUMERIC_COLUMNS, "binary"),
    Case(RidgeClassifier(), NUMERIC_COLUMNS[:2], "count"),
    Case(make_sparse_pipeline(RidgeClassifier(tol=1e-13)), NUMERIC_COLUMNS + TEXT_COLUMNS, "label"),
    Case(SGDClassifier(**ONE_EPOCH), NUMERIC_COLUMNS, "label"),
    Case(
        SGDClassifier("log_loss", class_weight="balanced", **ONE_EPOCH), NUMERIC_COLUMNS, "binary"
    ),
    Case(
        make_sparse_pipeline(SGDClassifier(**ONE_EPOCH)), NUMERIC_COLUMNS + TEXT_COLUMNS, "binary"
    ),
    Case(SGDRegressor(**ONE_EPOCH), NUMERIC_COLUMNS[:3], "amount", weighted=True),
    Case(Perceptron(**ONE_EPOCH), NUMERIC_COLUMNS, "binary"),
    Case(FunctionTransformer(np.log1p, feature_names_out="one-to-one"), ["skewed", "count"]),
]


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_operator_matches_sklearn(case):
    check_case(case)


@pytest.mark.parametrize("dtype", ["object", "category", "string"])
def test_text_of_any_dtype(dtype):
    frame = make_table_subset(["colour", "binary"]).astype(dtype)
    fw.check_operator(make_pipeline(SimpleImputer(strategy="constant"), OneHotEncoder()), frame)


def test_none_is_not_nan():
    frame = pd.DataFrame({"x": pd.Series(["a", None, np.nan, "b", None, "a", "a"], dtype=object)})
    fw.check_operator(OneHotEncoder(), frame)
    fw.check_operator(SimpleImputer(strategy="constant", missing_values=None), frame.dropna())


def test_boolean_and_date_categories():
    days = pd.date_range("2020-01-01", periods=3).repeat(4)
    fw.check_operator(OrdinalEncoder(), pd.DataFrame({"flag": [True, False] * 6}))
    fw.check_operator(OneHotEncoder(), pd.DataFrame({"day": days}))


@pytest.mark.parametrize("model", [Ridge, RidgeClassifier])
def test_ridge_above_max_gram_width(model):
    frame = make_table_subset(["colour"], "amount" if model is Ridge else "label", rows=1500)
    frame.insert(0, "id", np.arange(1500) % 1100)
    pipeline = make_one_hot_pipeline(model(tol=1e-11))
    fw.check_operator(pipeline, frame, target=frame.columns[-1], batch_counts=[2], tolerance=1e-6)


def make_multilabel_frame():
    return make_table_subset(NUMERIC_COLUMNS).assign(
        a=lambda f: 1 * (f.normal > 5), b=lambda f: 1 * (f.skewed > 0.5)
    )


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_ridge_multilabel_target(class_weight):
    frame, model = make_multilabel_frame(), RidgeClassifier(class_weight=class_weight)
    fitted = fit_in_batches(model, frame, ["a", "b"], collect=bool(class_weight))
    np.testing.assert_allclose(
        fitted.coef_, model.fit(frame[NUMERIC_COLUMNS], frame[["a", "b"]]).coef_
    )


def test_ridge_rejects_non_binary_multilabel_in_last_batch():
    frame = make_multilabel_frame()
    frame.loc[390, "a"] = 2
    with pytest.raises(ValueError, match="only 0 and 1"):
        fit_in_batches(RidgeClassifier(), frame, ["a", "b"])


def test_ridge_classifier_rejects_continuous_target_early():
    frame = pd.DataFrame({"x": 0.0, "y": np.arange(400_000) / 7})
    with pytest.raises(ValueError, match="continuous"):
        fit_in_batches(RidgeClassifier(), frame, "y", rows=None)
