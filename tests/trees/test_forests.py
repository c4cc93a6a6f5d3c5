"""Forests and bagging: samples, drawn features, out-of-bag estimates and the size of the model."""

import re
from functools import partialmethod

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.ensemble import (
    BaggingClassifier,
    BaggingRegressor,
    ExtraTreesClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.metrics import accuracy_score, r2_score
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support.jobs import call_without_warnings, run_job
from support.trees import AMOUNT, INCOMPLETE, ROW_COUNT, TARGETS, WEIGHTS, fit_blocks, fit_both

import foldwise as fw
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.table import Table
from foldwise.monoids.trees import averaging, grower, operator, small_splits


@pytest.fixture
def draws(monkeypatch):
    """How often each tree has drawn each row, as a function of no arguments."""
    counts, original = {}, averaging.RowSample.count_draws

    def count_draws(sample, block, weights):
        result = counts.setdefault(sample.seed, {})[block["index"]] = original(
            sample, block, weights
        )
        return result

    monkeypatch.setattr(averaging.RowSample, "count_draws", count_draws)
    return lambda: [
        np.concatenate([parts[key] for key in sorted(parts)]) for parts in counts.values()
    ]


def test_each_split_is_best_among_drawn_features(draws, monkeypatch):
    searches = {}

    def run(search, original, argument):
        splits, is_constant = original(search, argument)
        for index, node in enumerate(splits.node_ids):
            key = splits.children[0, 2 * index], splits.records["threshold"][index]
            searches[key] = search._features[search._node_ids == node][0]
        return splits, is_constant

    for search_class in (grower.SplitSearch, small_splits._SmallSearch):
        monkeypatch.setattr(search_class, "run", partialmethod(run, search_class.run))
    model = RandomForestRegressor(1, max_features=2, min_samples_leaf=51, random_state=0)
    [tree], [counts] = fit_blocks(model, INCOMPLETE, "amount").estimators_, draws()
    X, nodes = INCOMPLETE.to_numpy(), tree.tree_
    path, costs = (
        tree.decision_path(X).toarray() > 0,
        nodes.impurity * nodes.weighted_n_node_samples,
    )
    assert len({tuple(sorted(features)) for features in searches.values()}) > 3
    for node in np.flatnonzero(nodes.children_left >= 0):
        left, right, rows = nodes.children_left[node], nodes.children_right[node], path[:, node]
        features = searches[nodes.n_node_samples[left], nodes.threshold[node]]
        stump = DecisionTreeRegressor(max_depth=1, min_samples_leaf=51)
        best = stump.fit(X[rows][:, features], AMOUNT[rows], counts[rows]).tree_
        assert costs[left] + costs[right] == pytest.approx(
            best.impurity[1:] @ best.weighted_n_node_samples[1:]
        )


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (RandomForestClassifier(4, max_depth=3, max_samples=0.5), "label"),
        (RandomForestRegressor(4, max_depth=3, max_samples=700), "amounts"),
        (BaggingClassifier(DecisionTreeClassifier(max_depth=3), 4, max_features=3), "label"),
        (
            BaggingRegressor(DecisionTreeRegressor(max_depth=3), 4, bootstrap_features=True),
            "amount",
        ),
    ],
    ids=str,
)
def test_out_of_bag_estimates_use_undrawn_rows(model, target, draws):
    with pytest.warns(UserWarning, match="OOB"):
        fitted = fit_blocks(model.set_params(oob_score=True, random_state=0), INCOMPLETE, target)
    is_classifier, X, y = target == "label", INCOMPLETE.to_numpy(), TARGETS[target]
    subsets = getattr(fitted, "estimators_features_", [slice(None)] * 4)
    method = "predict_proba" if is_classifier else "predict"
    values = np.array(
        [
            getattr(tree, method)(X[:, columns]).T
            for tree, columns in zip(fitted, subsets, strict=True)
        ]
    )
    is_unused = np.array(draws()) == 0
    size = {None: ROW_COUNT, 0.5: ROW_COUNT // 2, 700: 700}[model.max_samples]
    assert [counts.sum() for counts in draws()] == [size] * 4
    expected = (np.einsum("t...r,tr->...r", values, is_unused) / is_unused.sum(axis=0).clip(1)).T
    if is_classifier:
        np.testing.assert_allclose(np.nan_to_num(fitted.oob_decision_function_), expected)
        assert fitted.oob_score_ == accuracy_score(y, fitted.classes_[expected.argmax(axis=1)])
    else:
        np.testing.assert_allclose(fitted.oob_prediction_, expected)
        assert fitted.oob_score_ == pytest.approx(r2_score(y, expected))
    assert not hasattr(fitted, "estimators_samples_")


def test_bootstrap_follows_weights(draws):
    weights = np.arange(ROW_COUNT) // 500 * WEIGHTS
    fit_blocks(RandomForestRegressor(8, max_depth=1, random_state=0), INCOMPLETE, "amount", weights)
    totals, expected = (
        array.reshape(3, -1).sum(axis=1) for array in (np.mean(draws(), axis=0), weights)
    )
    np.testing.assert_allclose(totals, ROW_COUNT * expected / expected.sum(), rtol=0.05)


@pytest.mark.parametrize(
    ("setting", "tolerance"), [("balanced", 0.05), ("balanced_subsample", 1e-12)]
)
def test_balanced_classes_have_equal_weight(setting, tolerance):
    model = RandomForestClassifier(2, max_depth=1, class_weight=setting, random_state=0)
    for tree in fit_blocks(model, INCOMPLETE, "label"):
        np.testing.assert_allclose(tree.tree_.value[0, 0], 1 / 3, atol=tolerance)


def test_forest_without_sampling_equals_scikit_learn():
    model = RandomForestRegressor(2, bootstrap=False, min_samples_leaf=20, random_state=0)
    actual, expected = fit_both(model, INCOMPLETE, "amount", WEIGHTS)
    np.testing.assert_allclose(actual.predict(INCOMPLETE), expected.predict(INCOMPLETE))
    assert [tree.get_params() for tree in actual] == [tree.get_params() for tree in expected]
    assert vars(expected).keys() <= vars(actual).keys()


def test_extra_trees_score_like_scikit_learn():
    model = ExtraTreesClassifier(6, min_samples_leaf=20, random_state=0)
    actual, y = fit_blocks(model, INCOMPLETE, "label"), TARGETS["label"]
    scores = [
        model.set_params(random_state=seed).fit(INCOMPLETE, y).score(INCOMPLETE, y)
        for seed in range(12)
    ]
    assert abs(actual.score(INCOMPLETE, y) - np.mean(scores)) < 3 * np.std(scores)


def test_small_forest_is_fitted_in_memory_by_default():
    model = RandomForestClassifier(3, random_state=0)
    actual = fit_blocks(model, INCOMPLETE, "label", collect=True)
    assert fw.last_report().steps[-1].fidelity == "in-memory"
    expected = model.fit(INCOMPLETE, TARGETS["label"])
    np.testing.assert_array_equal(
        actual.predict_proba(INCOMPLETE), expected.predict_proba(INCOMPLETE)
    )


def test_oversized_forest_is_refused_before_any_pass(monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.random(100_000), "y": rng.random(100_000) < 0.5})
    memory = psutil.Process().memory_info().rss + 400_000_000
    monkeypatch.setattr(operator.TreeOperator, "learn", None)
    with pytest.raises(fw.BudgetError, match="its 1,000 trees on 100,000 rows") as caught:
        run_job(fw.fit, RandomForestClassifier(1000), frame, target="y", memory=memory)
    size, leaf_rows = re.search(r"([\d.]+) GB.*min_samples_leaf=(\d+)", str(caught.value)).groups()

    def measure_forest(min_samples_leaf):
        forest = RandomForestClassifier(1, min_samples_leaf=min_samples_leaf).fit(
            frame[["x"]], frame.y
        )
        return 1000 * 112 * forest[0].tree_.node_count

    assert float(size) * 1e9 == pytest.approx(measure_forest(1), rel=0.5)
    assert 100e6 < measure_forest(int(leaf_rows)) < 300e6


def test_repeated_rows_bound_estimated_size():
    """The first rows are nearly all distinct, but a tree has no more leaves than the table has cells."""
    rng = np.random.default_rng(0)
    X, y = rng.integers(0, 70, (1000, 2)).astype(float), Table.from_array(rng.random((1000, 1)))
    size = operator.ModelSize(DecisionTreeRegressor(), 1, 10**7, 1.0, 1)
    low, likely = size.estimate_bytes(Batch(X, np.arange(1000), y))
    assert low < size.count_bytes(70**2) == pytest.approx(likely, rel=0.3)


def test_underestimated_forest_raises_after_first_tree(monkeypatch):
    monkeypatch.setattr(operator.ModelSize, "estimate_bytes", lambda size, sample: (0, 0))
    memory = psutil.Process().memory_info().rss + 400_000_000
    with pytest.raises(
        fw.BudgetError, match=r"its 10,000 trees .* [12]\.\d+ GB.* min_samples_leaf="
    ):
        call_without_warnings(
            fit_blocks, RandomForestRegressor(10_000), INCOMPLETE, "amount", memory=memory
        )
