import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.decomposition import FastICA
from sklearn.linear_model import (
    GammaRegressor,
    LogisticRegression,
    PoissonRegressor,
    TweedieRegressor,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OneHotEncoder, RobustScaler, StandardScaler
from support.operators import (
    Case,
    check_case,
    check_scores,
    fit_in_batches,
    format_case_id,
    make_scaled_pipeline,
)
from support.tables import NUMERIC_COLUMNS, TEXT_COLUMNS, make_table_subset

import foldwise as fw
from foldwise.monoids.operators.linear_model import glm, likelihood, surrogate

TIGHT = {"tol": 1e-10, "max_iter": 5000}
NEWTON = {"solver": "newton-cholesky", **TIGHT}
SAGA = {"solver": "saga", "random_state": 0, **TIGHT}
LIBLINEAR = {"solver": "liblinear", "C": 0.05, "intercept_scaling": 2, "random_state": 0, **TIGHT}


def make_mixed_pipeline(step):
    encode = OneHotEncoder(handle_unknown="ignore")
    return make_pipeline(
        make_column_transformer((encode, TEXT_COLUMNS), (StandardScaler(), NUMERIC_COLUMNS)), step
    )


def make_converged_case(estimator, features, target, weighted=False):
    return Case(estimator, features, target, weighted, tolerance=1e-5, ignore=("n_iter_",))


CASES = [
    make_converged_case(LogisticRegression(**NEWTON), NUMERIC_COLUMNS, "binary"),
    make_converged_case(
        LogisticRegression(alpha=0, fit_intercept=False, **NEWTON), NUMERIC_COLUMNS, "binary"
    ),
    make_converged_case(
        LogisticRegression(class_weight="balanced", **NEWTON), NUMERIC_COLUMNS, "label", True
    ),
    make_converged_case(
        make_mixed_pipeline(LogisticRegression(**NEWTON)), NUMERIC_COLUMNS + TEXT_COLUMNS, "label"
    ),
    make_converged_case(
        make_scaled_pipeline(LogisticRegression(C=0.1, l1_ratio=0.5, **SAGA)),
        NUMERIC_COLUMNS,
        "label",
    ),
    make_converged_case(
        LogisticRegression(C=np.inf, l1_ratio=1, **NEWTON), NUMERIC_COLUMNS, "binary"
    ),
    make_converged_case(
        make_mixed_pipeline(LogisticRegression(alpha=7, l1_ratio=0.5, **TIGHT)),
        NUMERIC_COLUMNS + TEXT_COLUMNS,
        "binary",
    ),
    make_converged_case(
        make_scaled_pipeline(LogisticRegression(alpha=5, solver="liblinear", **TIGHT)),
        NUMERIC_COLUMNS,
        "binary",
    ),
    make_converged_case(
        make_scaled_pipeline(LogisticRegression(class_weight={"no": 3}, **LIBLINEAR)),
        NUMERIC_COLUMNS,
        "binary",
    ),
    make_converged_case(
        make_scaled_pipeline(LogisticRegression(l1_ratio=1, **LIBLINEAR)),
        NUMERIC_COLUMNS,
        "binary",
        True,
    ),
    make_converged_case(PoissonRegressor(**NEWTON), ["normal", "drifting"], "count", True),
    make_converged_case(
        GammaRegressor(alpha=0, fit_intercept=False, **NEWTON), ["normal", "count"], "skewed"
    ),
    make_converged_case(
        make_scaled_pipeline(PoissonRegressor(alpha=0.1, l1_ratio=1, **TIGHT)),
        NUMERIC_COLUMNS[:2],
        "count",
        True,
    ),
    make_converged_case(
        make_mixed_pipeline(GammaRegressor(alpha=0.02, l1_ratio=0.5, **TIGHT)),
        NUMERIC_COLUMNS + TEXT_COLUMNS,
        "weight",
    ),
    make_converged_case(TweedieRegressor(power=0, **NEWTON), NUMERIC_COLUMNS, "amount"),
    make_converged_case(TweedieRegressor(power=3, **NEWTON), ["normal", "count"], "skewed"),
    Case(KMeans(3, random_state=0), NUMERIC_COLUMNS),
    Case(KMeans(3, n_init=2, random_state=1, max_iter=4), NUMERIC_COLUMNS, weighted=True),
    Case(
        KMeans(40, init="random", n_init=2, random_state=2, max_iter=2),
        NUMERIC_COLUMNS,
        weighted=True,
    ),
    Case(KMeans(3, init=np.array([[1, 1], [4, 2], [90, 90.0]]), max_iter=4), NUMERIC_COLUMNS[:2]),
    Case(
        make_mixed_pipeline(KMeans(2, random_state=0, max_iter=3)), NUMERIC_COLUMNS + TEXT_COLUMNS
    ),
    Case(FastICA(3, random_state=0, max_iter=6), NUMERIC_COLUMNS),
    Case(
        FastICA(2, algorithm="deflation", fun="cube", random_state=0, max_iter=4), NUMERIC_COLUMNS
    ),
    Case(
        FastICA(whiten="arbitrary-variance", fun="exp", w_init=np.eye(4), max_iter=3),
        NUMERIC_COLUMNS,
    ),
    Case(make_scaled_pipeline(FastICA(whiten=False, random_state=0, max_iter=3)), NUMERIC_COLUMNS),
]


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_operator_matches_sklearn(case):
    check_case(case)


@pytest.mark.parametrize("target", ["binary", "label"])
@pytest.mark.parametrize(
    "limit",
    [(likelihood, "_MAX_SAMPLE_ROWS"), (surrogate, "_MAX_HESSIAN_SIZE")],
    ids=["sampled", "wide"],
)
@pytest.mark.usefixtures("one_worker")
def test_logistic_converges_on_input_sorted_by_label(limit, target, monkeypatch):
    monkeypatch.setattr(*limit, 800)
    frame = make_table_subset(NUMERIC_COLUMNS + TEXT_COLUMNS, target, rows=4000).sort_values(target)
    pipeline = make_mixed_pipeline(LogisticRegression(alpha=10, tol=1e-7, max_iter=300))
    fitted = fit_in_batches(pipeline, frame, target, 1500)
    expected = make_mixed_pipeline(LogisticRegression(alpha=10, **NEWTON)).fit(
        frame[NUMERIC_COLUMNS + TEXT_COLUMNS], frame[target]
    )
    np.testing.assert_allclose(fitted[-1].coef_, expected[-1].coef_, atol=1e-4)


def test_cross_validation():
    frame = make_table_subset(NUMERIC_COLUMNS, "label")
    bins = KBinsDiscretizer(subsample=200, random_state=0)
    clusters = KMeans(4, random_state=0, max_iter=3)
    pipeline = make_pipeline(RobustScaler(), clusters, bins, LogisticRegression(**NEWTON))
    check_scores(pipeline, frame, "label", rtol=1e-6, scoring="neg_log_loss")


@pytest.mark.parametrize(
    "estimator", [LogisticRegression(), PoissonRegressor(), KMeans(), FastICA()]
)
def test_missing_value_in_last_batch_raises(estimator):
    frame = make_table_subset(["normal", "skewed"], "count")
    frame.loc[390, "skewed"] = np.nan
    with pytest.raises(ValueError, match="skewed"):
        fit_in_batches(estimator, frame, "count")


def test_out_of_range_target_in_last_batch_raises():
    frame = make_table_subset(["normal"], "skewed")
    frame.loc[390, "skewed"] = 0
    with pytest.raises(ValueError, match="valid range"):
        fit_in_batches(GammaRegressor(), frame, "skewed")


@pytest.mark.parametrize(
    ("model", "rows", "fidelity"),
    [
        (LogisticRegression(), 400, "in-memory"),
        (LogisticRegression(), 401, "converged"),
        (fw.BatchedBaggingClassifier(), 400, "sequential"),
    ],
)
def test_explain_reports_in_memory_fidelity(model, rows, fidelity, monkeypatch):
    monkeypatch.setattr(glm, "_MAX_IN_MEMORY_ROWS", 400)
    explanation = fw.explain(
        model, make_table_subset(NUMERIC_COLUMNS, "binary", rows=rows), target="binary"
    )
    assert explanation.steps[-1].fidelity == fidelity
