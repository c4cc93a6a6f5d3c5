"""Lloyd's algorithm and its initializations, which reproduce scikit-learn's results pass by pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from scipy import sparse

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.backends.errors import DataError
from foldwise.monoids.common.targets import get_weights, require_weight
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.summaries.design_matrix import DesignMatrix
from foldwise.monoids.summaries.random_indices import ChunkTotals, find_rows, request_chunk_totals

# Up to this many clusters, a dense membership matrix multiplies faster than a sparse one.
_MAX_DENSE_CLUSTERS = 64


@dataclass(frozen=True)
class CenteredPoints:
    """A view of a batch's rows, or of one `column`, as points relative to `center`."""

    center: Array
    column: int | None = None

    def get_points(self, batch: Batch) -> Array:
        return DesignMatrix.from_features(self._select_columns(batch), self.center).to_dense()

    def iter_scores(
        self, batch: Batch, centers: Array
    ) -> Iterator[tuple[slice, DesignMatrix, Array]]:
        """Yield, per chunk, the squared distances to `centers` minus each point's squared norm."""
        coefficients = np.column_stack([-2 * centers, np.square(centers).sum(axis=1)])
        X = self._select_columns(batch)
        for rows, design in DesignMatrix.iter_chunks(X, self.center, len(centers)):
            yield rows, design, design.compute_scores(coefficients)

    def iter_distances(self, batch: Batch, centers: Array) -> Iterator[tuple[slice, Array]]:
        """Yield, per chunk, the squared distances with shape (centers, rows)."""
        ones = np.append(np.ones(len(self.center)), 0)[None]
        for rows, design, scores in self.iter_scores(batch, centers):
            scores += design.to_squared().compute_scores(ones)
            yield rows, np.maximum(scores, 0, out=scores)

    def find_nearest(self, batch: Batch, centers: Array) -> tuple[Array, Array]:
        """Return the index of each row's nearest center and the squared distance to it."""
        labels, min_distances = np.empty(len(batch), np.int32), np.empty(len(batch))
        for rows, distances in self.iter_distances(batch, centers):
            labels[rows] = features.compute_row_argmax(-distances.T)
            min_distances[rows] = distances.min(axis=0)
        return labels, min_distances

    def _select_columns(self, batch: Batch) -> Features:
        if self.column is None:
            return batch.X
        return features.take_columns(batch.X, np.array([self.column]))


class FarthestPoints(Monoid):
    """The `count` points farthest from their centers. `totals` rows are (weight * point, weight)."""

    count: int
    distances: Array
    labels: Array
    totals: Array

    def combine(self, other: Self) -> Self:
        distances = np.append(self.distances, other.distances)
        selected = np.argsort(-distances, kind="stable")[: self.count]
        labels = np.append(self.labels, other.labels)
        totals = np.vstack([self.totals, other.totals])
        return type(self)(self.count, distances[selected], labels[selected], totals[selected])


def run_lloyd(
    points: CenteredPoints, centers: Array, tol: float, max_iter: int
) -> FitGenerator[tuple[Array, int]]:
    """Run Lloyd's algorithm, and return the centers and the number of iterations."""
    iteration, shift = 0, np.inf
    while iteration < max_iter and shift > tol:
        options = {"points": points, "centers": centers}
        totals = (yield AggregateRequest(sum_clusters, options)).value.copy()
        require_weight(totals[:, -1])
        if len(empty := np.flatnonzero(totals[:, -1] == 0)):
            farthest = yield AggregateRequest(_find_farthest, {**options, "count": len(empty)})
            if farthest.distances[0] > 1e-14 * np.square(centers).sum(axis=1).max():
                np.subtract.at(totals, farthest.labels, farthest.totals)
                totals[empty] = farthest.totals
        totals[totals[:, -1] <= 0] = totals[np.argmax(totals[:, -1])]
        moved = totals[:, :-1] / totals[:, -1:]
        centers, shift, iteration = moved, np.square(moved - centers).sum(), iteration + 1
    return centers, iteration


def init_kmeans_plusplus(
    points: CenteredPoints, first: float, trials: Array
) -> FitGenerator[Array]:
    """Run greedy k-means++ on uniform numbers: `first`, then a row of `trials` per center."""
    chunks = yield request_chunk_totals(get_weights)
    require_weight(chunks.total)
    drawn = yield from find_rows(np.array([first * chunks.total]), chunks, get_weights)
    centers = points.get_points(drawn)
    chunks = yield request_chunk_totals(partial(_compute_potential, points, centers))
    for fractions in trials:
        weight_function = partial(_compute_potential, points, centers)
        drawn = yield from find_rows(fractions * chunks.total, chunks, weight_function)
        candidates = points.get_points(drawn)
        options = {"points": points, "centers": centers, "candidates": candidates}
        potentials = yield AggregateRequest(_sum_potentials, options, ordered=True)
        best = int(np.argmin(potentials.total))
        centers, chunks = np.vstack([centers, candidates[best]]), potentials[best]
    return centers


def init_random_centers(
    points: CenteredPoints, count: int, rng: np.random.RandomState
) -> FitGenerator[Array]:
    """Draw `count` distinct rows by weight, redrawing duplicates as NumPy does."""
    excluded_ids, centers = np.empty(0, np.int64), []
    while len(excluded_ids) < count:
        weight_function = partial(_get_remaining_weights, excluded_ids)
        chunks = yield request_chunk_totals(weight_function)
        if not chunks.total > 0:
            raise DataError(f"fewer than {count} of its rows have any weight.")
        positions = rng.random_sample(count - len(excluded_ids)) * chunks.total
        drawn = yield from find_rows(positions, chunks, weight_function)
        drawn = drawn.take(np.sort(np.unique(drawn.row_ids, return_index=True)[1]))
        excluded_ids = np.append(excluded_ids, drawn.row_ids)
        centers.append(points.get_points(drawn))
    return np.vstack(centers)


def sum_clusters(batch: Batch, points: CenteredPoints, centers: Array) -> Sum:
    """Return, per center, the weighted sum of its nearest points and their total weight."""
    weights, totals = get_weights(batch), np.zeros((len(centers), centers.shape[1] + 1))
    for rows, design, scores in points.iter_scores(batch, centers):
        nearest: Array = scores == scores.min(axis=0)
        chunk_weights: Array = weights[rows]
        if len(centers) <= _MAX_DENSE_CLUSTERS and np.count_nonzero(nearest) == scores.shape[1]:
            members = np.multiply(nearest, chunk_weights, out=scores)
        else:  # ties are assigned to the first center
            labels = features.compute_row_argmax(nearest.T)
            parts = chunk_weights, labels, np.arange(scores.shape[1] + 1)
            members = sparse.csc_matrix(parts, scores.shape)
        totals += design.sum_rows(members)
    return Sum(totals)


def _find_farthest(
    batch: Batch, points: CenteredPoints, centers: Array, count: int
) -> FarthestPoints:
    labels, distances = points.find_nearest(batch, centers)
    rows = np.argsort(-distances, kind="stable")[:count]
    coordinates = np.column_stack([points.get_points(batch.take(rows)), np.ones(len(rows))])
    totals = coordinates * get_weights(batch)[rows, None]
    return FarthestPoints(count, distances[rows], labels[rows], totals)


def _compute_potential(points: CenteredPoints, centers: Array, batch: Batch) -> Array:
    minima = [distances.min(axis=0) for _, distances in points.iter_distances(batch, centers)]
    return np.asarray(np.concatenate(minima) * get_weights(batch))


def _sum_potentials(
    batch: Batch, points: CenteredPoints, centers: Array, candidates: Array
) -> ChunkTotals:
    weights, totals = get_weights(batch), np.zeros(len(candidates))
    for rows, distances in points.iter_distances(batch, np.vstack([centers, candidates])):
        old, new = np.split(distances, [len(centers)])
        totals += np.minimum(new, old.min(axis=0)) @ weights[rows]
    return ChunkTotals.from_batch(batch, totals)


def _get_remaining_weights(excluded_ids: Array, batch: Batch) -> Array:
    return np.where(np.isin(batch.row_ids, excluded_ids), 0, get_weights(batch))
