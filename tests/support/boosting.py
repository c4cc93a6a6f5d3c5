"""A small table on which boosting overfits within a few rounds, and comparisons of boosted models."""

import numpy as np
import pandas as pd
import pytest

XGBOOST = {"n_estimators": 30, "learning_rate": 0.6, "max_depth": 3, "n_jobs": 1, "random_state": 3}
LIGHTGBM = {**XGBOOST, "min_child_samples": 5, "verbose": -1}


def make_table(row_count, seed):
    """Return the features x0, x1 and kind, the targets amount and label, and weight and group."""
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(generator.integers(-15, 15, (row_count, 2)) / 10).add_prefix("x")
    frame["kind"] = pd.Categorical(generator.choice([*"abc"], row_count))
    frame["amount"] = (
        frame.x0 + frame.x1**2 + (frame.kind == "b") + generator.normal(size=row_count)
    )
    frame["label"] = np.digitize(frame.amount, [0.5, 2])
    frame["weight"] = generator.integers(1, 4, row_count).astype(float)
    return frame.assign(group=generator.integers(40, size=row_count))


def assert_same_rounds(actual, expected, X):
    """Assert equal predictions, best rounds and validation curves."""
    method = "predict_proba" if hasattr(expected, "predict_proba") else "predict"
    np.testing.assert_allclose(getattr(actual, method)(X), getattr(expected, method)(X), atol=1e-5)
    for name in ("best_iteration", "best_iteration_", "n_estimators", "n_estimators_", "n_iter_"):
        assert getattr(actual, name, None) == getattr(expected, name, None), name
    actual_curves = getattr(actual, "evals_result_", {})
    assert actual_curves.keys() == getattr(expected, "evals_result_", {}).keys()
    for name, curves in actual_curves.items():
        assert list(curves) == list(expected.evals_result_[name])
        for metric, scores in curves.items():
            assert scores == pytest.approx(expected.evals_result_[name][metric], abs=1e-5)
    for name, scores in getattr(expected, "best_score_", {}).items():
        assert actual.best_score_[name] == pytest.approx(scores)
    assert getattr(actual, "best_score", 0) == pytest.approx(getattr(expected, "best_score", 0))
