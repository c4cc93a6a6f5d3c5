"""The scoring step (SCR in the paper) and its goals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from foldwise.backends.columnar.batch import Batch, materialize
from foldwise.backends.columnar.features import Features
from foldwise.flows.planning.plan import INP, PlannedEstimator, Step
from foldwise.flows.training.goals import Goal
from foldwise.flows.training.trainer import Trainer
from foldwise.monoids.metrics.scorers import ScoringContext, evaluate_scorer
from foldwise.monoids.operator import Operator
from foldwise.monoids.requests import FitGenerator


@dataclass(eq=False, repr=False)
class _ScoringStep(Step):
    root: Step = INP

    def __str__(self) -> str:
        return "Scoring"  # clearer than "SCR" in error messages


def create_scoring_step(planned: PlannedEstimator) -> _ScoringStep:
    return _ScoringStep("", "SCR", Operator(None), (planned.output,), root=planned.root)


def create_score_goals(
    trainer: Trainer,
    step: _ScoringStep,
    scorers: Mapping[str, Any],
    holdout: int | None,
    fold: int | None,
    get_model: Callable[[], Any],
) -> dict[str, Goal]:
    """Return a goal per metric on `fold`, or on all training rows of `holdout` if it is None."""
    dataset, factory = trainer.dataset, trainer.goal_factory

    def transform_rows(batch: Batch) -> Features:
        return materialize(factory.apply_steps(step.root, holdout, batch, is_training=True)).X

    def create_generator(scorer: Any) -> FitGenerator[Any]:
        example = factory.get_example(INP, None)
        context = ScoringContext(
            get_model(),
            dataset.features,
            target_count=example.y.shape[1] if example.y else 0,
            memory_limit=trainer.job.budget.step_limit,
            weighted=example.weights is not None,
            grouped=dataset.roles.groups is not None,
            transform_rows=transform_rows,
        )
        return evaluate_scorer(scorer, context)

    return {
        name: factory.create_reader_goal(step, holdout, fold, partial(create_generator, scorer))
        for name, scorer in scorers.items()
    }


def flatten_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Return scores by metric name, expanding the dict that a single scorer may return."""
    return dict(scores["score"] if isinstance(scores.get("score"), Mapping) else scores)
