"""Replay of LightGBM's early stopping, and the model of its first rounds."""

import copy
import re
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import lightgbm
from lightgbm.callback import CallbackEnv, EarlyStopException

from foldwise.monoids.compat import lightgbm as compat

#: The value of each metric after one round.
type Scores = list[lightgbm.EvalResult]
_MAXIMIZED_METRICS = ("auc", "ndcg@", "map@", "average_precision")


class EvaluationLog:
    """Runs LightGBM's own callbacks on the scores of a fit of at most `round_count` rounds."""

    def __init__(self, parameters: dict[str, Any], round_count: int) -> None:
        self.rounds: list[Scores] = []
        self.evals_result: dict[str, Any] = {}
        self._parameters, self._round_count = parameters, round_count
        self._callbacks = [lightgbm.record_evaluation(self.evals_result)]
        if stopping_rounds := get_stopping_rounds(parameters):
            first_only = parameters.get("first_metric_only", False)
            min_delta = parameters.get("early_stopping_min_delta", 0.0)
            stop = lightgbm.early_stopping(stopping_rounds, first_only, False, min_delta)
            self._callbacks.append(stop)

    def append(self, scores: Scores) -> None:
        """Add a round. Raise `EarlyStopException` if it is the last one."""
        arguments: Any = None, self._parameters, len(self.rounds), 0, self._round_count, scores
        self.rounds.append(scores)
        for callback in self._callbacks:
            callback(CallbackEnv(*arguments))
        if len(self.rounds) == self._round_count:
            raise EarlyStopException(-1, scores)


def get_parameter(parameters: dict[str, Any], name: str, default: Any) -> Any:
    """Return a parameter's value, under whichever of its aliases it was given."""
    return compat.choose_param_value(name, parameters, default)[name]


def get_stopping_rounds(parameters: dict[str, Any]) -> Any:
    """Return `early_stopping_round`, or 0 if early stopping is disabled, as it is for dart."""
    rounds = get_parameter(parameters, "early_stopping_round", None) or 0
    is_disabled = isinstance(rounds, int) and rounds < 0
    return 0 if is_disabled or get_parameter(parameters, "boosting", "") == "dart" else rounds


def truncate_model(fitted: Any, count: int, is_random: bool) -> Any:
    """Return the model that `n_estimators=count` gives, or None if `fitted` does not determine it.

    A round may add no tree. If training `is_random`, a later round may add one again, so that the
    index of a tree is not that of its round.
    """
    rounds, source = _list_rounds(fitted.evals_result_), fitted.booster_
    log, best_count, best_scores = EvaluationLog(fitted.get_params(), count), 0, []
    try:
        for scores in rounds:
            log.append(scores)
    except EarlyStopException as stop:
        best_count, best_scores = stop.best_iteration + 1, stop.best_score
    tree_count, source_count = best_count or count, source.best_iteration or fitted.n_estimators
    if tree_count > source_count:  # with several metrics, another one may have stopped `fitted`
        return None
    if is_random and (source.best_iteration or source.current_iteration() < source_count):
        # A round without a tree leaves the scores unchanged.
        changed_count = sum(left != right for left, right in pairwise([[], *log.rounds]))
        if (changed_count < tree_count and len(log.rounds) != len(rounds)) or not rounds:
            return None
    text = source.model_to_string(num_iteration=tree_count)
    booster = lightgbm.Booster(
        model_str=re.sub(r"(?m)^\[num_iterations: \d+]$", f"[num_iterations: {count}]", text)
    )
    booster.params = source.params | {"num_iterations": count}
    booster.best_iteration, booster.best_score = best_count, defaultdict(OrderedDict)
    for score in best_scores:
        booster.best_score[score.dataset_name][score.metric_name] = score.metric_value
    model = copy.copy(fitted)
    model.n_estimators = count
    compat.set_booster(model, booster, log.evals_result)
    return model


def _list_rounds(evals_result: dict[str, Any]) -> Sequence[Scores]:
    curves = [
        [
            lightgbm.EvalResult(name, metric, value, metric.startswith(_MAXIMIZED_METRICS))
            for value in values
        ]
        for name, metrics in evals_result.items()
        for metric, values in metrics.items()
    ]
    return list(map(list, zip(*curves, strict=True)))
