"""The learning curve: the scores of the model during training, and the best model so far."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.planning.plan import PlannedEstimator
from foldwise.flows.training.goal_factory import GoalFactory
from foldwise.flows.training.trainer import Trainer
from foldwise.flows.training.validation_set import open_validation_data
from foldwise.monoids.common.targets import get_weights
from foldwise.monoids.metrics.scorers import ScoringContext, evaluate_scorer
from foldwise.monoids.monoid import combine_all
from foldwise.monoids.requests import AggregateRequest, run_generator
from foldwise.storage.sources.source import Source

#: Returns the batches to score. It is called once per request of the scorer.
type _Scan = Callable[[], Iterable[Batch]]


@dataclass(frozen=True)
class LearningCurveConfig:
    """The arguments of `fit`. Without `validation`, each batch is scored before it is trained on."""

    scorer: Any = None
    validation: Source | None = None
    patience: int | None = None


@dataclass
class LearningCurve:
    """The scores so far and, with early stopping, the model with the best one."""

    points: list[dict[str, float]] = field(default_factory=list)
    best_model: Any = None
    #: The number of rows that have been trained on.
    row_count: int = 0

    @property
    def points_since_best(self) -> int:
        scores = np.nan_to_num([point["score"] for point in self.points], nan=-np.inf)
        return len(scores) - 1 - int(np.argmax(scores)) if len(scores) else 0


class LearningCurveScorer:
    """Appends points to a curve, for the steps of a `GoalFactory`."""

    def __init__(
        self, trainer: Trainer, pipeline: PlannedEstimator, config: LearningCurveConfig
    ) -> None:
        self._job, self._dataset = trainer.job, trainer.dataset
        self._pipeline, self._config = pipeline, config
        self._validation = config.validation and open_validation_data(
            self._job, self._dataset, config.validation
        )
        if self._validation:  # a scorer may read any column
            names = [*self._dataset.features, *self._dataset.roles.extras]
            self._validation.source.schema.require_columns(names, "validation column")
        self._can_score = config.scorer or hasattr(pipeline.output.operator.estimator, "score")
        if config.patience and not self._can_score:
            raise FoldwiseError(
                f"{pipeline.output} has no score for patience={config.patience}; pass scoring=."
            )
        #: Everything besides the training on which the curve depends.
        self.identity = config.scorer, config.patience, self._validation and self._validation.key

    def score_next_batch(self, curve: LearningCurve, factory: GoalFactory, batch: Batch) -> None:
        """Score on `batch`, which the steps have not seen yet, unless there is a validation set."""
        if self._can_score and not self._validation and get_weights(batch).any():
            self._add_point(curve, factory, lambda: [batch])

    def score_validation_set(self, curve: LearningCurve, factory: GoalFactory) -> None:
        if dataset := self._validation:
            scan_batch = partial(dataset.scan_batch, names=dataset.features)
            self._add_point(curve, factory, lambda: map(scan_batch, dataset.manifest))

    def _add_point(self, curve: LearningCurve, factory: GoalFactory, scan: _Scan) -> None:
        model, roles = factory.assemble_estimator(self._pipeline, None), self._dataset.roles
        layout = self._dataset.features, len(roles.targets)
        limit, is_weighted = self._job.budget.step_limit, roles.weights is not None
        context = ScoringContext(model, *layout, limit, is_weighted, allow_missing_classes=True)

        def compute_summary(request: AggregateRequest) -> Any:
            apply_steps = partial(factory.apply_steps, self._pipeline.output, None)
            batches = (apply_steps(batch, request.view) for batch in scan())
            return combine_all(map(request.to_monoid, batches))

        score = run_generator(evaluate_scorer(self._config.scorer, context), compute_summary)
        curve.points.append({"rows": curve.row_count, "score": float(score)})
        if self._config.patience and not curve.points_since_best:
            curve.best_model = model
