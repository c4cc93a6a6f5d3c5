"""The `fit` job, and the setup and training functions that other jobs share."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, Unpack, get_args

from sklearn.utils import get_tags

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.api.launcher import launch_job, prepare_job
from foldwise.flows.api.recipe import attach_recipe
from foldwise.flows.data.dataset import ColumnRoles
from foldwise.flows.partial_transform import LearningCurveConfig, PartialTransformTrainer
from foldwise.flows.planning.plan import PlannedEstimator
from foldwise.flows.runtime.options import FitRegime, JobOptions, Options, require_choice
from foldwise.flows.training.dry_run import check_memory_early
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.metadata_checks import validate_fit_metadata
from foldwise.flows.training.trainer import Trainer
from foldwise.flows.training.validation_set import (
    ValidationOption,
    check_stopping_rules,
    create_validation_set,
    parse_validation,
)
from foldwise.monoids.metrics.scorers import get_protected_columns, resolve_scorers
from foldwise.storage.sources.source import Source


@document_job
def fit(
    pipeline: Any,
    data: Any,
    *,
    target: Hashable | list[Any] | None = None,
    regime: FitRegime = "full-transform",
    validation: Any = None,
    scoring: Any = None,
    patience: int | None = None,
    **kwargs: Unpack[JobOptions],
) -> Any:
    """Fit a copy of `pipeline` on all of `data`, with the result that scikit-learn would give.

    Parameters
    ----------
    pipeline : estimator
        A scikit-learn estimator or pipeline. It is not modified.
    $data
    $target
    regime : {"full-transform", "partial-transform"}, default="full-transform"
        "full-transform" trains each step on all rows before the next step. "partial-transform"
        trains all steps batch by batch in one pass, and sets `learning_curve_` on the model.
    $validation
        In the partial-transform regime, it is held-out data for the learning curve, which by
        default scores each batch before training on it.
    scoring : str or callable, default=None
        Metric of the learning curve; by default, the estimator's `score` method. Requires the
        partial-transform regime.
    patience : int, default=None
        Stop after this many batches without a better score, and return the best model. Requires
        the partial-transform regime.
    $options

    Returns
    -------
    estimator
        The fitted copy. Its attribute `foldwise_recipe_` records how the columns were read.

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> from sklearn.linear_model import Ridge
    >>> frame = pd.DataFrame({"x": range(6), "y": range(0, 12, 2)})
    >>> fw.fit(Ridge(alpha=0), frame, target="y", orchestrate=False).coef_.round(6)
    array([2.])
    """
    require_choice("regime", regime, get_args(FitRegime))
    for name, value in {"scoring": scoring, "patience": patience}.items():
        if regime == "full-transform" and value is not None:
            raise FoldwiseError(f'{name}= requires regime="partial-transform", got {regime!r}.')
    if patience is not None and patience < 1:
        raise FoldwiseError(f"patience= must be at least 1 batch, got {patience}.")
    held_out = parse_validation(validation)
    if regime == "partial-transform" and isinstance(held_out, float):
        raise FoldwiseError(f"regime={regime!r} takes data as validation=, got {validation!r}.")
    source, options = prepare_job(data, kwargs)
    scorers = resolve_scorers({"score": scoring})
    roles = get_column_roles(source, target, options, scorers)

    def run_job(job: JobContext) -> tuple[Any, Trainer]:
        job.plan.prefers_partial_fit = regime == "partial-transform"
        stopping = held_out if regime == "full-transform" else None
        trainer, [planned] = create_trainer(job, [pipeline], roles, validation=stopping)
        validate_fit_metadata(planned, roles)
        if regime == "full-transform":
            return train_estimator(trainer, planned), trainer
        require_convergent([planned], regime)
        assert not isinstance(held_out, float)
        curve_config = LearningCurveConfig(scorers["score"], held_out, patience)
        model, trainer = PartialTransformTrainer(trainer, planned, curve_config).train()
        return attach_recipe(model, trainer), trainer

    request = {"pipeline": pipeline, "target": roles.target}
    return launch_job("fit", source, options, request, run_job)


def get_column_roles(
    source: Source, target: Any, options: Options, scorers: Mapping[str, Any] | None = None
) -> ColumnRoles:
    """Return the target, weight and group columns and those of `scorers`. `source` must have them."""
    target = source.target if target is None else target
    target = int(target) if isinstance(target, Integral) else target
    if not isinstance(target, str | int | list | None):
        type_name = type(target).__name__
        raise FoldwiseError(f"target= takes column names, got {type_name}; pass arrays as (X, y).")
    extras = tuple(get_protected_columns(scorers or {}))
    roles = ColumnRoles(target, options.sample_weight, options.groups, extras)
    source.require_columns(roles.targets, "target column")
    source.require_columns(roles.auxiliary_columns, "column")
    return roles


def create_trainer(
    job: JobContext,
    estimators: Sequence[Any],
    roles: ColumnRoles,
    regime: str = "full-transform",
    strict: bool = True,
    validation: ValidationOption = None,
) -> tuple[Trainer, list[PlannedEstimator]]:
    """Plan `estimators` and return their trainer and plans. Raise if one cannot be trained."""
    add = job.plan.add_estimator if strict or len(estimators) == 1 else job.plan.add_or_defer
    candidates = list(map(add, estimators))
    trainer = Trainer(job, job.create_dataset(roles), regime)
    for final_estimator in (planned.output.operator.estimator for planned in candidates):
        with suppress(AttributeError):  # an estimator without tags
            if not roles.targets and get_tags(final_estimator).target_tags.required:
                name = type(final_estimator).__name__
                raise FoldwiseError(f"{name} needs a target; name its column with target=.")
    check_stopping_rules(candidates, validation)
    trainer.prepare_pipelines(candidates)
    if validation_set := create_validation_set(job, trainer.dataset, validation):
        trainer = trainer.with_validation(validation_set, candidates)
    return trainer, candidates


def require_convergent(candidates: Sequence[PlannedEstimator], regime: str) -> None:
    """Raise FoldwiseError if a step's output columns depend on its training rows.

    The partial-transform and out-of-fold regimes mix the outputs of copies of a step that were
    trained on different rows.
    """
    for step in (step for planned in candidates for step in planned.output.upstream[1:-1]):
        if not step.operator.convergent:
            raise FoldwiseError(
                f"{step} is not convergent, which the {regime} regime requires: its output columns "
                "depend on the training rows. Use the default regime, or a step such as HashingEncoder."
            )


def train_estimator(trainer: Trainer, planned: PlannedEstimator) -> Any:
    """Train `planned` on all rows and return the fitted estimator."""
    check_memory_early(trainer, [planned])
    trainer.run_goals(trainer.get_goals(planned))
    return attach_recipe(trainer.goal_factory.assemble_estimator(planned, None), trainer)
