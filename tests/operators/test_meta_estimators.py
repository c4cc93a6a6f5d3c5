"""Meta-estimators, composed from their parts' operators, against scikit-learn."""

import warnings

import numpy as np
import pytest
from scipy import stats
from sklearn import config_context, ensemble
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import (
    Lasso,
    LinearRegression,
    LogisticRegression,
    Ridge,
    RidgeClassifier,
    SGDRegressor,
)
from sklearn.metrics import f1_score, make_scorer
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    GroupKFold,
    KFold,
    RandomizedSearchCV,
    ShuffleSplit,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer, StandardScaler, TargetEncoder
from sklearn.svm import SVC
from support.jobs import FEATURES, ONE_EPOCH, make_preprocessed_pipeline, run_job
from support.operators import Case, check_once, check_scores, fit_in_batches, format_case_id
from support.tables import NUMERIC_COLUMNS, make_table, make_table_subset

import foldwise as fw
from foldwise.flows.api.check_operator import assert_close
from foldwise.monoids.metrics import score_histogram

pytestmark = pytest.mark.usefixtures("one_worker")

LOGISTIC = LogisticRegression(tol=1e-10)
CLASSIFIERS = [("ridge", RidgeClassifier()), ("unused", "drop"), ("bayes", GaussianNB())]
REGRESSORS = [("ridge", Ridge(30)), ("lasso", make_pipeline(StandardScaler(), Lasso(0.1)))]
TIMES = ("cv_results_", "refit_time_", "scorer_")
ITERATIONS = ("n_iter_",)
ALPHAS = {"alpha": [0.1, 300, 3000]}


def compute_profit(y_true, y_pred):
    return float(((y_pred == "yes") * np.where(y_true == "yes", 3, -2)).sum())


def make_case(estimator, target, weighted=False, tolerance=1e-7, ignore=()):
    return Case(estimator, NUMERIC_COLUMNS, target, weighted, tolerance, (*ignore, *ITERATIONS))


def make_tuned_case(estimator, **parameters):
    return make_case(
        TunedThresholdClassifierCV(estimator, store_cv_results=True, **parameters), "binary"
    )


CASES = [
    make_case(TransformedTargetRegressor(func=np.log, inverse_func=np.exp), "weight"),
    make_case(TransformedTargetRegressor(Ridge(), transformer=StandardScaler()), "amount", True),
    Case(
        TransformedTargetRegressor(
            make_preprocessed_pipeline(Ridge()), transformer=QuantileTransformer(n_quantiles=20)
        ),
        FEATURES,
        ["amount", "weight"],
    ),
    make_case(CalibratedClassifierCV(RidgeClassifier(), cv=3), "binary", True, 1e-5),
    make_case(CalibratedClassifierCV(GaussianNB(), ensemble=False), "label", False, 1e-5),
    make_case(CalibratedClassifierCV(GaussianNB(), method="isotonic", cv=3), "label", True),
    make_case(
        CalibratedClassifierCV(RidgeClassifier(), method="temperature"), "label", False, 1e-5
    ),
    make_case(
        CalibratedClassifierCV(GaussianNB(), method="temperature", cv=2), "binary", True, 1e-5
    ),
    make_case(FixedThresholdClassifier(GaussianNB(), threshold=0.3), "binary"),
    make_tuned_case(GaussianNB(), cv=3, thresholds=20),
    make_tuned_case(
        RidgeClassifier(),
        scoring=make_scorer(f1_score, pos_label="no"),
        thresholds=[-0.2, 0.3, 0.6],
    ),
    make_tuned_case(
        GaussianNB(), scoring=make_scorer(compute_profit), cv=0.3, refit=False, random_state=0
    ),
    make_case(ensemble.VotingClassifier(CLASSIFIERS, weights=[2, 1, 1]), "label", True),
    make_case(ensemble.VotingRegressor(REGRESSORS), "amount"),
    make_case(ensemble.StackingClassifier(CLASSIFIERS, LOGISTIC, cv=3), "label", True, 1e-4),
    make_case(ensemble.StackingClassifier(CLASSIFIERS, GaussianNB(), passthrough=True), "binary"),
    make_case(
        ensemble.StackingRegressor(REGRESSORS, cv=KFold(3, shuffle=True, random_state=0)), "amount"
    ),
    make_case(OneVsRestClassifier(RidgeClassifier()), "label"),
    make_case(OneVsRestClassifier(GaussianNB()), "binary"),
    make_case(MultiOutputRegressor(Lasso(0.1)), ["amount", "weight"]),
    make_case(SelectFromModel(Ridge(), max_features=2, threshold=0), "amount", True),
    make_case(RFE(RidgeClassifier(), n_features_to_select=1, step=2), "label"),
    Case(
        make_preprocessed_pipeline(RFE(Ridge(), step=0.2), LinearRegression()),
        FEATURES,
        "amount",
        ignore=("singular_",),
    ),
    make_case(GridSearchCV(Ridge(), ALPHAS, cv=3), "amount", True, ignore=TIMES),
    make_case(
        RandomizedSearchCV(
            GaussianNB(),
            {"var_smoothing": stats.uniform()},
            n_iter=3,
            random_state=0,
            scoring=["accuracy", "roc_auc"],
            refit="roc_auc",
        ),
        "binary",
        ignore=TIMES,
    ),
]


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_meta_estimator_equals_scikit_learn(case):
    check_once(case)


def make_encoded_pipeline(model):
    encoder = TargetEncoder(target_type="continuous", cv=KFold(3))
    return make_pipeline(
        make_column_transformer((encoder, ["city"]), (StandardScaler(), NUMERIC_COLUMNS)), model
    )


@pytest.mark.parametrize(
    ("model", "cv"),
    [
        (GridSearchCV(make_preprocessed_pipeline(Ridge()), {"ridge__alpha": [1, 50]}, cv=2), 2),
        (make_encoded_pipeline(ensemble.StackingRegressor(REGRESSORS, cv=2)), 2),
        (
            make_preprocessed_pipeline(
                TransformedTargetRegressor(
                    GridSearchCV(Ridge(), ALPHAS, cv=2), transformer=StandardScaler()
                )
            ),
            fw.HashedKFold(2),
        ),
        (
            make_preprocessed_pipeline(ensemble.StackingRegressor(REGRESSORS, cv=2)),
            ShuffleSplit(2, test_size=0.3, random_state=0),
        ),
    ],
    ids=["search", "cross-fitted input", "two levels", "shuffled rows"],
)
def test_nested_cross_validation_equals_scikit_learn(model, cv):
    check_scores(model, make_table_subset(FEATURES, "amount"), "amount", cv=cv)


def test_search_results_equal_scikit_learn_with_groups():
    frame = make_table_subset(["normal", "skewed"], "count", "amount")
    search = GridSearchCV(Ridge(), ALPHAS, cv=GroupKFold(3), return_train_score=True)
    actual = fit_in_batches(search, frame, "amount", groups="count").cv_results_
    expected = search.fit(
        frame[["normal", "skewed"]], frame.amount, groups=frame["count"]
    ).cv_results_
    assert actual.keys() == expected.keys()
    for name in (name for name in expected if name.endswith("_score")):
        assert_close(actual[name], expected[name], 1e-7, name)


@pytest.mark.parametrize(
    "model", [OneVsRestClassifier(RidgeClassifier()), MultiOutputClassifier(GaussianNB())]
)
def test_several_label_columns(model):
    frame = make_table()
    X, y = frame[NUMERIC_COLUMNS], (frame[["amount", "weight"]] > 2).astype(int).assign(never=0)
    with warnings.catch_warnings(action="ignore"):
        actual, expected = fit_in_batches(model, (X, y)), clone(model).fit(X, y)
    np.testing.assert_array_equal(actual.predict(X), expected.predict(X))


@pytest.mark.parametrize(("method", "tolerance"), [("sigmoid", 1e-2), ("isotonic", 1e-9)])
def test_calibration_of_frozen_model_above_score_limit(monkeypatch, method, tolerance):
    monkeypatch.setattr(score_histogram, "MAX_DISTINCT_SCORES", 150)
    frame = make_table()
    X, y = frame[NUMERIC_COLUMNS], frame.binary
    model = CalibratedClassifierCV(FrozenEstimator(GaussianNB().fit(X, y)), method=method)
    actual = fit_in_batches(model, (X, y)).predict_proba(X)
    np.testing.assert_allclose(actual, model.fit(X, y).predict_proba(X), atol=tolerance)


def test_row_dependent_target_function_gets_all_rows():
    frame = make_table_subset(NUMERIC_COLUMNS, "amount")
    model = TransformedTargetRegressor(
        func=lambda y: y - y.mean(), inverse_func=abs, check_inverse=False
    )
    with pytest.raises(fw.BudgetError, match="depends on the other rows"):
        fit_in_batches(model, frame, "amount")


def test_unsupported_part_rejected_with_remedy():
    frame = make_table_subset(NUMERIC_COLUMNS, "binary")
    model = CalibratedClassifierCV(SVC())
    assert "LinearSVC" in fw.explain(model, frame, target="binary", collect=False).steps[0].note
    with pytest.raises(fw.BudgetError, match="use LinearSVC after Nystroem"):
        fit_in_batches(model, frame, "binary")


def test_routed_weights_honored():
    frame = make_table_subset(NUMERIC_COLUMNS, "amount", "weight")
    with config_context(enable_metadata_routing=True):
        model = TransformedTargetRegressor(Ridge().set_fit_request(sample_weight=True))
        with pytest.raises(fw.BudgetError, match="metadata routing"):
            fit_in_batches(model, frame, "amount", sample_weight="weight")


def test_early_stopping_inside_meta_estimator_uses_transformed_target():
    frame = make_table_subset(NUMERIC_COLUMNS, "weight")
    training, validation = frame[:300], frame[300:]
    booster = ensemble.HistGradientBoostingRegressor(
        early_stopping=True, max_iter=5, random_state=0
    )
    model = TransformedTargetRegressor(booster, func=np.log, inverse_func=np.exp)
    actual = run_job(fw.fit, model, training, target="weight", validation=validation).regressor_
    rows = {"X_val": validation[NUMERIC_COLUMNS], "y_val": np.log(validation.weight)}
    booster.fit(training[NUMERIC_COLUMNS], np.log(training.weight), **rows)
    np.testing.assert_allclose(actual.validation_score_, booster.validation_score_)


def test_partial_transform_uses_partial_fit_of_meta_estimator():
    frame = make_table_subset(["normal", "skewed"], "amount", "weight")
    model = MultiOutputRegressor(SGDRegressor(**ONE_EPOCH, random_state=0))
    actual = fit_in_batches(model, frame, ["amount", "weight"], 400, regime="partial-transform")
    model.partial_fit(frame[["normal", "skewed"]], frame[["amount", "weight"]])
    np.testing.assert_allclose(actual.estimators_[1].coef_, model.estimators_[1].coef_)
