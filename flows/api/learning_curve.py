"""The `learning_curve` job: cross-validation on growing prefixes of each split's training rows."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
from sklearn.utils import check_random_state

from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api.cross_validation import prepare_cross_validation
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.api.fit import get_column_roles
from foldwise.flows.api.launcher import launch_job, prepare_job
from foldwise.flows.folds import prefixes, splitter_folds
from foldwise.flows.folds.base import Folds
from foldwise.flows.folds.contiguous import BATCH_SIZES_REQUEST
from foldwise.flows.planning.plan import INP, Step
from foldwise.flows.reporting.sections import format_learning_curve
from foldwise.flows.runtime.options import JobOptions
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.trainer import Trainer
from foldwise.flows.training.trials import CrossValidationConfig, evaluate_candidates
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.operator import Operator, make_budget_error
from foldwise.monoids.requests import FitGenerator, request_summary
from foldwise.monoids.summaries.counts import ListMonoid


@document_job
def learning_curve(
    pipeline: Any,
    data: Any,
    *,
    target: Hashable | list[Any] | None = None,
    train_sizes: Sequence[float] = (0.1, 0.325, 0.55, 0.775, 1.0),
    cv: Any = None,
    scoring: Any = None,
    shuffle: bool = False,
    random_state: Any = None,
    validation: Any = None,
    error_score: float | str = np.nan,
    return_times: bool = False,
    **kwargs: Unpack[JobOptions],
) -> tuple[Any, ...]:
    """Score `pipeline` for several numbers of training rows, like scikit-learn's function.

    All folds and sizes share their passes.

    Parameters
    ----------
    pipeline : estimator
        A scikit-learn estimator or pipeline. It is not modified.
    $data
    $target
    train_sizes : sequence of float or int, default=(0.1, 0.325, 0.55, 0.775, 1.0)
        Numbers of training rows, or fractions of those of the first split.
    $cv
    scoring : str or callable, default=None
        A scikit-learn metric name or scorer. By default, the estimator's `score` method.
    shuffle : bool, default=False
        Whether to take random training rows instead of the first ones. Like a shuffling splitter,
        this takes about 100 bytes per row.
    random_state : int, RandomState or None, default=None
        Seed for `shuffle`.
    $validation
    $error_score
    return_times : bool, default=False
        Whether to also return the times of the fits and of the scoring.
    $options

    Returns
    -------
    tuple of ndarray
        The numbers of training rows, then the training and test scores and any times, each of shape
        (n_sizes, n_splits).

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> from sklearn.linear_model import Ridge
    >>> frame = pd.DataFrame({"x": range(12), "y": range(0, 24, 2)})
    >>> options = {"train_sizes": [0.5, 1.0], "cv": 3, "orchestrate": False}
    >>> sizes, train_scores, test_scores = fw.learning_curve(Ridge(), frame, target="y", **options)
    >>> sizes, test_scores.shape
    (array([4, 8]), (2, 3))
    """
    if isinstance(scoring, Mapping | list | tuple | set):
        raise FoldwiseError(f"learning_curve takes one metric, got scoring={scoring!r}.")
    config = CrossValidationConfig(cv, scoring, "in-fold", error_score, True, validation=validation)
    source, options = prepare_job(data, kwargs)
    roles = get_column_roles(source, target, options, config.scorers)

    def run_job(job: JobContext) -> tuple[tuple[Any, ...], Trainer]:
        trainer, plans = prepare_cross_validation(job, [pipeline], roles, config)
        seed = job.plan.seed if random_state is None else copy.deepcopy(random_state)
        sizes, folds = _learn_folds(
            trainer, train_sizes, check_random_state(seed) if shuffle else None
        )
        [result] = evaluate_candidates(trainer := trainer.with_folds(folds, plans), plans, config)
        names = ["train_score", "test_score", *["fit_time", "score_time"] * return_times]
        tables = [result[name].reshape(-1, len(sizes)).T for name in names]
        points = zip(sizes, tables[1].mean(axis=1), strict=True)
        chart = format_learning_curve([{"rows": rows, "score": score} for rows, score in points])
        job.stats.report_sections.append(chart)
        return (sizes, *tables), trainer

    request = {"pipeline": pipeline, "target": roles.target, "cv": config.cv, "scoring": scoring}
    return launch_job("learning-curve", source, options, request, run_job)


def _learn_folds(
    trainer: Trainer, train_sizes: Sequence[float], generator: Any
) -> tuple[Array, Folds]:
    """Return the numbers of training rows, and a split for each holdout and each of them."""
    job, folds = trainer.job, trainer.dataset.folds
    batch_sizes = _run_on_training_rows(
        trainer, [request_summary(BATCH_SIZES_REQUEST) for _ in folds.holdouts]
    )
    row_counts = [sum(size for _, size in summary.items) for summary in batch_sizes]
    sizes = compat.resolve_train_sizes(train_sizes, row_counts[0])
    splitter_folds.check_split_count(len(sizes) * len(folds.holdouts))
    if generator is None and not isinstance(folds, splitter_folds.SplitterFolds):
        ranks = (np.minimum(sizes, row_count) - 1 for row_count in row_counts)
        generators = list(map(prefixes.find_row_ids, batch_sizes, ranks, strict=True))
        return sizes, prefixes.PrefixFolds(folds, _run_on_training_rows(trainer, generators))
    if (size := splitter_folds.BYTES_PER_ROW * max(row_counts)) > job.budget.step_limit:
        remedy = "or use shuffle=False with cv=foldwise.HashedKFold()"
        raise make_budget_error(
            "Shuffling the training rows takes", size, job.budget.step_limit, remedy
        )
    records = trainer.compute_aggregate("Folds", prefixes.request_group_ids(folds)).items
    splitter = prefixes.PrefixSplitter(
        folds, np.concatenate([ids for _, ids in records]), sizes, generator
    )
    layout = ListMonoid(tuple((index, len(ids), None, None) for index, ids in records))
    return sizes, splitter_folds.SplitterFolds(splitter, layout, job.budget.step_limit, job.scratch)


def _run_on_training_rows(trainer: Trainer, generators: Sequence[FitGenerator[Any]]) -> list[Any]:
    """Run the generator of each holdout on its raw training rows."""
    step = Step("", "Folds", Operator(None), (INP,))
    create_goal = partial(trainer.goal_factory.create_reader_goal, step)
    goals = [
        create_goal(holdout, None, partial(iter, item)) for holdout, item in enumerate(generators)
    ]
    trainer.run_goals(goals, is_final=False)
    return [goal.result for goal in goals]
