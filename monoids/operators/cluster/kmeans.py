"""The operator for KMeans."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import DataError
from foldwise.monoids.common import lloyd
from foldwise.monoids.common.lloyd import CenteredPoints, run_lloyd
from foldwise.monoids.common.targets import get_weights
from foldwise.monoids.fallback import IterativeOperator
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator, gather_generators
from foldwise.monoids.summaries.counts import ROW_COUNT, ListMonoid, Sum
from foldwise.monoids.summaries.design_matrix import BLOCK_MOMENTS, FINITE_ROW_COUNT

# A label takes 4 bytes, and is copied several times while the batches are concatenated.
_BYTES_PER_LABEL = 16


@register(KMeans)
class KMeansOperator(IterativeOperator):
    """It uses the same initial centers as scikit-learn for a given `random_state`, and the same
    Lloyd iterations. Each iteration takes one pass, and k-means++ takes two per cluster. `labels_`
    is omitted, with a warning, if it would exceed the memory budget. Rows that fit in memory are
    passed to scikit-learn's `fit`, which a callable `init` requires.
    """

    is_rowwise = True

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return not callable(estimator.init)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        count, row_count = self.estimator.n_clusters, (yield ROW_COUNT).value
        if self.can_collect(context, row_count):
            return (yield from self.fit_collected(replace(context, has_consumers=False), row_count))
        fitted = self.fit_witness(context.repeat_example(max(count, 1)), max_iter=1, verbose=0)
        if row_count < count:
            raise DataError(f"n_clusters={count} exceeds the number of rows, {row_count}.")
        _, (moments, centered) = yield FINITE_ROW_COUNT, BLOCK_MOMENTS
        points, fitted._tol = CenteredPoints(centered.mean), fitted.tol * moments.variance.mean()
        starts = yield from self._init_centers(points, fitted._n_init)
        generators = [run_lloyd(points, start, fitted._tol, fitted.max_iter) for start in starts]
        runs = yield from gather_generators(generators)
        best = (yield from _select_best_run(points, runs)) if len(runs) > 1 else 0
        centers, fitted.n_iter_ = runs[best]
        fitted.cluster_centers_ = (centers + points.center).astype(fitted.cluster_centers_.dtype)
        keep_labels = row_count * _BYTES_PER_LABEL <= context.memory_limit
        options = {"points": points, "centers": centers, "keep_labels": keep_labels}
        inertia, sizes, labels = yield AggregateRequest(_assign_clusters, options, ordered=True)
        fitted.inertia_ = float(inertia.value)
        if keep_labels:
            fitted.labels_ = np.concatenate(labels.items)
        else:
            del fitted.labels_
            warnings.warn("labels_ is left out to keep the budget; use predict.", stacklevel=1)
        if (used := np.count_nonzero(sizes.value)) < count:
            message = f"Only {used} of the {count} clusters have any rows."
            warnings.warn(message, ConvergenceWarning, stacklevel=1)
        return fitted

    def _init_centers(self, points: CenteredPoints, run_count: int) -> FitGenerator[list[Array]]:
        init, count = self.estimator.init, self.estimator.n_clusters
        if not isinstance(init, str):
            return [check_array(init) - points.center]
        rng, starts = check_random_state(self.estimator.random_state), []
        if init == "k-means++":
            shape = count - 1, 2 + int(np.log(count))
            draws = [(rng.random_sample(), rng.random_sample(shape)) for _ in range(run_count)]
            generators = [lloyd.init_kmeans_plusplus(points, *draw) for draw in draws]
            return (yield from gather_generators(generators))
        for _ in range(run_count):  # sequential: each run advances `rng` by a variable amount
            starts.append((yield from lloyd.init_random_centers(points, count, rng)))
        return starts


def _select_best_run(points: CenteredPoints, runs: list[tuple[Array, int]]) -> FitGenerator[int]:
    """Return the index of the run with the lowest inertia, ignoring mere label permutations."""
    options = [{"points": points, "centers": centers} for centers, _ in runs]
    lifts = _assign_clusters, lloyd.sum_clusters
    summaries = yield tuple(AggregateRequest(lift, run) for run in options for lift in lifts)
    inertias = [inertia.value for inertia, _, _ in summaries[::2]]
    clusters = [np.sort(totals.value, axis=0) for totals in summaries[1::2]]
    best = 0
    for run, inertia in enumerate(inertias):
        if inertia < inertias[best] and not np.allclose(clusters[run], clusters[best], 1e-10, 0):
            best = run
    return best


def _assign_clusters(
    batch: Batch, points: CenteredPoints, centers: Array, keep_labels: bool = False
) -> tuple[Sum, Sum, ListMonoid | None]:
    labels, distances = points.find_nearest(batch, centers)
    sizes = np.bincount(labels, minlength=len(centers))
    inertia = distances @ get_weights(batch)
    return Sum(inertia), Sum(sizes), ListMonoid((labels,)) if keep_labels else None
