"""Trials: each candidate trained and scored on each split, in one task graph."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np
from sklearn.model_selection import check_cv

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.planning.plan import PlannedEstimator
from foldwise.flows.runtime.options import CrossValidationRegime, require_choice
from foldwise.flows.training.goals import Goal
from foldwise.flows.training.scoring import create_score_goals, create_scoring_step, flatten_scores
from foldwise.flows.training.trainer import Trainer
from foldwise.flows.training.validation_set import parse_validation
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.metrics.scorers import resolve_scorers


@dataclass
class CrossValidationConfig:
    """The validated arguments of `cross_validate`, and the scorers that `scoring` resolves to."""

    cv: Any = None
    scoring: Any = None
    regime: str = "in-fold"
    error_score: float | str = np.nan
    return_train_score: bool = False
    return_estimator: bool = False
    validation: Any = None
    scorers: dict[str, Any] = field(init=False)

    def __post_init__(self) -> None:
        require_choice("regime", self.regime, get_args(CrossValidationRegime))
        if not isinstance(self.error_score, Real):
            require_choice("error_score", self.error_score, ("raise",))
        if self.regime == "out-of-fold" and self.return_train_score:
            raise FoldwiseError('return_train_score=True requires regime="in-fold".')
        if isinstance(self.cv, type):
            raise FoldwiseError(f"cv= takes a splitter, not its class; write {self.cv.__name__}().")
        if self.cv is not None:  # `check_cv` consumes an iterable of splits exactly once
            self.cv = int(self.cv) if isinstance(self.cv, Integral) else check_cv(self.cv)
        self.scorers = resolve_scorers(self.scoring)
        self.validation = parse_validation(self.validation)

    @property
    def strict(self) -> bool:
        """Whether a step's error ends the job, instead of giving its trial `error_score`."""
        return self.error_score == "raise"


@dataclass
class Trial:
    """One candidate on one split. `scores` has the keys of the result of `cross_validate`."""

    planned: PlannedEstimator
    holdout: int
    goals: dict[str, dict[str, Goal]]
    scores: dict[str, Any] = field(default_factory=dict)
    fit_failure: Exception | None = None

    @property
    def all_goals(self) -> list[Goal]:
        return [goal for subset in self.goals.values() for goal in subset.values()]


def evaluate_candidates(
    trainer: Trainer,
    plans: Sequence[PlannedEstimator],
    config: CrossValidationConfig,
    is_final: bool = True,
) -> list[dict[str, Any]]:
    """Return the result of `cross_validate` for each plan. `is_final` means that no pass follows."""
    holdouts = trainer.dataset.folds.holdouts
    steps = {planned.output: create_scoring_step(planned) for planned in plans}
    trainer.goal_factory.share_prefixes(steps)
    trials = []
    for planned, holdout in itertools.product(plans, holdouts):
        step = steps[planned.output]
        get_model = partial(trainer.goal_factory.assemble_estimator, planned, holdout)
        create_goals = partial(create_score_goals, trainer, step, config.scorers, holdout)
        goals_by_subset = {"test": create_goals(holdout, get_model)}
        if config.return_train_score:
            goals_by_subset["train"] = create_goals(None, get_model)
        trials.append(Trial(planned, holdout, goals_by_subset))
    # An in-memory model may be as large as its training data, so only one per worker is retained.
    batched = []
    in_memory: defaultdict[Goal, list[Trial]] = defaultdict(list)
    for trial in trials:
        model_goal = trainer.goal_factory.get_goal(trial.planned.output, trial.holdout)
        if trial.planned.output.operator.fidelity == "in-memory":
            # Equal candidates share a model, and so do those that are a prefix of another.
            in_memory[model_goal.optional_dependency or model_goal].append(trial)
        else:
            batched.append(trial)
    dependencies = [parent for goal in in_memory for parent in goal.dependencies]
    groups = itertools.batched(in_memory.values(), trainer.job.budget.worker_count, strict=False)
    for group in [batched, *(list(itertools.chain(*group)) for group in groups)]:
        goals = [goal for trial in group for goal in trial.all_goals]
        trainer.run_goals([*dependencies, *goals], is_final and not in_memory, config.strict)
        for trial in group:
            _record_scores(trainer, trial, config)
        if group is not batched:
            for trial in group:
                trainer.models.release_model(trial.planned.output, trial.holdout)
    _report_failures(trials, config.error_score, is_search=len(plans) > 1)
    succeeded = (trial for trial in trials if not any(goal.failure for goal in trial.all_goals))
    names = next(succeeded, trials[0]).scores
    rows = itertools.batched(trials, len(holdouts), strict=True)
    return [{name: _collect_values(name, row, config) for name in names} for row in rows]


def _record_scores(trainer: Trainer, trial: Trial, config: CrossValidationConfig) -> None:
    seconds = trainer.job.stats.timer.seconds
    output_step, goals = trial.planned.output, trial.all_goals
    trial.fit_failure = trainer.models.get_goal(output_step, trial.holdout).failure
    get_seconds = partial(trainer.goal_factory.get_fit_seconds, holdout=trial.holdout)
    trial.scores["fit_time"] = sum(map(get_seconds, output_step.upstream))
    trial.scores["score_time"] = seconds[goals[0].task.step, trial.holdout]
    if config.return_estimator:
        assemble = partial(trainer.goal_factory.assemble_estimator, trial.planned, trial.holdout)
        trial.scores["estimator"] = None if trial.fit_failure else assemble()
    for subset, goals_by_metric in trial.goals.items():
        values = {
            name: config.error_score if goal.failure else goal.result
            for name, goal in goals_by_metric.items()
        }
        for name, value in flatten_scores(values).items():
            trial.scores[f"{subset}_{name}"] = value


def _collect_values(name: str, trials: Sequence[Trial], config: CrossValidationConfig) -> Any:
    values = [trial.scores.get(name, config.error_score) for trial in trials]
    return values if name == "estimator" else np.array(values, np.float64)


def _report_failures(trials: Sequence[Trial], error_score: Any, is_search: bool) -> None:
    """Give scikit-learn's warnings for failed fits and metrics, or raise if nothing is usable.

    The first error is raised if every fit failed. If every metric failed, it is raised where a
    search has nothing to rank, or where it names a fault in the arguments.
    """
    failures = [goal.failure for trial in trials for goal in trial.all_goals]
    if (error := failures[0]) and all(failures):
        has_fits = not all(trial.fit_failure for trial in trials)
        if not has_fits or is_search or isinstance(error, FoldwiseError):
            raise error
    descriptions = (trial.fit_failure and _format_error(trial.fit_failure) for trial in trials)
    compat.warn_about_fit_failures([{"fit_error": text} for text in descriptions], error_score)
    scored = (goal for trial in trials if not trial.fit_failure for goal in trial.all_goals)
    errors = {_format_error(goal.failure): goal.failure for goal in scored if goal.failure}
    for error in errors.values():
        compat.call_scorer(error, None, None, _raise_error, None, error_score)


def _format_error(error: Exception) -> str:
    return " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])


def _raise_error(error: Exception, X: None) -> None:
    raise error
