"""The `search` job: a grid, random samples or a list of pipelines, in one task graph."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api import cross_validation
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.api.fit import get_column_roles, train_estimator
from foldwise.flows.api.launcher import launch_job, prepare_job
from foldwise.flows.api.search_result import SearchResult, sort_best_first
from foldwise.flows.folds.contiguous import BATCH_SIZES_REQUEST
from foldwise.flows.folds.sampled import SampledFolds
from foldwise.flows.planning.plan import PlannedEstimator
from foldwise.flows.reporting.sections import format_ranking
from foldwise.flows.runtime.options import CrossValidationRegime, JobOptions
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.trainer import Trainer
from foldwise.flows.training.trials import CrossValidationConfig, evaluate_candidates
from foldwise.monoids.common.candidates import build_cv_results, create_candidates

_HALVING_FACTOR = 3
_MIN_ROWS_PER_FOLD = 100


@document_job
def search(
    pipeline: Any,
    param_grid: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None,
    data: Any,
    *,
    target: Hashable | list[Any] | None = None,
    cv: Any = None,
    scoring: Any = None,
    refit: bool | str | Callable[[dict[str, Any]], int] = True,
    n_iter: int | None = None,
    random_state: int | None = 0,
    halving: bool = False,
    validation: Any = None,
    regime: CrossValidationRegime = "in-fold",
    error_score: float | str = np.nan,
    return_train_score: bool = False,
    **kwargs: Unpack[JobOptions],
) -> SearchResult:
    """Find the best parameters, like `GridSearchCV` or, with `n_iter`, `RandomizedSearchCV`.

    All candidates run in one task graph, so the steps that they share are trained once.
    Candidates that differ only in their number of trees or rounds share one fit.

    Parameters
    ----------
    pipeline : estimator or list of estimators
        The estimator or pipeline to tune. Each item of a list is tried with the whole grid.
    param_grid : dict, list of dicts or None
        Lists of values by parameter name. With `n_iter`, values may also be distributions.
    $data
    $target
    $cv
    $scoring
    refit : bool, str or callable, default=True
        Whether to fit the best candidate on all rows. With several metrics, pass the name of the
        one that selects it. A callable receives `cv_results_` and returns the best index.
    n_iter : int, default=None
        Number of candidates to sample at random. By default, every combination is evaluated.
    random_state : int or None, default=0
        Seed for sampling the `n_iter` candidates.
    halving : bool, default=False
        Whether to use successive halving: all candidates start on a sample of the rows, and the
        best third continue on three times as many.
    $validation
    $regime
    $error_score
    $return_train_score
    $options

    Returns
    -------
    SearchResult
        The best candidate and the scores of all candidates.

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> from sklearn.linear_model import Ridge
    >>> frame = pd.DataFrame({"x": range(6), "y": range(0, 12, 2)})
    >>> grid = {"alpha": [0.1, 100]}
    >>> fw.search(Ridge(), grid, frame, target="y", cv=2, orchestrate=False).best_params_
    {'alpha': 0.1}
    """
    config = CrossValidationConfig(
        cv, scoring, regime, error_score, return_train_score, validation=validation
    )
    refit = bool(refit) if isinstance(refit, np.bool_) else refit
    if refit is True and len(config.scorers) > 1:
        raise FoldwiseError(f"refit=True is ambiguous; pass one of {list(config.scorers)}.")
    is_multimetric = isinstance(scoring, Mapping | list | tuple | set)
    if is_multimetric and isinstance(refit, str) and refit not in config.scorers:
        raise FoldwiseError(f"refit={refit!r} is not one of the metrics, {list(config.scorers)}.")
    params, candidates = create_candidates(pipeline, param_grid or {}, n_iter, random_state)
    source, options = prepare_job(data, kwargs)
    roles = get_column_roles(source, target, options, config.scorers)

    def run_job(job: JobContext) -> tuple[SearchResult, Trainer]:
        trainer, plans = cross_validation.prepare_cross_validation(job, candidates, roles, config)
        if halving:
            trainer, indices, scores, halving_columns = _run_halving(trainer, plans, config, refit)
        else:
            indices, halving_columns = range(len(plans)), {}
            scores = evaluate_candidates(trainer, plans, config, is_final=not refit)
        results = halving_columns | build_cv_results([params[index] for index in indices], scores)
        metric = _select_metric(scores[0], refit)
        means = results[f"mean_{metric}"]
        order = sort_best_first(means, results.get("iter", 0))
        best = int(refit(results) if callable(refit) else order[0])
        split_count = len(trainer.dataset.folds.holdouts)
        result = SearchResult(params[indices[best]], float(means[best]), best, split_count, results)
        result.metric_, result.scorer_ = metric, config.scorers.get(metric.removeprefix("test_"))
        job.stats.report_sections.append(format_ranking(results, metric, order))
        if refit:
            result.best_estimator_ = train_estimator(trainer, plans[indices[best]])
        return result, trainer

    request = {"candidates": candidates, "target": roles.target, "cv": config.cv}
    return launch_job("search", source, options, request | {"scoring": scoring}, run_job)


def _run_halving(
    trainer: Trainer, plans: Sequence[PlannedEstimator], config: CrossValidationConfig, refit: Any
) -> tuple[Trainer, Sequence[int], list[dict[str, Any]], dict[str, Any]]:
    """Run successive halving. The last round uses all rows.

    Return the last trainer; the candidate indices and scores of all rounds, concatenated; and the
    columns "iter" and "n_resources" of `cv_results_`.
    """
    folds = trainer.dataset.folds
    sizes = dict(trainer.compute_aggregate("Folds", BATCH_SIZES_REQUEST).items)
    row_count, remaining = sum(sizes.values()), list(range(len(plans)))
    round_count = max(math.ceil(math.log(len(plans), _HALVING_FACTOR) - 1e-9), 1)
    indices: list[int] = []
    scores: list[dict[str, Any]] = []
    columns: dict[str, list[int]] = {"iter": [], "n_resources": []}
    min_fraction = _MIN_ROWS_PER_FOLD * len(folds.holdouts) / row_count
    for iteration in range(round_count):
        fraction = max(_HALVING_FACTOR ** (iteration + 1 - round_count), min_fraction)
        round_folds = SampledFolds(folds, fraction, sizes) if fraction < 1 else folds
        selected = [plans[index] for index in remaining]
        trainer = trainer.with_folds(round_folds, selected)
        round_scores = evaluate_candidates(trainer, selected, config, is_final=False)
        indices, scores = indices + remaining, scores + round_scores
        columns["iter"] += [iteration] * len(remaining)
        columns["n_resources"] += [round(min(fraction, 1) * row_count)] * len(remaining)
        means = np.array([result[_select_metric(result, refit)].mean() for result in round_scores])
        survivors = sort_best_first(means)[: math.ceil(len(remaining) / _HALVING_FACTOR)]
        remaining = [remaining[index] for index in sorted(survivors)]
    return trainer, indices, scores, {name: np.array(values) for name, values in columns.items()}


def _select_metric(scores: Mapping[str, Any], refit: Any) -> str:
    """Return the key of the metric that `refit` names, or else of the first metric."""
    test_names = [name for name in scores if name.startswith("test_")]
    return f"test_{refit}" if f"test_{refit}" in test_names else test_names[0]
