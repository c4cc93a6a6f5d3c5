"""Resumes a LightGBM fit from a checkpoint, with the same trees as an uninterrupted fit."""

import pickle
from functools import partial
from typing import Any

import lightgbm
import numpy as np

from foldwise.backends.runtime.cancellation import check_cancelled
from foldwise.monoids.common.boosting_rounds import RoundMonitor
from foldwise.monoids.common.lightgbm_rounds import EvaluationLog, get_parameter

# With other values than these, training has state that a saved model lacks and no replay restores.
_RESUMABLE_DEFAULTS = {
    "data_sample_strategy": "bagging",
    "feature_fraction_bynode": 1,
    "extra_trees": False,
    "use_quantized_grad": False,
    "cegb_penalty_feature_lazy": None,
    "cegb_penalty_feature_coupled": None,
}


class Continuation:
    """The `init_model` and `callbacks` of a fit of `round_count` rounds with these `parameters`.

    Its `log` ends the fit, because LightGBM's early stopping knows only the rounds since a resume.
    """

    init_model: lightgbm.Booster | None

    def __init__(self, parameters: dict[str, Any], round_count: int, monitor: RoundMonitor) -> None:
        self._get_parameter, self._monitor = partial(get_parameter, parameters), monitor
        self._round_count = self._get_parameter("num_iterations", round_count)
        self._parameters = parameters
        # With this parameter, LightGBM's own rule could stop a resumed fit before `log` does.
        has_min_delta = bool(parameters.get("early_stopping_min_delta"))
        self._is_resumable = _has_default_sampling(parameters) and not has_min_delta
        self._bagging_period = max(int(self._get_parameter("bagging_freq", 0)), 1)
        self.discard_checkpoint()
        if checkpoint := monitor.load_checkpoint():
            text, rounds = pickle.loads(checkpoint)
            self.init_model = lightgbm.Booster(model_str=text)
            for scores in rounds:
                self.log.append(scores)

    def discard_checkpoint(self) -> None:
        """Start from the first round."""
        self.init_model = None
        self.log = EvaluationLog(self._parameters, self._round_count)

    @property
    def callbacks(self) -> list[Any]:
        def start_round(env: Any) -> None:
            if 0 < env.iteration == env.begin_iteration:
                self._advance_generators(env.model, env.iteration)

        vars(start_round)["before_iteration"] = True
        return [start_round, partial(self._finish_round)]  # LightGBM sets attributes on each

    def _finish_round(self, env: Any) -> None:
        round_count = env.iteration + 1
        self.log.append(env.evaluation_result_list)
        # A continued fit starts with a new bag, and does not know of rounds that added no tree.
        is_resumable = self._is_resumable and round_count % self._bagging_period == 0
        is_resumable = is_resumable and round_count == env.model.current_iteration()
        self._monitor.finish_round(
            round_count,
            lambda: pickle.dumps((env.model.model_to_string(), self.log.rounds)),
            is_resumable,
        )

    def _advance_generators(self, booster: Any, round_count: int) -> None:
        """Repeat the random draws of `round_count` rounds, since a saved model has no generators.

        A round that finds no split draws a bag and changes nothing else. Setting `feature_fraction`
        below 1 draws the columns of one tree.
        """
        fraction = self._get_parameter("feature_fraction", 1)
        draw_count = booster.num_trees()
        if self._get_parameter("bagging_freq", 0):
            min_gain = self._get_parameter("min_gain_to_split", 0)
            booster.reset_parameter({"min_gain_to_split": 1e300, "feature_fraction": 1})
            is_custom = callable(self._get_parameter("objective", None))
            for _ in range(round_count // self._bagging_period):
                check_cancelled()
                booster.update(fobj=_compute_zero_gradients if is_custom else None)
            booster.reset_parameter({"min_gain_to_split": min_gain})
            draw_count += is_custom  # the first update with a custom objective sets a parameter
        for _ in range(draw_count if float(fraction) < 1 else 0):
            booster.reset_parameter({"feature_fraction": fraction})


def is_random(parameters: dict[str, Any]) -> bool:
    """Return whether two rounds with equal gradients may grow different trees."""
    fraction = float(get_parameter(parameters, "feature_fraction", 1))
    has_bagging = bool(get_parameter(parameters, "bagging_freq", 0))
    return has_bagging or fraction < 1 or not _has_default_sampling(parameters)


def _has_default_sampling(parameters: dict[str, Any]) -> bool:
    is_gbdt = get_parameter(parameters, "boosting", "gbdt") in ("gbdt", "gbrt")
    defaults = _RESUMABLE_DEFAULTS.items()
    return is_gbdt and all(get_parameter(parameters, *pair) == pair[1] for pair in defaults)


def _compute_zero_gradients(scores: Any, dataset: Any) -> tuple[Any, Any]:
    return np.zeros(scores.shape, np.float32), np.ones(scores.shape, np.float32)
