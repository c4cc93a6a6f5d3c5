"""Tables and helpers for trees, with sizes so small that a test passes through every stage."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from support.jobs import run_job

import foldwise as fw
from foldwise.monoids import blocks
from foldwise.monoids.trees import codes, config

ROW_COUNT = 1500
_rng = np.random.default_rng(0)
COMPLETE = pd.DataFrame(
    {
        "normal": _rng.normal(size=ROW_COUNT),
        "level": _rng.integers(0, 12, ROW_COUNT),
        "inflated": _rng.exponential(size=ROW_COUNT) * (_rng.random(ROW_COUNT) < 0.6),
        "rounded": _rng.normal(size=ROW_COUNT).round(1),
    }
)
INCOMPLETE = COMPLETE.mask(_rng.random(COMPLETE.shape) < [0.1, 0, 0, 0.2])
AMOUNT = (COMPLETE.normal + COMPLETE.level % 5 / 3 + np.sin(3 * COMPLETE.inflated)) + _rng.normal(
    size=ROW_COUNT
)
TARGETS = {
    "amount": AMOUNT,
    "positive": np.exp(AMOUNT / 2),
    "binary": AMOUNT > 1,
    "label": pd.Series(np.array(["low", "mid", "high"])[np.digitize(AMOUNT, [0, 1.5])]),
    "amounts": pd.DataFrame({"first": AMOUNT, "second": AMOUNT * COMPLETE.rounded}),
    "labels": pd.DataFrame({"first": np.digitize(AMOUNT, [0, 1]), "second": 1 * (AMOUNT**2 > 1)}),
}
#: Random weights make ties between splits unlikely.
WEIGHTS = _rng.uniform(0.1, 2, ROW_COUNT)
WITH_CATEGORIES = INCOMPLETE.assign(
    kind=pd.Categorical(np.array(["u", "v", "w", None])[(3 * AMOUNT).astype(int) % 4]),
    **{f"is_{level}": 1.0 * (COMPLETE.level == level) for level in range(4)},
)


@pytest.fixture(autouse=True)
def small_stages(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK_ROWS", 600)
    monkeypatch.setattr(codes, "_MAX_VALUES", 100)
    monkeypatch.setattr(codes, "_MAX_RANGES", 32)
    monkeypatch.setattr(config, "BUCKET_BYTES", 35_000)
    monkeypatch.setattr(config, "SUBTREE_ROWS", 100)
    monkeypatch.setattr(config, "RANGED_SUBTREE_ROWS", 100)


def fit_blocks(model, X, target, weights=None, **options):
    """Fit out of core, on the target with that name."""
    y = TARGETS[target]
    names = list(y) if y.ndim == 2 else "y"
    frame = X.join(y if y.ndim == 2 else y.rename("y"))
    if weights is not None:
        frame, options = frame.assign(weight=weights), options | {"sample_weight": "weight"}
    return run_job(fw.fit, model, frame, target=names, rows=300, **{"collect": False} | options)


def fit_both(model, X, target, weights=None):
    """Return the out-of-core model and scikit-learn's."""
    metadata = {} if weights is None else {"sample_weight": weights}
    expected = clone(model).fit(X, TARGETS[target], **metadata)
    return fit_blocks(model, X, target, weights), expected


def assert_same_tree(actual, expected):
    actual, expected = actual.tree_.__getstate__(), expected.tree_.__getstate__()
    assert (actual["node_count"], actual["max_depth"]) == (
        expected["node_count"],
        expected["max_depth"],
    )
    np.testing.assert_allclose(actual["values"], expected["values"], atol=1e-9)
    is_split = expected["nodes"]["left_child"] >= 0
    for name in expected["nodes"].dtype.names:
        # Best-first growth leaves the fields of an unused split in its leaf.
        rows = (
            is_split
            if name in ("missing_go_to_left", "split_kind", "left_cat_bitset")
            else slice(None)
        )
        np.testing.assert_allclose(
            actual["nodes"][name][rows], expected["nodes"][name][rows], atol=1e-9, err_msg=name
        )
