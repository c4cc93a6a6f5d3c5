"""The search in small nodes finds splits as good as scikit-learn's, also where they tie."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from support.jobs import run_job
from support.trees import INCOMPLETE, WEIGHTS, assert_same_tree, fit_blocks, fit_both

import foldwise as fw
from foldwise.monoids.trees import config, grower, small_splits

ROW_COUNT = 500
WEIGHT_MAKERS = [
    lambda rng: np.ones(ROW_COUNT),
    lambda rng: rng.integers(0, 4, ROW_COUNT),
    lambda rng: rng.integers(1, 10**9, ROW_COUNT),
    lambda rng: 1e-20 * rng.lognormal(sigma=2, size=ROW_COUNT),
]


def compute_cost(tree, node):
    """Return the weighted impurity of the children of `node`, or its own if it is a leaf."""
    costs = tree.impurity * tree.weighted_n_node_samples / tree.weighted_n_node_samples[node]
    children = [tree.children_left[node], tree.children_right[node]]
    return costs[children].sum() if children[0] >= 0 else costs[node]


@pytest.mark.parametrize("seed", range(12))
def test_each_split_is_optimal(seed, monkeypatch):
    monkeypatch.setattr(small_splits, "_CHUNK_SIZE", 3000)
    monkeypatch.setattr(grower, "build_subtree", None)
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROW_COUNT, 5))
    signal = X[:, :2] + X[:, 2:4] + rng.normal(size=(ROW_COUNT, 2))
    X[:, :3] = (X[:, :3] * [1, 4, 15]).round()
    X[rng.random(X.shape) < [0.3, 0, 0.1, 0.1, 1]] = np.nan
    model, y = [
        (DecisionTreeClassifier(), signal[:, :1].astype(int)),
        (DecisionTreeClassifier(criterion="entropy"), (signal / 2).astype(int)),
        (DecisionTreeRegressor(), 50 + signal[:, : 1 + seed % 2]),
    ][seed % 3]
    weights, targets = WEIGHT_MAKERS[seed % 4](rng), ["y", "z"][: y.shape[1]]
    frame = pd.DataFrame(X).add_prefix("x").assign(**dict(zip(targets, y.T, strict=True)))
    options = {"target": targets, "sample_weight": "weight", "collect": False}
    model.set_params(min_samples_leaf=12, random_state=0)
    tree = run_job(fw.fit, model, frame.assign(weight=weights), **options).tree_
    paths = tree.decision_path(X.astype(np.float32)).toarray().T & (weights > 0)
    assert tree.node_count > 30
    for node, rows in enumerate(paths > 0):
        stump = clone(model).set_params(max_depth=1).fit(X[rows], y[rows], weights[rows]).tree_
        assert tree.n_node_samples[node] == rows.sum()
        assert tree.weighted_n_node_samples[node] == pytest.approx(weights[rows].sum(), 1e-9, 0)
        assert compute_cost(tree, node) == pytest.approx(compute_cost(stump, 0), abs=1e-9)


def test_negative_class_weight_raises():
    with pytest.raises(ValueError, match="must not have a negative weight"):
        fit_blocks(DecisionTreeClassifier(class_weight={"low": -1}), INCOMPLETE, "label")


@pytest.mark.parametrize("max_leaf_nodes", [None, 70])
def test_scikit_learn_builder_gives_same_tree(max_leaf_nodes, monkeypatch):
    monkeypatch.setattr(config, "SMALL_ROWS", 0)
    model = DecisionTreeRegressor(min_samples_leaf=10, max_leaf_nodes=max_leaf_nodes)
    assert_same_tree(*fit_both(model, INCOMPLETE, "amount", WEIGHTS))
