"""With all features and no ties, a tree is scikit-learn's, node for node."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor, ExtraTreeRegressor
from support.jobs import run_job
from support.trees import (
    AMOUNT,
    COMPLETE,
    INCOMPLETE,
    TARGETS,
    WEIGHTS,
    WITH_CATEGORIES,
    assert_same_tree,
    fit_blocks,
    fit_both,
)

import foldwise as fw
from foldwise.monoids.trees import grower, splits

LEAVES = {"min_samples_leaf": 15, "random_state": 0}
# Pure nodes make splits tie, so classifiers stop before they have any.
LARGE_LEAVES = {"min_samples_leaf": 60, "random_state": 0}


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"max_leaf_nodes": 20},
        {"max_leaf_nodes": 70, "min_samples_leaf": 8},
        {"max_depth": 5},
        {"ccp_alpha": 0.005},
        {"min_impurity_decrease": 0.003},
        {"min_weight_fraction_leaf": 0.02, "min_samples_split": 0.05},
        {"monotonic_cst": [1, 0, 0, -1]},
        {"categorical_features": ["level"]},
    ],
    ids=str,
)
def test_regression_tree_equals_scikit_learn(parameters):
    model = DecisionTreeRegressor(**LEAVES | parameters)
    actual, expected = fit_both(model, INCOMPLETE, "amount", WEIGHTS)
    assert fw.last_report().steps[-1].fidelity == "equivalent"
    assert_same_tree(actual, expected)
    np.testing.assert_allclose(actual.feature_importances_, expected.feature_importances_)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (DecisionTreeRegressor(criterion="poisson", **LEAVES), "positive"),
        (DecisionTreeRegressor(**LEAVES), "amounts"),
        (DecisionTreeClassifier(**LARGE_LEAVES), "label"),
        (
            DecisionTreeClassifier(criterion="entropy", class_weight="balanced", **LARGE_LEAVES),
            "label",
        ),
        (DecisionTreeClassifier(class_weight=[{0: 2}, {1: 3}], **LARGE_LEAVES), "labels"),
        (DecisionTreeClassifier(monotonic_cst=[1, 0, 0, 0], **LARGE_LEAVES), "binary"),
    ],
    ids=str,
)
def test_criterion_equals_scikit_learn(model, target):
    actual, expected = fit_both(model, INCOMPLETE, target, WEIGHTS)
    assert_same_tree(actual, expected)
    np.testing.assert_equal(getattr(actual, "classes_", None), getattr(expected, "classes_", None))


def test_text_categories_predict_like_scikit_learn():
    model = DecisionTreeRegressor(categorical_features="from_dtype", **LEAVES)
    actual, expected = fit_both(model, WITH_CATEGORIES, "amount", WEIGHTS)
    assert (actual.tree_.feature == list(WITH_CATEGORIES).index("kind")).any()
    np.testing.assert_allclose(actual.predict(WITH_CATEGORIES), expected.predict(WITH_CATEGORIES))


def test_sparse_input_equals_scikit_learn():
    columns = make_column_transformer(
        (OneHotEncoder(), ["level"]), remainder="passthrough", sparse_threshold=1
    )
    actual, expected = fit_both(
        make_pipeline(columns, DecisionTreeRegressor(**LEAVES)), COMPLETE, "amount"
    )
    np.testing.assert_allclose(actual.predict(COMPLETE), expected.predict(COMPLETE))
    assert actual[-1].tree_.node_count == expected[-1].tree_.node_count


@pytest.mark.parametrize("seed", range(4))
def test_small_summaries_give_same_tree_on_extreme_values(seed, monkeypatch):
    """Cells are then refined in several steps, and the nodes of a level take several passes."""
    for module in (grower, splits):
        monkeypatch.setattr(module, "MAX_SUMMARY_SIZE", 400)
    rng, row_count = np.random.default_rng(seed), len(AMOUNT)
    X = pd.DataFrame(
        {
            "wide": rng.choice([-1, 1], row_count) * 10 ** rng.uniform(-30, 30, row_count),
            "close": rng.integers(0, 300, row_count) * 6e-8,
            "tied": np.where(rng.random(row_count) < 0.8, 7.0, AMOUNT + rng.normal(size=row_count)),
            "empty": np.nan,
            "constant": -0.0,
        }
    )
    model = DecisionTreeRegressor(min_samples_leaf=100, random_state=0)
    assert_same_tree(*fit_both(model, X, "amount", WEIGHTS))


@pytest.mark.parametrize("splitter", ["best", "random"])
def test_draws_continue_after_constant_features(splitter):
    X = pd.DataFrame(np.ones((len(AMOUNT), 12))).add_prefix("x").assign(x7=AMOUNT.round())
    tree = fit_blocks(DecisionTreeRegressor(splitter=splitter, max_features=1), X.copy(), "amount")
    np.testing.assert_allclose(tree.predict(X), AMOUNT.groupby(X.x7).transform("mean"))


def test_random_splits_match_decision_paths():
    model = ExtraTreeRegressor(categorical_features=["level", "kind"], **LEAVES)
    tree = fit_blocks(model, WITH_CATEGORIES, "amount")
    path = tree.decision_path(WITH_CATEGORIES)
    assert (tree.tree_.split_kind == 2).any()
    np.testing.assert_array_equal(tree.tree_.n_node_samples, np.ravel(path.sum(axis=0)))
    np.testing.assert_allclose(
        tree.tree_.value.ravel(), path.T @ AMOUNT / tree.tree_.n_node_samples
    )
    assert tree.tree_.n_node_samples.min() >= LEAVES["min_samples_leaf"]


@pytest.mark.parametrize(
    ("X", "y", "criterion", "message"),
    [
        (COMPLETE.replace(COMPLETE.normal.iloc[-1], 1e39), AMOUNT, "squared_error", "infinity"),
        (COMPLETE, AMOUNT.replace(AMOUNT.iloc[-1], np.inf), "squared_error", "infinity"),
        (COMPLETE, TARGETS["positive"].mask(AMOUNT.index == 1400, -1), "poisson", "negative"),
        (COMPLETE, 0 * AMOUNT, "poisson", "not positive"),
    ],
)
def test_invalid_value_in_late_row_raises(X, y, criterion, message):
    with pytest.raises(ValueError, match=message):
        model = DecisionTreeRegressor(criterion=criterion)
        run_job(fw.fit, model, (X, y.rename("y")), rows=300, collect=False)
