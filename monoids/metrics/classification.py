"""Metrics of predicted labels, all of which are computed from one confusion matrix."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn import metrics

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.requests import AggregateRequest, FitGenerator

FUNCTIONS = (
    metrics.accuracy_score,
    metrics.balanced_accuracy_score,
    metrics.cohen_kappa_score,
    metrics.f1_score,
    metrics.fbeta_score,
    metrics.hamming_loss,
    metrics.jaccard_score,
    metrics.matthews_corrcoef,
    metrics.precision_score,
    metrics.recall_score,
    metrics.zero_one_loss,
)


class Confusion(Monoid):
    """A sparse confusion matrix: (true, predicted) pairs of indices into `labels`, with weights."""

    labels: pa.Array
    true: Array
    predicted: Array
    weights: Array

    @classmethod
    def from_batch(cls, batch: Batch) -> Self:
        sides = batch.labels, columns.dictionary_encode(features.to_table(batch.X).columns[0])
        labels, mappings = columns.unify_dictionaries([side.values for side in sides])
        true, predicted = mappings[0][sides[0].codes], mappings[1][sides[1].codes]
        return cls._count_pairs(labels, true, predicted, batch.weights)

    def combine(self, other: Self) -> Self:
        labels, (left, right) = columns.unify_dictionaries([self.labels, other.labels])
        true = np.append(left[self.true], right[other.true])
        predicted = np.append(left[self.predicted], right[other.predicted])
        return self._count_pairs(labels, true, predicted, np.append(self.weights, other.weights))

    @classmethod
    def _count_pairs(
        cls, labels: pa.Array, true: Array, predicted: Array, weights: Array | None
    ) -> Self:
        pairs = columns.dictionary_encode(true.astype(np.int64) * len(labels) + predicted)
        true, predicted = np.divmod(pairs.values.to_numpy(), len(labels))
        return cls(labels, true, predicted, np.bincount(pairs.codes, weights))


CONFUSION = AggregateRequest(Confusion.from_batch, view="predict")


def compute_score(function: Callable[..., Any], options: dict[str, Any]) -> FitGenerator[float]:
    """Call the scikit-learn metric `function` on the distinct pairs, weighted by their counts."""
    confusion = yield CONFUSION
    labels = confusion.labels.to_numpy(zero_copy_only=False)
    true, predicted = labels[confusion.true], labels[confusion.predicted]
    return float(function(true, predicted, sample_weight=confusion.weights, **options))
