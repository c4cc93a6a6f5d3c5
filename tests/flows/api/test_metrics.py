"""Scores equal scikit-learn's for every metric, with and without weights."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import cross_validate
from sklearn.naive_bayes import BernoulliNB
from sklearn.tree import DecisionTreeClassifier
from support.jobs import call_without_warnings, run_job
from support.tables import NUMERIC_COLUMNS, make_table

import foldwise as fw
from foldwise.monoids.metrics import score_histogram, scorers

FRAME = make_table().assign(
    won=lambda frame: (frame.binary == "yes").astype(int), price=lambda frame: frame.amount + 20
)
AVERAGED = [
    f"{name}_{average}"
    for name in ("precision", "recall", "f1", "jaccard")
    for average in ("micro", "macro", "weighted")
]
LABELS = ["accuracy", "balanced_accuracy", "matthews_corrcoef", *AVERAGED]
SCORES = ["neg_log_loss", "neg_brier_score", "average_precision"]
REGRESSION = [
    "r2",
    "explained_variance",
    "neg_mean_squared_error",
    "neg_root_mean_squared_error",
    "neg_mean_absolute_error",
    "neg_mean_absolute_percentage_error",
]
CASES = {
    "binary": (
        LogisticRegression(),
        "won",
        [*LABELS, *SCORES, "precision", "recall", "f1", "roc_auc"],
    ),
    "tied scores": (DecisionTreeClassifier(max_depth=3), "won", [*SCORES, "roc_auc"]),
    "text": (RidgeClassifier(), "binary", [*LABELS, "roc_auc"]),
    "classes": (
        LogisticRegression(),
        "label",
        [*LABELS, *SCORES, "roc_auc_ovr", "roc_auc_ovr_weighted"],
    ),
    "regression": (Ridge(), "price", [*REGRESSION, "neg_mean_poisson_deviance"]),
    "two targets": (Ridge(), ["price", "won"], REGRESSION),
}


@pytest.fixture
def forbid_collection(monkeypatch):
    monkeypatch.setattr(scorers, "_lift_batch", lambda *_, **__: pytest.fail("rows were collected"))


def assert_scores_match(model, target, scoring, weighted=False):
    X, y = FRAME[NUMERIC_COLUMNS], FRAME[target]
    weights = {"sample_weight": FRAME.weight} if weighted else {}
    call_without_warnings(model.fit, X, y)
    named = scoring if isinstance(scoring, dict) else {name: name for name in scoring}
    expected = {
        name: metrics.get_scorer(scorer)(model, X, y, **weights) for name, scorer in named.items()
    }
    for rows in (53, 400):
        kwargs = {"sample_weight": "weight"} if weighted else {}
        assert run_job(
            fw.score, model, FRAME, target=target, scoring=scoring, rows=rows, **kwargs
        ) == pytest.approx(expected, 1e-9)


@pytest.mark.usefixtures("forbid_collection")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("one_worker")
def test_summary_metrics_match_scikit_learn(name, weighted):
    assert_scores_match(*CASES[name], weighted)


@pytest.mark.usefixtures("forbid_collection")
def test_scorers_with_options():
    scoring = {
        "f2": metrics.make_scorer(metrics.fbeta_score, beta=2, pos_label="no"),
        "ap": metrics.make_scorer(
            metrics.average_precision_score, response_method="decision_function", pos_label="no"
        ),
    }
    assert_scores_match(RidgeClassifier(), "binary", scoring)
    assert_scores_match(LogisticRegression(), "label", ["roc_auc_ovo", "roc_auc_ovo_weighted"])


@pytest.mark.usefixtures("forbid_collection", "one_worker")
@pytest.mark.parametrize("max_scores", [4, 150])
def test_ranking_is_exact_above_score_limit(monkeypatch, max_scores):
    monkeypatch.setattr(score_histogram, "MAX_DISTINCT_SCORES", max_scores)
    assert_scores_match(RidgeClassifier(), "won", ["roc_auc", "average_precision"], weighted=True)
    assert fw.last_report().passes > 1
    assert_scores_match(DecisionTreeClassifier(max_depth=3), "label", ["roc_auc_ovr"])


def test_other_scorers_use_collected_predictions_or_rows():
    scoring = {
        "median": "neg_median_absolute_error",
        "made": metrics.make_scorer(lambda true, predicted: np.corrcoef(true, predicted)[0, 1]),
        "plain": lambda model, X, y: float((model.predict(X) * X.normal - y).max()),
    }
    assert_scores_match(Ridge(), "price", scoring)
    partial_area = metrics.make_scorer(
        metrics.roc_auc_score, response_method="predict_proba", max_fpr=0.3
    )
    assert_scores_match(LogisticRegression(), "binary", {"area": partial_area})
    model = KMeans(3, random_state=0).fit(FRAME[NUMERIC_COLUMNS])
    assert run_job(fw.score, model, FRAME, rows=70) == pytest.approx(
        model.score(FRAME[NUMERIC_COLUMNS])
    )


def test_scorer_returning_multiple_metrics():
    def count_hits_and_rows(model, X, y):
        return {"hits": (model.predict(X) == y).sum(), "rows": len(y)}

    frame = FRAME[[*NUMERIC_COLUMNS, "label"]]
    result = run_job(
        fw.cross_validate,
        RidgeClassifier(),
        frame,
        target="label",
        scoring=count_hits_and_rows,
        rows=70,
    )
    expected = cross_validate(
        RidgeClassifier(), frame[NUMERIC_COLUMNS], frame.label, scoring=count_hits_and_rows
    )
    assert [result[name].tolist() for name in ("test_hits", "test_rows")] == [
        expected[name].tolist() for name in ("test_hits", "test_rows")
    ]


@pytest.mark.parametrize(
    ("target", "rows", "scoring", "weighted"),
    [
        ("label", FRAME.label != FRAME.label[0], "neg_log_loss", False),
        ("label", FRAME.label != FRAME.label[0], "neg_brier_score", False),
        ("label", FRAME.label != FRAME.label[0], "average_precision", False),
        ("label", FRAME.label != FRAME.label[0], "roc_auc_ovr", False),
        ("label", FRAME.index >= 0, "roc_auc_ovo", True),
        ("won", FRAME.won == 1, "neg_log_loss", False),
        ("binary", FRAME.index == 0, "f1", False),
    ],
)
def test_invalid_scoring_input_raises_like_scikit_learn(target, rows, scoring, weighted):
    model, subset = (
        call_without_warnings(LogisticRegression().fit, FRAME[NUMERIC_COLUMNS], FRAME[target]),
        FRAME[rows],
    )
    weights = {"sample_weight": subset.weight} if weighted else {}
    reason = "class|label|sample_weight"
    with pytest.raises(ValueError, match=reason):
        metrics.get_scorer(scoring)(model, subset[NUMERIC_COLUMNS], subset[target], **weights)
    kwargs = {"target": target, "scoring": scoring, **dict.fromkeys(weights, "weight")}
    with pytest.raises(ValueError, match=reason):
        run_job(fw.score, model, subset, rows=70, **kwargs)


def test_single_row_warns_and_zero_weights_raise():
    model = Ridge().fit(FRAME[NUMERIC_COLUMNS], FRAME.price)
    with pytest.warns(UserWarning, match="one row"):
        assert np.isnan(run_job(fw.score, model, FRAME[:1], target="price"))
    with pytest.raises(fw.DataError, match="weight of zero"):
        run_job(fw.score, model, FRAME.assign(weight=0.0), target="price", sample_weight="weight")


@pytest.mark.parametrize("metric", [metrics.accuracy_score, lambda y_true, y_pred: 0])
def test_metric_function_as_scorer_raises(metric):
    with pytest.raises(fw.FoldwiseError, match=r"is a metric function.*make_scorer"):
        run_job(fw.cross_validate, RidgeClassifier(), FRAME, target="won", scoring={"own": metric})


def test_learning_curve_scores_batch_with_missing_class():
    frame = FRAME[[*NUMERIC_COLUMNS, "won"]].assign(won=np.where(FRAME.index < 300, FRAME.won, 1))
    kwargs = {"regime": "partial-transform", "scoring": "neg_log_loss", "rows": 100}
    model = run_job(fw.fit, BernoulliNB(), frame, target="won", **kwargs)
    before = BernoulliNB().fit(frame[NUMERIC_COLUMNS][:300], frame.won[:300])
    expected = np.log(before.predict_proba(frame[NUMERIC_COLUMNS][300:])[:, 1]).mean()
    assert model.learning_curve_[-1]["score"] == pytest.approx(expected)


def test_fairness_rejects_absent_values():
    frame = FRAME[[*NUMERIC_COLUMNS, "binary"]].sample(1200, replace=True, random_state=0)
    frame["count"] = np.append(np.zeros(1199), 7)
    model = RidgeClassifier().fit(frame[NUMERIC_COLUMNS], frame.binary)
    for job in (fw.score, partial(fw.cross_val_score, error_score="raise")):
        attempt = partial(run_job, job, model, frame, target="binary", rows=500)
        with pytest.raises(fw.FoldwiseError, match="label 'Yes' is not one of the model's classes"):
            attempt(scoring=fw.disparate_impact(["Yes"], {"count": [0]}))
        with pytest.raises(fw.FoldwiseError, match="No row has 8 in the protected column 'count'"):
            attempt(scoring=fw.disparate_impact(["yes"], {"count": [7, 8]}))
        # Only the last row has this one.
        assert np.all(
            attempt(scoring=fw.accuracy_and_disparate_impact(["yes"], {"count": [7]})) > 0
        )


def test_fairness():
    # The tree predicts `said`. Privileged: men of 26 to 60; unprivileged: women of other ages.
    frame = pd.DataFrame(
        [
            ("m", 30, 1, 1),
            ("m", 60, 1, 1),
            ("m", 26, 1, 0),
            ("m", 40, 0, 0),
            ("f", 25, 1, 1),
            ("f", 61, 0, 1),
            ("f", 20, 0, 0),
            ("f", 70, 0, 0),
            ("f", 30, 1, 1),
            ("m", 20, 1, 1),
        ],
        columns=["sex", "age", "said", "hired"],
    )
    model = DecisionTreeClassifier().fit(frame[["said"]], frame.said)
    groups = {"sex": ["m"], "age": [(26, 60)]}
    scoring = {
        "plain": fw.disparate_impact([1], groups),
        "reversed": fw.disparate_impact([0], groups),
        "symmetric": fw.symmetric_disparate_impact([0], groups),
        "mixed": fw.accuracy_and_disparate_impact([1], groups, weight=0.25),
        "undefined": fw.accuracy_and_disparate_impact([1], {"sex": ["m", "f"]}),
    }
    expected = {
        "plain": 1 / 3,
        "reversed": 3,
        "symmetric": 1 / 3,
        "mixed": 0.75 * 0.8 + 0.25 / 3,
        "undefined": 0.4,
    }
    for rows in (3, 10):
        assert run_job(
            fw.score, model, frame, target="hired", scoring=scoring, rows=rows
        ) == pytest.approx(expected)


def test_fairness_cross_validation_matches_scikit_learn():
    frame = FRAME[[*NUMERIC_COLUMNS, "binary"]]
    scoring = fw.symmetric_disparate_impact(["yes"], {"count": [0, (3, 4)]})
    expected = cross_validate(
        RidgeClassifier(), frame[NUMERIC_COLUMNS], frame.binary, scoring=scoring
    )["test_score"]
    assert run_job(
        fw.cross_val_score, RidgeClassifier(), frame, target="binary", scoring=scoring, rows=70
    ) == pytest.approx(expected)
