"""The operator for FeatureAgglomeration."""

from typing import Any

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist, squareform
from sklearn.cluster import FeatureAgglomeration

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.dummy_data import infer_float_dtype, make_dummy_batch
from foldwise.monoids.common.gram_fallback import estimate_gram_memory, fit_in_memory_or_raise
from foldwise.monoids.common.projection import ProjectionOperator
from foldwise.monoids.compat.sklearn import cut_tree
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.summaries.gram import GRAM, MAX_WIDTH, Gram
from foldwise.monoids.summaries.moments import require_finite
from foldwise.monoids.summaries.spectrum import compute_square_root

_EUCLIDEAN = ("euclidean", "l2")
_ANGULAR = ("cosine", "correlation")
_MANHATTAN = ("manhattan", "l1", "cityblock")


@register(FeatureAgglomeration)
class FeatureAgglomerationOperator(ProjectionOperator):
    """`metric` must be Euclidean, Manhattan, cosine or correlation, and `connectivity` must not be
    a callable.
    """

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        is_supported = estimator.metric in (*_EUCLIDEAN, *_ANGULAR, *_MANHATTAN)
        return is_supported and not callable(estimator.connectivity)

    def estimate_summary_memory(self, width: int, classes: int = 1) -> int:
        return estimate_gram_memory(width) if width > MAX_WIDTH else 0

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        estimator = self.estimator
        infer_float_dtype(context, accept_sparse=False)
        if (size := self.estimate_summary_memory(context.width)) > context.memory_limit:
            return (yield from fit_in_memory_or_raise(estimator, context, size))
        if estimator.metric in _MANHATTAN:
            self.fit_witness(context.example)  # raises for linkage="ward"
            manhattan = yield AggregateRequest(_sum_manhattan_distances)
            return self._fit_distances(context, squareform(manhattan.value))
        gram = yield GRAM
        if estimator.metric in _EUCLIDEAN and estimator.linkage != "ward":
            return self._fit_distances(context, _compute_euclidean(gram))
        rows = _make_equivalent_rows(gram, estimator.metric)
        fitted = self.fit_witness(make_dummy_batch(context, rows))
        if estimator.linkage == "ward" and estimator.connectivity is None:
            _rebuild_ward_tree(fitted, _compute_euclidean(gram))
        return fitted

    def _fit_distances(self, context: FitContext, distances: Array) -> Any:
        # Without `connectivity`, single linkage numbers the clusters differently if the distances
        # are precomputed. The rows of the distance matrix have the same distances in the maximum
        # norm.
        as_points = self.estimator.linkage == "single" and self.estimator.connectivity is None
        metric = "chebyshev" if as_points else "precomputed"
        return self.fit_witness(make_dummy_batch(context, distances), metric=metric)

    def get_projection(self, fitted: Any) -> tuple[Array, Array | float] | None:
        if fitted.pooling_func is not np.mean:
            return None
        membership = fitted.labels_[:, None] == np.arange(fitted.n_clusters_)
        return membership / membership.sum(axis=0), 0.0


def _sum_manhattan_distances(batch: Batch) -> Sum:
    """Return the Manhattan distance between each pair of columns."""
    matrix = features.to_numeric_matrix(batch.X)
    require_finite(matrix.sum(axis=0), batch.X)
    return Sum(pdist(np.ascontiguousarray(matrix.T), "cityblock"))


def _make_equivalent_rows(gram: Gram, metric: str) -> Array:
    """Return a few rows whose columns have the same distances and angles as the data's."""
    root = compute_square_root(gram.scatter)
    if metric == "correlation":
        return np.vstack([root, -root])
    return np.vstack([root, np.sqrt(gram.weight) * gram.mean])


def _compute_euclidean(gram: Gram) -> Array:
    """Return the distances between columns, rounded so that integer columns keep their ties."""
    scatter_sums = np.add.outer(np.diag(gram.scatter), np.diag(gram.scatter))
    offsets = gram.weight * np.subtract.outer(gram.mean, gram.mean) ** 2
    squares = np.maximum(scatter_sums - (gram.scatter + gram.scatter.T) + offsets, 0)
    is_integer = np.abs(squares - np.rint(squares)) <= 1e-13 * (scatter_sums + offsets)
    return np.asarray(np.sqrt(np.where(is_integer, np.rint(squares), squares)))


def _rebuild_ward_tree(fitted: Any, distances: Array) -> None:
    """Rebuild Ward's tree from `distances`, which keep ties that the equivalent rows lose."""
    tree = hierarchy.ward(squareform(distances, checks=False))
    fitted.children_ = tree[:, :2].astype(np.intp)
    if hasattr(fitted, "distances_"):
        fitted.distances_ = tree[:, 2]
    if fitted.distance_threshold is not None:
        fitted.n_clusters_ = np.count_nonzero(tree[:, 2] >= fitted.distance_threshold) + 1
        fitted._n_features_out = fitted.n_clusters_
    fitted.labels_ = cut_tree(fitted.n_clusters_, fitted.children_, fitted.n_leaves_)
