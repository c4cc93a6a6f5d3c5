"""Cross-validation of any number of candidates in one task graph."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
from sklearn.base import is_classifier

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api import fit, score
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.api.launcher import launch_job, prepare_job
from foldwise.flows.api.recipe import attach_recipe
from foldwise.flows.data.dataset import ColumnRoles
from foldwise.flows.data.fold_factory import learn_folds, learn_group_folds, resolve_splitter
from foldwise.flows.planning.plan import PlannedEstimator
from foldwise.flows.relational.leakage import check_target_leakage
from foldwise.flows.reporting.sections import format_fold_scores
from foldwise.flows.runtime.options import CrossValidationRegime, JobOptions
from foldwise.flows.training.dry_run import check_memory_early
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.metadata_checks import validate_cv_metadata
from foldwise.flows.training.trainer import Trainer
from foldwise.flows.training.trials import CrossValidationConfig, evaluate_candidates


@document_job
def cross_validate(
    pipeline: Any,
    data: Any,
    *,
    target: Hashable | list[Any] | None = None,
    cv: Any = None,
    scoring: Any = None,
    validation: Any = None,
    regime: CrossValidationRegime = "in-fold",
    error_score: float | str = np.nan,
    return_train_score: bool = False,
    return_estimator: bool = False,
    **kwargs: Unpack[JobOptions],
) -> dict[str, Any]:
    """Cross-validate `pipeline` on all of `data`, like scikit-learn's `cross_validate`.

    Parameters
    ----------
    pipeline : estimator
        A scikit-learn estimator or pipeline. It is not modified.
    $data
    $target
    $cv
    $scoring
    $validation
    $regime
    $error_score
    $return_train_score
    return_estimator : bool, default=False
        Whether to return the estimator fitted on each split.
    $options

    Returns
    -------
    dict
        One value per split under "fit_time", "score_time" and "test_score", or "test_<metric>" for
        several metrics. If requested, also "train_score" or "train_<metric>", and "estimator".

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> from sklearn.linear_model import Ridge
    >>> frame = pd.DataFrame({"x": range(6), "y": range(0, 12, 2)})
    >>> result = fw.cross_validate(Ridge(alpha=0), frame, target="y", cv=2, orchestrate=False)
    >>> result["test_score"].round(6)
    array([1., 1.])
    """
    config = CrossValidationConfig(
        cv, scoring, regime, error_score, return_train_score, return_estimator, validation
    )
    source, options = prepare_job(data, kwargs)
    roles = fit.get_column_roles(source, target, options, config.scorers)

    def run_job(job: JobContext) -> tuple[dict[str, Any], Trainer]:
        trainer, plans = prepare_cross_validation(job, [pipeline], roles, config)
        [result] = evaluate_candidates(trainer, plans, config)
        for model in result.get("estimator", ()):
            if model is not None:
                attach_recipe(model, trainer)
        job.stats.report_sections.append(format_fold_scores(result))
        return result, trainer

    request = {"pipeline": pipeline, "target": roles.target, "cv": config.cv, "scoring": scoring}
    return launch_job("cv", source, options, request, run_job)


@document_job
def cross_val_score(
    pipeline: Any,
    data: Any,
    *,
    target: Hashable | list[Any] | None = None,
    cv: Any = None,
    scoring: Any = None,
    validation: Any = None,
    regime: CrossValidationRegime = "in-fold",
    error_score: float | str = np.nan,
    **kwargs: Unpack[JobOptions],
) -> Any:
    """Return one metric's score on each split, like scikit-learn's `cross_val_score`.

    Parameters
    ----------
    pipeline : estimator
        A scikit-learn estimator or pipeline. It is not modified.
    $data
    $target
    $cv
    scoring : str or callable, default=None
        A scikit-learn metric name or scorer. By default, the estimator's `score` method.
    $validation
    $regime
    $error_score
    $options

    Returns
    -------
    ndarray of shape (n_splits,)
        The test scores.

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> from sklearn.linear_model import Ridge
    >>> frame = pd.DataFrame({"x": range(6), "y": range(0, 12, 2)})
    >>> fw.cross_val_score(Ridge(alpha=0), frame, target="y", cv=3, orchestrate=False).round(6)
    array([1., 1., 1.])
    """
    if isinstance(scoring, Mapping | list | tuple | set):
        raise FoldwiseError(
            f"cross_val_score takes one metric, got scoring={scoring!r}; use cross_validate."
        )
    arguments: dict[str, Any] = {"cv": cv, "regime": regime, "error_score": error_score, **kwargs}
    arguments |= {"target": target, "scoring": scoring, "validation": validation}
    return cross_validate(pipeline, data, **arguments)["test_score"]


def prepare_cross_validation(
    job: JobContext,
    candidates: Sequence[Any],
    roles: ColumnRoles,
    config: CrossValidationConfig,
    is_scored: bool = True,
) -> tuple[Trainer, list[PlannedEstimator]]:
    """Plan and validate `candidates`, and compute the folds. Return the trainer and the plans."""
    trainer, plans = fit.create_trainer(
        job, candidates, roles, config.regime, config.strict, config.validation
    )
    dataset = trainer.dataset
    if config.regime == "out-of-fold":
        fit.require_convergent(plans, config.regime)
    check_target_leakage(job.source, roles.targets, dataset.required_features)
    for candidate, planned in zip(candidates, plans, strict=True):
        validate_cv_metadata(candidate, planned, config.scorers if is_scored else {}, roles)
    splitter = resolve_splitter(config.cv, dataset, is_classifier(candidates[0]), job.plan.seed)
    score.require_protected_values(trainer, config.scorers)
    check_memory_early(trainer, plans, 0.5)
    if roles.groups is not None and isinstance(config.cv, int | None):
        learn = partial(learn_group_folds, splitter.n_splits)
    else:
        learn = partial(learn_folds, splitter)
    folds = trainer.run_generator("Folds", learn(dataset, job.budget.step_limit, job.scratch))
    if config.regime == "out-of-fold" and not folds.is_partition:
        raise FoldwiseError(
            'regime="out-of-fold" requires at most 25 folds that partition the rows, such as '
            f"those of KFold, got cv={type(splitter).__name__}."
        )
    return trainer.with_folds(folds, plans), plans
