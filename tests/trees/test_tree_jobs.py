"""Trees in jobs: schedules, resuming, folds, shared blocks and a full disk."""

import errno
import os
import pickle
from unittest import mock

import joblib
import numpy as np
import pytest
from sklearn.ensemble import (
    AdaBoostRegressor,
    GradientBoostingRegressor,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestRegressor,
)
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit
from sklearn.tree import DecisionTreeRegressor
from support.jobs import run_job, use_workers
from support.trees import AMOUNT, COMPLETE, WEIGHTS, fit_blocks

import foldwise as fw
from foldwise.flows.runtime import block_files
from foldwise.flows.training import local_blocks
from foldwise.flows.training.local_blocks import LocalBlocks

MODELS = [
    DecisionTreeRegressor(min_samples_leaf=10, max_features=2),
    RandomForestRegressor(2, min_samples_leaf=10, max_features=2, oob_score=True),
    GradientBoostingRegressor(n_estimators=2, max_depth=2, loss="huber", subsample=0.7),
    AdaBoostRegressor(n_estimators=3),
    HistGradientBoostingRegressor(max_iter=3, max_features=0.5, early_stopping=True),
]
DATA = COMPLETE, AMOUNT.rename("y")


class PassCounter:
    """Counts the passes over blocks, and interrupts the job before pass number `stop_at`."""

    def __init__(self, monkeypatch):
        self.count, self.stop_at, original = 0, None, LocalBlocks.aggregate

        def aggregate(blocks, lift):
            self.count += 1
            if self.count == self.stop_at:
                raise KeyboardInterrupt
            return original(blocks, lift)

        monkeypatch.setattr(LocalBlocks, "aggregate", aggregate)


@pytest.mark.filterwarnings("ignore:Some inputs do not have OOB")
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_resume_on_other_schedule_gives_same_bits(model, tmp_path, monkeypatch):
    passes, model = PassCounter(monkeypatch), model.set_params(random_state=0)
    expected = fit_blocks(model, COMPLETE, "amount", WEIGHTS)
    total, passes.count, passes.stop_at = passes.count, 0, int(0.8 * passes.count)
    with pytest.raises(KeyboardInterrupt):
        fit_blocks(model, COMPLETE, "amount", WEIGHTS, store=tmp_path)
    passes.count, passes.stop_at = 0, None
    monkeypatch.setattr(joblib, "cpu_count", lambda **_: 1)
    actual = fit_blocks(
        model, COMPLETE, "amount", WEIGHTS, store=tmp_path, fuse=False, priority="step"
    )
    assert 0 < passes.count < 0.75 * total
    np.testing.assert_array_equal(actual.predict(COMPLETE), expected.predict(COMPLETE))
    for name in ("oob_score_", "train_score_", "validation_score_", "estimator_weights_"):
        np.testing.assert_array_equal(getattr(actual, name, 0), getattr(expected, name, 0))
    assert b"foldwise." not in pickle.dumps(actual)


def test_buckets_in_child_processes_give_same_bits(monkeypatch):
    model = DecisionTreeRegressor(min_samples_leaf=10, max_features=2, random_state=0)
    expected = fit_blocks(model, COMPLETE, "amount")
    monkeypatch.setattr(local_blocks, "_MIN_FORKED_BYTES", 0)
    monkeypatch.setattr(local_blocks, "_MAX_KEYS_PER_CHILD", 1)
    with use_workers(2), mock.patch("os.fork", side_effect=os.fork) as fork:
        actual = fit_blocks(model, COMPLETE, "amount")
    assert fork.call_count > 2
    np.testing.assert_array_equal(actual.predict(COMPLETE), expected.predict(COMPLETE))


@pytest.mark.parametrize(
    ("model", "encodings_per_fold"),
    [
        (DecisionTreeRegressor(), 1),
        (HistGradientBoostingRegressor(max_iter=2, early_stopping=True), 2),
    ],
)
def test_candidates_share_blocks_and_match_scikit_learn(model, encodings_per_fold, monkeypatch):
    encodings, original = [], LocalBlocks.__init__
    monkeypatch.setattr(
        LocalBlocks, "__init__", lambda *arguments: encodings.append(original(*arguments))
    )
    model.set_params(min_samples_leaf=40, random_state=0)
    options = {"cv": KFold(3, shuffle=True, random_state=0), "refit": False}
    grid = {"max_leaf_nodes": [3, 6]}
    actual = run_job(fw.search, model, grid, DATA, rows=300, collect=False, **options)
    expected = GridSearchCV(model, grid, **options).fit(*DATA)
    assert len(encodings) == 3 * encodings_per_fold
    np.testing.assert_allclose(
        actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"]
    )


def test_reordering_splitter_makes_boosting_equivalent():
    model, data = HistGradientBoostingClassifier(max_iter=1), (COMPLETE, (AMOUNT > 1).rename("y"))
    run_job(
        fw.cross_val_score, model, data, cv=ShuffleSplit(2, random_state=0), rows=500, collect=False
    )
    assert fw.last_report().steps[-1].fidelity == "equivalent"


def test_full_disk_raises_and_leaves_no_blocks(tmp_path, monkeypatch):
    def open_file(descriptor, mode):
        block_files.os.close(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(block_files, "open", open_file, raising=False)
    with pytest.raises(fw.StoreError, match="out of space for the encoded rows"):
        fit_blocks(DecisionTreeRegressor(), COMPLETE, "amount", store=tmp_path)
    assert not list(tmp_path.rglob("block-*"))
