"""XGBoost's rounds: checkpoints, replay of early stopping, and the model of the first rounds."""

import copy
import pickle
from functools import partial
from typing import Any

from xgboost.callback import EarlyStopping, TrainingCallback

from foldwise.monoids.common.boosting_rounds import RoundMonitor
from foldwise.monoids.compat.xgboost import set_booster

#: The score after each round, by data set and metric.
type History = dict[str, dict[str, list[float]]]


class _RoundCallback(TrainingCallback):
    """Continues the `history` of a checkpoint and its early stopping, and saves checkpoints."""

    def __init__(self, model: Any, history: History, monitor: RoundMonitor) -> None:
        self.history, self._monitor = history, monitor
        self._stopping_rounds = model.early_stopping_rounds
        # The user's callbacks may have state, and would count the rounds of a resumed fit from zero.
        self._is_resumable = not model.callbacks

    def before_training(self, model: Any) -> Any:
        self._stopping = _replay_stopping(model, self.history, self._stopping_rounds)
        return model

    def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
        round_count = model.num_boosted_rounds()
        for name, metrics in evals_log.items():
            for metric, scores in metrics.items():
                self.history.setdefault(name, {}).setdefault(metric, []).append(scores[-1])
        if self._stopping and self._stopping.after_iteration(model, round_count - 1, evals_log):
            return True
        # Unlike `save_raw`, a pickle includes the state of the random number generator.
        serialize = partial(pickle.dumps, (model, self.history))
        self._monitor.finish_round(round_count, serialize, self._is_resumable)
        return False


def fit_from_checkpoint(model: Any, monitor: RoundMonitor, **arguments: Any) -> Any:
    """Call `model.fit(**arguments)` for the rounds after the last checkpoint, and return `model`."""
    names = "callbacks", "early_stopping_rounds", "n_estimators"
    parameters, booster, history = {name: getattr(model, name) for name in names}, None, {}
    if checkpoint := monitor.load_checkpoint():
        booster, history = pickle.loads(checkpoint)
        model.n_estimators = model.get_num_boosting_rounds() - booster.num_boosted_rounds()
    model.callbacks = [*(model.callbacks or ()), _RoundCallback(model, history, monitor)]
    model.early_stopping_rounds = None
    model.fit(**arguments, xgb_model=booster, verbose=False)
    vars(model).update(parameters)
    if checkpoint and history:
        model.evals_result_ = history
    return model


def truncate_model(fitted: Any, count: int) -> Any:
    """Return the model that `n_estimators=count` gives."""
    model, source = copy.copy(fitted), fitted.get_booster()
    model.n_estimators = count
    set_booster(model, source[: min(count, source.num_boosted_rounds())])
    if hasattr(fitted, "evals_result_"):
        model.evals_result_ = _slice_history(fitted.evals_result_, slice(count))
        _replay_stopping(model.get_booster(), model.evals_result_, model.early_stopping_rounds)
    return model


def _replay_stopping(booster: Any, history: History, rounds: int | None) -> EarlyStopping | None:
    """Return the stopping rule in its state after `history`. It sets `booster.best_iteration`."""
    if not rounds:
        return None
    stopping = EarlyStopping(rounds=rounds)
    for index in range(booster.num_boosted_rounds()):
        scores: Any = _slice_history(history, slice(index, index + 1))
        stopping.after_iteration(booster, index, scores)
    return stopping


def _slice_history(history: History, rounds: slice) -> History:
    return {
        name: {metric: scores[rounds] for metric, scores in metrics.items()}
        for name, metrics in history.items()
    }
