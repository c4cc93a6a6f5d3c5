"""Trees grow on the executors, to the same bits as in one process."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestRegressor
from support.trees import INCOMPLETE, WEIGHTS, fit_blocks, small_stages  # noqa: F401

from foldwise.flows.spark.blocks import SparkBlocks
from foldwise.flows.training.local_blocks import LocalBlocks
from foldwise.monoids.trees import config


@pytest.mark.parametrize(
    ("model", "target", "method"),
    [
        (RandomForestRegressor(1, max_features=3, min_samples_leaf=40), "amount", "predict"),
        (HistGradientBoostingClassifier(max_iter=2, max_leaf_nodes=2), "binary", "predict_proba"),
    ],
)
def test_trees_match_across_backends(model, target, method, spark, monkeypatch):
    monkeypatch.setattr(config, "BUCKET_BYTES", 66_000)
    X, model = INCOMPLETE.round(1), model.set_params(random_state=0)
    expected = fit_blocks(model, X, target, WEIGHTS)
    monkeypatch.delattr(LocalBlocks, "__init__")
    shuffle, failures = SparkBlocks.shuffle, [True]

    def lose_blocks_once(blocks, *arguments):
        if failures and failures.pop():
            blocks._blocks.rdd._jrdd.unpersist(True)  # as if their executors were lost
        return shuffle(blocks, *arguments)

    monkeypatch.setattr(SparkBlocks, "shuffle", lose_blocks_once)
    actual = fit_blocks(model, X, target, WEIGHTS, backend="spark")
    np.testing.assert_array_equal(getattr(actual, method)(X), getattr(expected, method)(X))
