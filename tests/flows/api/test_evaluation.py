"""`evaluate`, `permutation_importance`, and results in a notebook."""

import json

import joblib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn import inspection, metrics
from sklearn.calibration import calibration_curve
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.jobs import FEATURES, make_preprocessed_pipeline, run_job
from support.tables import NUMERIC_COLUMNS, make_table, make_table_subset

import foldwise as fw
from foldwise.cli import main
from foldwise.flows.api import permutation_importance

pytestmark = pytest.mark.usefixtures("one_worker")


def fit_and_evaluate(model, target, frame=None, **options):
    frame = make_table() if frame is None else frame
    X, y = frame[NUMERIC_COLUMNS], frame[target]
    return run_job(fw.evaluate, model.fit(X, y), frame, target=target, rows=150, **options), X, y


def score_first_rows(model, X, y):
    return model.score(X[:50], y[:50])


@pytest.mark.parametrize("pos_label", [None, "no"])
def test_binary_evaluation_equals_scikit_learn(pos_label):
    model = LogisticRegression()
    result, X, y = fit_and_evaluate(model, "binary", pos_label=pos_label)
    is_positive, column = y == (pos_label or "yes"), int(pos_label is None)
    for name, estimator in (("model", model), ("constant", DummyClassifier().fit(X, y))):
        scores, predicted = estimator.predict_proba(X)[:, column], estimator.predict(X)
        expected = {
            "accuracy": metrics.accuracy_score(y, predicted),
            "recall": metrics.recall_score(y, predicted, pos_label=result.pos_label),
            "roc_auc": metrics.roc_auc_score(is_positive, scores),
            "average_precision": metrics.average_precision_score(is_positive, scores),
            "log_loss": metrics.log_loss(is_positive, scores),
            "brier_score": metrics.brier_score_loss(is_positive, scores),
        }
        assert result.scores[name][list(expected)].to_dict() == pytest.approx(expected)
    np.testing.assert_array_equal(
        result.confusion_matrix, metrics.confusion_matrix(y, model.predict(X))
    )
    scores = model.predict_proba(X)[:, column]
    roc, precision, calibration = (
        plot(Figure().add_subplot())
        for plot in (result.plot_roc, result.plot_precision_recall, result.plot_calibration)
    )
    np.testing.assert_allclose(
        (roc.fpr, roc.tpr), metrics.roc_curve(is_positive, scores, drop_intermediate=False)[:2]
    )
    np.testing.assert_allclose(
        (precision.precision, precision.recall),
        metrics.precision_recall_curve(is_positive, scores)[:2],
    )
    expected = calibration_curve(is_positive, scores, n_bins=10, strategy="uniform")
    np.testing.assert_allclose((calibration.prob_true, calibration.prob_pred), expected)


def test_weighted_regression_evaluation():
    result, X, y = fit_and_evaluate(model := Ridge(), "amount", sample_weight="weight")
    weights, residuals = make_table().weight, y - model.predict(X)
    deviations = y - np.average(y, weights=weights)
    expected = [np.average(abs(errors), weights=weights) for errors in (residuals, deviations)]
    assert result.scores.loc["mean_absolute_error"].tolist() == pytest.approx(expected)
    display = result.plot_residuals(Figure().add_subplot())
    np.testing.assert_allclose(display.y_true - display.y_pred, residuals)
    with pytest.raises(fw.FoldwiseError, match="needs a classifier"):
        result.plot_roc()


def test_metrics_with_unknown_class():
    frame = make_table()
    model = GaussianNB().fit(frame[NUMERIC_COLUMNS], frame.label)
    frame.loc[0, "label"] = "new"
    with pytest.warns(UserWarning, match="is not defined on these rows"):
        result = run_job(fw.evaluate, model, frame, target="label")
    assert result.labels.tolist() == ["high", "low", "mid", "new"]
    assert result.scores.model.isna().sum() == 3
    assert result.scores.model.accuracy == model.score(frame[NUMERIC_COLUMNS], frame.label)


def test_command_prints_table_and_writes_page_with_escaped_labels(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = make_table_subset(NUMERIC_COLUMNS, "binary").replace({"yes": "<script>$\\bad{$"})
    frame.to_csv("data.csv", index=False)
    joblib.dump(RidgeClassifier().fit(frame[NUMERIC_COLUMNS], frame.binary), "model.joblib")
    options = [
        "data.csv",
        "--target",
        "binary",
        "--pos-label",
        "<script>$\\bad{$",
        "--no-orchestrate",
    ]
    assert main(["evaluate", "model.joblib", *options]) == 0
    assert "average_precision" in capsys.readouterr().out
    page = (tmp_path / "evaluation.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert page.count("<img") == 3


def test_command_names_metric_and_takes_positive_label(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = make_table_subset(NUMERIC_COLUMNS).assign(
        y=np.where(make_table().binary == "yes", 7, 3)
    )
    frame.to_csv("data.csv", index=False)
    command = ["cv", "data.csv", "--target", "y", "--cv", "2", "--no-orchestrate"]
    assert main(command) == 0
    assert "\naccuracy: 0." in capsys.readouterr().out
    assert main([*command, "--scoring", "recall", "--pos-label", "3", "--json"]) == 0
    scorer = metrics.make_scorer(metrics.recall_score, pos_label=3)
    expected = cross_val_score(
        fw.default_pipeline(frame, target="y"),
        frame[NUMERIC_COLUMNS],
        frame.y,
        cv=2,
        scoring=scorer,
    )
    assert json.loads(capsys.readouterr().out)["scores"]["recall"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model", "target", "scoring"),
    [
        (Ridge(), "amount", None),
        (RidgeClassifier(), "binary", ["roc_auc", "accuracy"]),
        (Ridge(), "amount", score_first_rows),
    ],
)
def test_permutation_importance_equals_scikit_learn(model, target, scoring):
    frame = make_table_subset([*FEATURES, "note"], target)
    X, y, options = (
        frame.drop(columns=target),
        frame[target],
        {"scoring": scoring, "n_repeats": 2, "random_state": 3},
    )
    model = make_preprocessed_pipeline(model).fit(X, y)
    actual = run_job(fw.permutation_importance, model, frame, target=target, rows=250, **options)
    expected = inspection.permutation_importance(model, X, y, **options)
    if isinstance(scoring, list):
        actual, expected = actual["roc_auc"], expected["roc_auc"]
    np.testing.assert_allclose(actual.importances, expected.importances, atol=1e-9)


def test_permutation_importance_shuffles_across_batches_of_sorted_rows(monkeypatch):
    monkeypatch.setattr(permutation_importance, "_MAX_SAMPLE_ROWS", 1)
    frame = pd.DataFrame({"x": np.arange(6000) // 1000, "y": np.arange(6000) // 1000})
    result = run_job(
        fw.permutation_importance,
        Ridge(0).fit(frame[["x"]], frame.y),
        frame,
        target="y",
        rows=1000,
        n_repeats=2,
        random_state=0,
    )
    assert result.importances_mean == pytest.approx([2], rel=0.1)


def test_plain_scorer_of_inner_search_gets_transformed_rows():
    frame = make_table_subset(NUMERIC_COLUMNS, "amount")
    model = make_pipeline(
        StandardScaler(), GridSearchCV(Ridge(), {"alpha": [1]}, cv=2, scoring=score_first_rows)
    )
    actual = run_job(fw.fit, model, frame, target="amount", rows=150, collect=False)
    assert actual[-1].best_score_ == pytest.approx(
        model.fit(frame[NUMERIC_COLUMNS], frame.amount)[-1].best_score_
    )


def test_search_result_predicts_scores_and_renders():
    frame = make_table_subset(NUMERIC_COLUMNS, "amount")
    X, y, options = (
        frame[NUMERIC_COLUMNS],
        frame.amount,
        {"cv": 2, "scoring": "neg_mean_absolute_error"},
    )
    pipeline, grid = make_pipeline(Ridge()), {"ridge__alpha": [1, 900], "memory": [None]}
    result = run_job(fw.search, pipeline, grid, frame, target="amount", **options)
    assert "<td>Ridge</td>" in fw.last_report()._repr_html_()
    expected = GridSearchCV(pipeline, grid, **options).fit(X, y)
    np.testing.assert_allclose(result.predict(X), expected.predict(X))
    np.testing.assert_allclose(run_job(fw.predict, result, frame), expected.predict(X))
    for score in (
        result.score(X, y),
        run_job(fw.score, result, frame, target="amount"),
        run_job(fw.score, expected, frame, target="amount"),
    ):
        assert score == pytest.approx(expected.score(X, y))
    result.cv_results_["params"][0]["memory"] = "<b>"
    assert "memory=&lt;b&gt;" in result._repr_html_()
