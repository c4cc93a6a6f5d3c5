"""Predictions from bitmaps have the bits of the library's own."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from support.trees import INCOMPLETE, TARGETS, WITH_CATEGORIES

from foldwise.monoids.common import bitmap_trees, lightgbm_prediction
from foldwise.monoids.trees.histogram import prediction

LIGHTGBM = {"n_estimators": 4, "verbose": -1, "n_jobs": 1}
METHODS = "predict", "predict_proba", "decision_function"


@pytest.fixture
def row_counts(monkeypatch):
    """The number of rows in each prediction from bitmaps."""
    counts, original = [], bitmap_trees.BitmapEnsemble.add_predictions

    def record_rows(ensemble, X, scores):
        counts.append(len(X))
        original(ensemble, X, scores)

    monkeypatch.setattr(bitmap_trees.BitmapEnsemble, "add_predictions", record_rows)
    monkeypatch.setattr(bitmap_trees, "_GROUP_TREES", 3)
    monkeypatch.setattr(bitmap_trees, "_CHUNK_ROWS", 2500)
    return counts


@pytest.mark.parametrize(
    ("model", "X", "target", "uses_bitmaps"),
    [
        (HistGradientBoostingClassifier(max_iter=4), INCOMPLETE, "label", True),
        (
            HistGradientBoostingRegressor(max_iter=1, min_samples_leaf=999),
            INCOMPLETE,
            "amount",
            True,
        ),
        (HistGradientBoostingRegressor(max_iter=1), WITH_CATEGORIES, "amount", False),
        (LGBMClassifier(**LIGHTGBM), INCOMPLETE, "label", True),
        (LGBMClassifier(**LIGHTGBM), INCOMPLETE, "binary", True),
        (
            LGBMRegressor(**LIGHTGBM, num_leaves=128, min_child_samples=2),
            INCOMPLETE,
            "amount",
            True,
        ),
        (LGBMRegressor(**LIGHTGBM, min_child_samples=999), INCOMPLETE, "amount", True),
        (LGBMRegressor(**LIGHTGBM), WITH_CATEGORIES, "amount", False),
        (LGBMRegressor(**LIGHTGBM, objective="poisson"), INCOMPLETE, "positive", False),
        (LGBMRegressor(**LIGHTGBM, zero_as_missing=True), INCOMPLETE, "amount", False),
        (LGBMRegressor(**LIGHTGBM, linear_tree=True), INCOMPLETE, "amount", False),
        (
            LGBMRegressor(**LIGHTGBM, boosting_type="rf", colsample_bytree=0.5),
            INCOMPLETE,
            "amount",
            False,
        ),
    ],
)
def test_predictions_equal_library(model, X, target, uses_bitmaps, row_counts):
    model.fit(X, TARGETS[target])
    rng = np.random.default_rng(0)
    X = X.sample(5001, replace=True, random_state=0, ignore_index=True)
    for value in (np.nan, np.inf, -np.inf, 0.0, 1e-36, -float(np.float32(1e-35))):
        X[list(INCOMPLETE)] = X[list(INCOMPLETE)].mask(rng.random((len(X), 4)) < 0.03, value)
    module = lightgbm_prediction if hasattr(model, "booster_") else prediction
    accelerated = module.create_bitmap_model(model)
    for method in filter(lambda name: hasattr(model, name), METHODS):
        np.testing.assert_array_equal(getattr(accelerated, method)(X), getattr(model, method)(X))
    assert set(row_counts) == ({len(X)} if uses_bitmaps else set())
