"""AdaBoost and gradient boosting equal scikit-learn's where they draw no random numbers."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.ensemble import (
    AdaBoostClassifier,
    AdaBoostRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
)
from sklearn.tree import DecisionTreeClassifier
from support.trees import AMOUNT, COMPLETE, INCOMPLETE, WEIGHTS, fit_blocks, fit_both

ROUNDS = {"n_estimators": 3, "max_depth": 2, "min_samples_leaf": 30, "random_state": 0}


@pytest.mark.parametrize(
    ("model", "target", "weights"),
    [
        (GradientBoostingRegressor(**ROUNDS), "amount", WEIGHTS),
        (GradientBoostingRegressor(loss="absolute_error", **ROUNDS), "amount", WEIGHTS),
        (GradientBoostingRegressor(loss="huber", **ROUNDS), "amount", None),
        (GradientBoostingRegressor(loss="quantile", init="zero", **ROUNDS), "amount", WEIGHTS),
        (GradientBoostingClassifier(**ROUNDS), "binary", None),
        (GradientBoostingClassifier(loss="exponential", **ROUNDS), "binary", WEIGHTS),
        (GradientBoostingClassifier(**ROUNDS | {"n_estimators": 2}), "label", WEIGHTS),
    ],
    ids=lambda value: getattr(value, "loss", None),
)
def test_gradient_boosting_equals_scikit_learn(model, target, weights):
    actual, expected = fit_both(model, COMPLETE, target, weights)
    method = "predict" if target == "amount" else "decision_function"
    np.testing.assert_allclose(
        *(getattr(model, method)(COMPLETE) for model in (actual, expected)), atol=1e-12
    )
    np.testing.assert_allclose(actual.train_score_, expected.train_score_)
    np.testing.assert_allclose(actual.feature_importances_, expected.feature_importances_)


def test_gradient_boosting_subsamples_and_stops_early():
    options = {
        "subsample": 0.5,
        "n_iter_no_change": 2,
        "learning_rate": 1,
        "validation_fraction": 0.2,
    }
    model = GradientBoostingRegressor(**ROUNDS | options | {"n_estimators": 50, "tol": 0.02})
    actual, expected = fit_both(model, COMPLETE, "amount")
    assert 2 < actual.n_estimators_ == len(actual.estimators_) == len(actual.oob_scores_) < 20
    assert actual.estimators_[0, 0].tree_.n_node_samples[0] == pytest.approx(600, abs=30)
    assert actual.oob_improvement_[0] == pytest.approx(expected.oob_improvement_[0], rel=0.3)
    assert actual.score(COMPLETE, AMOUNT) == pytest.approx(
        expected.score(COMPLETE, AMOUNT), abs=0.06
    )


@pytest.mark.filterwarnings("ignore:divide by zero")
def test_adaboost_classifier_equals_scikit_learn():
    model = AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=2), n_estimators=4, learning_rate=0.7
    )
    actual, expected = fit_both(
        model, COMPLETE, "label", WEIGHTS * (np.arange(len(WEIGHTS)) % 9 > 0)
    )
    np.testing.assert_allclose(actual.estimator_weights_, expected.estimator_weights_)
    np.testing.assert_allclose(actual.predict_proba(COMPLETE), expected.predict_proba(COMPLETE))


def test_gradient_boosting_requires_two_weighted_classes():
    with pytest.raises(ValueError, match="1 class with a non-zero weight"):
        fit_blocks(GradientBoostingClassifier(), COMPLETE, "binary", 1.0 * (AMOUNT > 1))


def test_adaboost_stops_at_perfect_tree():
    actual, expected = fit_both(AdaBoostClassifier(), (AMOUNT > 1).to_frame("x"), "binary")
    assert len(actual) == len(expected) == 1
    np.testing.assert_array_equal(actual.estimator_errors_, expected.estimator_errors_)


@pytest.mark.parametrize("loss", ["linear", "square", "exponential"])
def test_adaboost_regressor_weights_equal_scikit_learn_on_same_trees(loss, monkeypatch):
    model = AdaBoostRegressor(n_estimators=3, loss=loss, learning_rate=0.8, random_state=0)
    actual, expected = fit_blocks(model, COMPLETE, "amount", WEIGHTS), clone(model)
    trees = iter(actual.estimators_)
    monkeypatch.setattr(
        type(actual[0]), "fit", lambda tree, X, y: vars(tree).update(vars(next(trees)))
    )
    expected.fit(COMPLETE, AMOUNT, WEIGHTS)
    np.testing.assert_allclose(actual.estimator_weights_, expected.estimator_weights_)
    assert [tree.tree_.n_node_samples[0] for tree in actual] == [len(AMOUNT)] * 3


@pytest.mark.parametrize("model", [AdaBoostRegressor(), GradientBoostingRegressor()])
def test_missing_value_in_late_row_raises(model):
    with pytest.raises(ValueError, match="NaN"):
        fit_blocks(
            model, COMPLETE.where(COMPLETE.index.to_series() < 1400, INCOMPLETE, axis=0), "amount"
        )
