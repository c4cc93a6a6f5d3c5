import shutil
import signal
import threading
import time
import uuid

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone, is_classifier
from support.jobs import run_job
from xgboost import XGBClassifier, XGBRegressor
from xgboost.callback import LearningRateScheduler

import foldwise as fw
from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.monoids.common import boosting_rounds
from foldwise.monoids.common.boosting_rounds import RoundMonitor

ROUND_COUNT = 9
XGBOOST = {"n_estimators": ROUND_COUNT, "n_jobs": 1, "random_state": 3}
LIGHTGBM = {**XGBOOST, "verbose": -1}
SAMPLING = {"subsample": 0.7, "colsample_bytree": 0.6}

generator = np.random.default_rng(0)
X = pd.DataFrame(generator.normal(size=(600, 5))).add_prefix("x")
X["kind"] = pd.Categorical(generator.choice([*"abc"], len(X)))
AMOUNT = (X.x0 + X.x1**2 + (X.kind == "b") + generator.normal(size=len(X))).rename("y")
LABEL = pd.Series(np.digitize(AMOUNT, [1, 3]), name="y")


def compute_gradients(y, scores):
    return scores - y, np.ones_like(scores)


def fit(model, y=None, **options):
    if y is None:
        y = LABEL if is_classifier(model) else AMOUNT
    return run_job(fw.fit, model, (X, y), rows=300, **{"collect": False, **options})


def serialize(model):
    is_lightgbm = hasattr(model, "booster_")
    return model.booster_.model_to_string() if is_lightgbm else model.get_booster().save_raw()


class RoundRecorder:
    """Saves a checkpoint in every round, and interrupts the job after round `stop_after`."""

    def __init__(self, monkeypatch):
        self.rounds, self.stop_after = [], None
        original = RoundMonitor.finish_round

        def finish_round(monitor, round_count, *arguments):
            original(monitor, round_count, *arguments)
            self.rounds.append(round_count)
            if round_count == self.stop_after:
                raise KeyboardInterrupt

        monkeypatch.setattr(RoundMonitor, "finish_round", finish_round)
        monkeypatch.setattr(boosting_rounds, "_MIN_CHECKPOINT_SECONDS", 0)
        monkeypatch.setattr(boosting_rounds, "_MAX_CHECKPOINT_TIME_FRACTION", np.inf)


@pytest.mark.parametrize("collect", [False, True])
@pytest.mark.parametrize(
    ("model", "first_round"),
    [
        (XGBClassifier(**SAMPLING, **XGBOOST), 6),
        (XGBRegressor(objective=compute_gradients, rate_drop=0.2, **XGBOOST), 6),
        (
            XGBRegressor(
                callbacks=[LearningRateScheduler(lambda round_index: 0.5**round_index)], **XGBOOST
            ),
            1,
        ),
        (LGBMRegressor(**LIGHTGBM), 6),
        (LGBMClassifier(subsample_freq=2, **SAMPLING, **LIGHTGBM), 5),
        (LGBMRegressor(objective=compute_gradients, subsample_freq=1, **SAMPLING, **LIGHTGBM), 6),
        (LGBMRegressor(extra_trees=True, **LIGHTGBM), 1),
    ],
)
def test_resumed_fit_gives_same_model(model, first_round, collect, tmp_path, monkeypatch):
    expected = fit(model, collect=collect)
    recorder = RoundRecorder(monkeypatch)
    recorder.stop_after = 5
    with pytest.raises(KeyboardInterrupt):
        fit(model, store=tmp_path, collect=collect)
    recorder.rounds, recorder.stop_after = [], None
    actual = fit(model, store=tmp_path, collect=collect)
    assert recorder.rounds[0] == first_round
    assert serialize(actual) == serialize(expected)
    assert actual.n_estimators == ROUND_COUNT
    np.testing.assert_array_equal(actual.predict(X), expected.predict(X))


@pytest.mark.parametrize("model", [XGBRegressor(**XGBOOST), LGBMRegressor(**LIGHTGBM)])
def test_interrupt_ends_workers_during_cross_validation(model, monkeypatch):
    original, workers, signal_times = RoundMonitor.finish_round, set(), []

    def finish_round(monitor, *arguments):
        workers.add(threading.current_thread())
        if not signal_times:
            signal_times.append(time.monotonic())
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        original(monitor, *arguments)

    monkeypatch.setattr(RoundMonitor, "finish_round", finish_round)
    model = clone(model).set_params(n_estimators=100_000)
    with pytest.raises(KeyboardInterrupt):
        run_job(fw.cross_val_score, model, (X, AMOUNT), rows=300, cv=2, collect=False)
    for worker in workers - {threading.main_thread()}:
        worker.join(2)
    assert time.monotonic() - signal_times[0] < 2


@pytest.mark.parametrize("successful_check_count", [0, 3])
def test_full_disk_raises_store_error(successful_check_count, monkeypatch):
    usage = shutil.disk_usage(".")
    usages = iter([usage] * successful_check_count)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: next(usages, usage._replace(free=1000)))
    with pytest.raises(fw.StoreError, match="out of space for XGBoost's pages"):
        fit(XGBRegressor(**XGBOOST))


def test_remote_store_keeps_pages_in_default_store(tmp_path, monkeypatch):
    def check_pages(y, scores):
        assert any(tmp_path.glob("store/_foldwise/scratch/*/*/pages*"))
        return compute_gradients(y, scores)

    monkeypatch.setenv("FOLDWISE_HOME", str(tmp_path))
    fit(XGBRegressor(objective=check_pages, **XGBOOST), store=f"memory://{uuid.uuid4().hex}")
    assert not [path for path in (tmp_path / "store").rglob("*") if path.is_file()]


def test_growing_model_raises_budget_error(monkeypatch):
    original = RoundMonitor.finish_round

    def finish_round(monitor, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(MemoryBudget, "can_allocate", lambda budget, size: size < 500_000)
            original(monitor, *arguments)

    monkeypatch.setattr(RoundMonitor, "finish_round", finish_round)
    fit(LGBMRegressor(**LIGHTGBM))
    with pytest.raises(fw.BudgetError, match="have filled memory="):
        fit(LGBMRegressor(**LIGHTGBM).set_params(n_estimators=500))


@pytest.mark.parametrize("class_weight", ["balanced", {0: 1, 1: 2, 2: 7}])
def test_lightgbm_regressor_applies_class_weight(class_weight):
    model, y = LGBMRegressor(class_weight=class_weight, **LIGHTGBM), LABEL.astype(float)
    np.testing.assert_allclose(fit(model, y).predict(X), model.fit(X, y).predict(X))
