"""Charts of a boosted model's score after each round."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from foldwise.flows.reporting import charts
from foldwise.flows.training.goals import StepGoals


def format_validation_curves(goals: StepGoals) -> list[str]:
    """Return the charts of the model of all rows or, without one, of the first split's model."""
    for (step, holdout), goal in sorted(goals.items(), key=lambda item: item[0][1] is not None):
        if not (goal.result and step.operator.uses_validation):
            continue
        split = "" if holdout is None else f", split {holdout + 1}"
        images = [
            charts.draw_curve(re.sub(r"[^\w@.,: -]", " ", f"{step.label}{split}: {name}"), points)
            for name, points in _get_curves(goal.result.estimator).items()
        ]
        if any(images):
            return ["### Early stopping", *filter(None, images)]
    return []


def _get_curves(model: Any) -> Mapping[str, Sequence[tuple[int, float]]]:
    """Return the number of rounds and the score at each point, by the title of the curve."""
    if hasattr(model, "validation_score_"):  # the first score is that of the baseline prediction
        subsets = {"validation": model.validation_score_, "training": model.train_score_}
        return {f"{name} score by round": list(enumerate(item)) for name, item in subsets.items()}
    return {
        f"validation {metric} by round": list(enumerate(scores, 1))
        for metrics in getattr(model, "evals_result_", {}).values()
        for metric, scores in metrics.items()
    }
