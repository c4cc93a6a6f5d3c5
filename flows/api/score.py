"""The `score` job, and the scoring step (SCR in the paper) that cross-validation shares."""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, Unpack

from sklearn.base import is_classifier, is_regressor

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.api.fit import get_column_roles
from foldwise.flows.api.launcher import launch_job, prepare_job
from foldwise.flows.api.predict import load_fitted_model
from foldwise.flows.api.recipe import apply_recipe
from foldwise.flows.api.search_result import get_estimator, get_scoring
from foldwise.flows.data.dataset import ColumnRoles
from foldwise.flows.runtime.options import JobOptions, Options
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.metadata_checks import warn_unweighted_scorers
from foldwise.flows.training.scoring import create_score_goals, create_scoring_step, flatten_scores
from foldwise.flows.training.trainer import Trainer
from foldwise.monoids.metrics.fairness import Fairness
from foldwise.monoids.metrics.scorers import resolve_scorers
from foldwise.storage.sources.source import Source


@document_job
def score(
    model: Any,
    data: Any,
    *,
    target: Hashable | list[Any] | None = None,
    scoring: Any = None,
    **kwargs: Unpack[JobOptions],
) -> Any:
    """Score a fitted model on all of `data`.

    Parameters
    ----------
    $model
    $data
    $target
    $scoring
    $options

    Returns
    -------
    float or dict
        The score, or a dict of scores by name for several metrics.

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> from sklearn.linear_model import Ridge
    >>> frame = pd.DataFrame({"x": range(6), "y": range(0, 12, 2)})
    >>> model = Ridge(alpha=0).fit(frame[["x"]], frame["y"])
    >>> print(round(fw.score(model, frame, target="y", orchestrate=False), 6))
    1.0
    """
    model, scoring = get_estimator(model), get_scoring(model) if scoring is None else scoring
    source, options, roles, scorers = prepare_scoring(model, data, target, scoring, kwargs)

    def run_job(job: JobContext) -> tuple[dict[str, Any], Trainer]:
        trainer, planned = load_fitted_model(job, model, roles)
        require_protected_values(trainer, scorers)
        step = create_scoring_step(planned)
        goals = create_score_goals(trainer, step, scorers, None, None, lambda: model)
        trainer.run_goals(goals.values())
        return flatten_scores({name: goal.result for name, goal in goals.items()}), trainer

    scores = launch_job("score", source, options, {"model": model, "target": roles.target}, run_job)
    is_single_metric = list(scores) == ["score"] and not isinstance(scoring, Mapping)
    return scores["score"] if is_single_metric else scores


def prepare_scoring(
    model: Any, data: Any, target: Any, scoring: Any, kwargs: Mapping[str, Any]
) -> tuple[Source, Options, ColumnRoles, dict[str, Any]]:
    """Open `data` for the fitted `model`. Return it with the options, column roles and scorers."""
    source, options = prepare_job(data, kwargs)
    source, scorers = apply_recipe(model, source, target), resolve_scorers(scoring)
    roles = get_column_roles(source, target, options, scorers)
    is_supervised = is_classifier(model) or is_regressor(model)
    if is_supervised and not (roles.targets or roles.extras):
        raise FoldwiseError("Scoring requires the true values; name their column with target=.")
    warn_unweighted_scorers(model, scorers, roles)
    return source, options, roles, scorers


def require_protected_values(trainer: Trainer, scorers: Mapping[str, Any]) -> None:
    """Check that each fairness scorer's values occur in the full data, since a fold may lack one."""
    for scorer in scorers.values():
        if isinstance(scorer, Fairness) and len(head := trainer.dataset.get_head()):
            scorer.require_members(head, partial(trainer.compute_aggregate, "INP"))
