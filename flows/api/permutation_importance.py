"""The `permutation_importance` job: the loss in score when one column's values are shuffled."""

import copy
import itertools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
from sklearn.utils import Bunch, check_random_state

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, Column
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.api.launcher import launch_job
from foldwise.flows.api.predict import load_fitted_model
from foldwise.flows.api.score import prepare_scoring, require_protected_values
from foldwise.flows.api.search_result import get_estimator, get_scoring
from foldwise.flows.planning.plan import INP, PlannedEstimator, Step
from foldwise.flows.runtime.options import JobOptions
from foldwise.flows.training.goals import Goal
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.reused_steps import PartOperator, PlannedPart, create_kernel_step
from foldwise.flows.training.scoring import create_score_goals, create_scoring_step, flatten_scores
from foldwise.flows.training.trainer import Trainer
from foldwise.monoids.requests import FitGenerator
from foldwise.monoids.summaries.ranks import RANKS, Ranks
from foldwise.monoids.summaries.sample import sample_rows
from foldwise.storage.hashing.keys import compute_code_fingerprint

# The shuffled values come from a uniform sample of at most this many rows and values.
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES = 100_000, 4_000_000
# A ranking metric keeps megabytes per shuffle, so only this many shuffles share a pass.
_SHUFFLES_PER_PASS = 16


@dataclass(frozen=True)
class _Shuffle:
    """Replaces the column `name`: the row of rank i gets `values[order[i % len(order)]]`."""

    name: Hashable
    values: Column
    order: Array
    ranks: Ranks

    def __call__(self, batch: Batch) -> Table:
        table = features.to_table(batch.X)
        indices = self.order.take(self.ranks.get_ranks(batch.row_ids) % len(self.order))
        parts = list(table.columns)
        parts[table.names.index(self.name)] = columns.take(self.values, indices)
        return replace(table, columns=tuple(parts))


@document_job
def permutation_importance(
    model: Any,
    data: Any,
    *,
    target: Hashable | list[Any] | None = None,
    scoring: Any = None,
    n_repeats: int = 5,
    random_state: Any = None,
    **kwargs: Unpack[JobOptions],
) -> Any:
    """Measure how much a fitted model's score depends on each column, like scikit-learn's function.

    Up to 100,000 rows and four million values, the shuffles are scikit-learn's. Beyond that, a
    column is filled with the shuffled values of a uniform sample of that size.

    Parameters
    ----------
    $model
    $data
    $target
    $scoring
    n_repeats : int, default=5
        Number of shuffles of each column.
    random_state : int, RandomState or None, default=None
        Seed of the shuffles.
    $options

    Returns
    -------
    Bunch or dict of Bunch
        `importances` of shape (n_features, n_repeats), their `importances_mean` and
        `importances_std`, and the `feature_names`. With several metrics, one Bunch for each.

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> from sklearn.linear_model import Ridge
    >>> frame = pd.DataFrame({"x": range(9), "noise": [1, 0, 0] * 3, "y": range(0, 18, 2)})
    >>> model = Ridge().fit(frame[["x", "noise"]], frame["y"])
    >>> result = fw.permutation_importance(model, frame, target="y", orchestrate=False)
    >>> result.feature_names[result.importances_mean.argmax()]
    'x'
    """
    if n_repeats < 1:
        raise FoldwiseError(f"n_repeats= must be at least 1, got {n_repeats}.")
    model, scoring = get_estimator(model), get_scoring(model) if scoring is None else scoring
    source, options, roles, scorers = prepare_scoring(model, data, target, scoring, kwargs)

    def run_job(job: JobContext) -> tuple[dict[str, Bunch], Trainer]:
        trainer, planned = load_fitted_model(job, model, roles)
        require_protected_values(trainer, scorers)
        generator = check_random_state(
            job.plan.seed if random_state is None else copy.deepcopy(random_state)
        )
        shuffles = list(_iter_shuffles(trainer, n_repeats, generator.randint(2**31)))
        baseline, *scores = _score_shuffles(trainer, planned, scorers, [None, *shuffles])
        names = list(trainer.dataset.features)
        rows = [names.index(shuffle.name) for shuffle in shuffles[::n_repeats]]
        results = {}
        for metric, score in baseline.items():
            values = np.zeros((len(names), n_repeats))
            values[rows] = score - np.reshape([item[metric] for item in scores], (-1, n_repeats))
            moments = {
                "importances_mean": values.mean(axis=1),
                "importances_std": values.std(axis=1),
            }
            results[metric] = Bunch(**moments, importances=values, feature_names=names)
        return results, trainer

    request = {"model": model, "target": roles.target, "scoring": scoring}
    results = launch_job("importance", source, options, request, run_job)
    return (
        results["score"]
        if list(results) == ["score"] and not isinstance(scoring, Mapping)
        else results
    )


def _iter_shuffles(trainer: Trainer, repeat_count: int, seed: int) -> Iterator[_Shuffle]:
    """Yield the shuffles of each column that the model reads. All columns get the same orders."""
    names = tuple(filter(trainer.dataset.required_features.__contains__, trainer.dataset.features))
    size = max(min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // len(names)), 1000)

    def request_sample() -> FitGenerator[Any]:
        return (yield replace(sample_rows(size, seed), view="source", columns=names), RANKS)

    sample, ranks = trainer.run_generator("INP", request_sample())
    generator, indices = check_random_state(seed), np.arange(len(sample.rows))
    orders = [indices.copy()]
    for _ in range(repeat_count):  # each repeat shuffles the result of the previous one
        generator.shuffle(indices)
        orders.append(orders[-1][indices])
    for name, order in itertools.product(names, orders[1:]):
        yield _Shuffle(name, sample.rows.X[name], order, ranks)


def _score_shuffles(
    trainer: Trainer,
    planned: PlannedEstimator,
    scorers: Mapping[str, Any],
    shuffles: list[_Shuffle | None],
) -> Iterator[dict[str, Any]]:
    """Yield the scores by metric after each of `shuffles`, where None changes nothing."""
    part = PlannedPart.from_models(planned, trainer.models, None)
    operator = PartOperator(part, trainer.models.get_code_key(compute_code_fingerprint(part)))

    def create_goals(shuffle: _Shuffle | None) -> dict[str, Goal]:
        shuffled = planned
        if shuffle:
            root, output = create_kernel_step(INP, shuffle, shuffle), planned.output
            shuffled = replace(
                planned, output=Step(output.name, output.label, operator, (root,)), root=root
            )
        step = create_scoring_step(shuffled)
        return create_score_goals(trainer, step, scorers, None, None, lambda: part.estimator)

    is_small = all(
        getattr(scorer, "_response_method", "predict") == "predict" for scorer in scorers.values()
    )
    for group in itertools.batched(
        shuffles, len(shuffles) if is_small else _SHUFFLES_PER_PASS, strict=False
    ):
        goals = list(map(create_goals, group))
        trainer.run_goals(
            [goal for by_metric in goals for goal in by_metric.values()], is_final=False
        )
        yield from (
            flatten_scores({name: goal.result for name, goal in item.items()}) for item in goals
        )
