"""Linear models that tune themselves, support vector machines, and nonlinear transformers."""

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model
from sklearn.base import clone
from sklearn.decomposition import TruncatedSVD
from sklearn.kernel_approximation import Nystroem
from sklearn.model_selection import TimeSeriesSplit
from sklearn.preprocessing import PowerTransformer, SplineTransformer
from sklearn.svm import LinearSVC, LinearSVR
from support.jobs import FEATURES, make_preprocessed_pipeline
from support.operators import (
    Case,
    check_once,
    fit_in_batches,
    format_case_id,
    make_one_hot_pipeline,
)
from support.tables import NULLABLE_COLUMNS, NUMERIC_COLUMNS, make_table

import foldwise as fw
from foldwise.flows.api.check_operator import assert_close
from foldwise.monoids.operators.decomposition import pca, truncated_svd

pytestmark = pytest.mark.usefixtures("one_worker")

ALPHAS = [0.1, 30, 300]
SOLVER_STATE = ("n_iter_", "dual_gap_")
EXACT = {"tol": 1e-10, "max_iter": 100_000}
LOGISTIC = {"scoring": "neg_log_loss", "cv": 2, "tol": 1e-10}


def make_case(estimator, target=None, weighted=False, tolerance=1e-7):
    return Case(estimator, NUMERIC_COLUMNS, target, weighted, tolerance, SOLVER_STATE)


CASES = [
    Case(make_preprocessed_pipeline(linear_model.RidgeCV(ALPHAS)), FEATURES, "amount"),
    Case(
        make_one_hot_pipeline(linear_model.RidgeCV(ALPHAS, fit_intercept=False)),
        ["city"],
        "amount",
        True,
    ),
    Case(
        linear_model.RidgeCV(ALPHAS, alpha_per_target=True), NUMERIC_COLUMNS, ["amount", "weight"]
    ),
    make_case(linear_model.RidgeCV(ALPHAS, scoring="neg_mean_absolute_error"), "amount", True),
    make_case(linear_model.RidgeCV(ALPHAS, cv=3), "amount", True),
    make_case(linear_model.RidgeClassifierCV(ALPHAS), "binary"),
    make_case(linear_model.RidgeClassifierCV(ALPHAS, class_weight="balanced"), "label", True),
    make_case(linear_model.RidgeClassifierCV(ALPHAS, cv=3, class_weight={"no": 3}), "binary"),
    make_case(linear_model.LassoCV(alphas=8, **EXACT), "amount"),
    make_case(
        linear_model.LassoCV(alphas=ALPHAS, positive=True, cv=TimeSeriesSplit(2), **EXACT), "amount"
    ),
    make_case(
        linear_model.ElasticNetCV(alphas=5, l1_ratio=[0.2, 0.9], fit_intercept=False, **EXACT),
        "amount",
        True,
    ),
    make_case(linear_model.LogisticRegressionCV(alphas=3, **LOGISTIC), "binary", False, 1e-5),
    make_case(
        linear_model.LogisticRegressionCV(
            alphas=[50, 1], l1_ratios=[0, 0.5], refit=False, class_weight="balanced", **LOGISTIC
        ),
        "label",
        True,
        1e-4,
    ),
    make_case(linear_model.BayesianRidge(compute_score=True), "amount"),
    make_case(linear_model.BayesianRidge(fit_intercept=False), "amount", True),
    make_case(LinearSVC(**EXACT), "binary", True, 1e-5),
    make_case(
        LinearSVC(class_weight={"low": 3}, intercept_scaling=5, **EXACT), "label", False, 1e-5
    ),
    make_case(LinearSVC("l1", C=0.01, **EXACT), "binary", False, 1e-5),
    make_case(
        LinearSVR(loss="squared_epsilon_insensitive", epsilon=0.5, **EXACT), "amount", True, 1e-5
    ),
    make_case(TruncatedSVD(random_state=0)),
    make_case(TruncatedSVD(3, algorithm="arpack")),
    Case(
        make_one_hot_pipeline(TruncatedSVD(3, n_iter=1, n_oversamples=2, random_state=0)),
        ["city", "colour"],
    ),
    make_case(Nystroem(gamma=0.1, n_components=8, random_state=0)),
    make_case(SplineTransformer(), weighted=True),
    Case(SplineTransformer(knots="quantile", handle_missing="zeros"), ["normal", "gapped"]),
    Case(
        SplineTransformer(4, knots="quantile", sparse_output=True),
        ["normal", "skewed"],
        weighted=True,
    ),
    Case(PowerTransformer(), NUMERIC_COLUMNS + NULLABLE_COLUMNS, tolerance=1e-5),
    Case(PowerTransformer("box-cox", standardize=False), ["skewed", "weight"], tolerance=1e-5),
]


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_estimator_equals_scikit_learn(case):
    check_once(case)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (LinearSVC(loss="hinge", C=0.1), "binary"),
        (LinearSVR(epsilon=0.2), "amount"),
        (LinearSVR(C=0.01), "amount"),
    ],
)
def test_nonsmooth_loss_matches_liblinear_optimum(model, target):
    frame = make_table()
    X, y = frame[NUMERIC_COLUMNS], frame[target]

    def compute_objective(fitted):
        scores = X @ fitted.coef_.ravel() + fitted.intercept_[0]
        is_binary = target == "binary"
        excess = (
            1 - np.where(y == "yes", 1, -1) * scores
            if is_binary
            else abs(y - scores) - model.epsilon
        )
        return (np.sum(fitted.coef_**2) + fitted.intercept_[0] ** 2) / 2 + model.C * excess.clip(
            0
        ).sum()

    expected = clone(model).set_params(tol=1e-8, max_iter=1_000_000).fit(X, y)
    actual = fit_in_batches(model, (X, y))
    assert compute_objective(actual) == pytest.approx(compute_objective(expected), rel=2e-4)


@pytest.mark.parametrize("algorithm", ["randomized", "arpack"])
def test_truncated_svd_of_wide_input(monkeypatch, algorithm):
    for module in (pca, truncated_svd):
        monkeypatch.setattr(module, "MAX_WIDTH", 10)
    notes = make_table()[["city", "colour", "gapped", "count"]].astype(str)
    model = make_one_hot_pipeline(TruncatedSVD(3, algorithm=algorithm, n_iter=2, random_state=0))
    assert_close(fit_in_batches(model, notes)[-1], clone(model).fit(notes)[-1], 1e-7, "model")


def test_power_transformer_on_extreme_columns():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "year": random.integers(1990, 2025, 300),
            "negative": -random.lognormal(3, 1, 300),
            "rare": random.random(300) < 0.02,
            "tiny": random.lognormal(-9, 1, 300),
            "huge": random.lognormal(30, 2, 300),
            "constant": 4.0,
        },
        dtype=float,
    )
    actual, expected = fit_in_batches(PowerTransformer(), frame), PowerTransformer().fit(frame)
    np.testing.assert_allclose(actual.lambdas_, expected.lambdas_, rtol=1e-3)
    np.testing.assert_allclose(actual.transform(frame), expected.transform(frame), atol=1e-3)


@pytest.mark.parametrize(
    "step",
    [
        SplineTransformer(),
        SplineTransformer(2, 1, include_bias=False, handle_missing="zeros"),
        SplineTransformer(9, 5),
        Nystroem(n_components=5, random_state=0),
    ],
    ids=repr,
)
def test_kernel_matches_transform_beyond_training_range(step):
    X = np.random.default_rng(0).normal(size=(2500, 2))
    expected = step.fit(X[:20]).transform(X)
    np.testing.assert_allclose(fw.transform(step, X, orchestrate=False), expected, atol=1e-11)
    X[-1] = np.inf if isinstance(step, Nystroem) else np.nan
    if getattr(step, "handle_missing", "error") == "zeros":
        np.testing.assert_allclose(fw.transform(step, X, orchestrate=False), step.transform(X))
    else:
        with pytest.raises(ValueError, match=r"Input X contains (NaN|infinity)"):
            fw.transform(step, X, orchestrate=False)
