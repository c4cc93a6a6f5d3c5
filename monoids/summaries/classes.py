"""Column totals and Gram matrices per class."""

from typing import Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.runtime.isolation import require_memory
from foldwise.monoids.monoid import Monoid, combine
from foldwise.monoids.requests import AggregateRequest
from foldwise.monoids.summaries.counts import sort_values
from foldwise.monoids.summaries.gram import Gram


class ClassTotals(Monoid):
    """One sparse row of totals per class. `combine` pads the narrower summary with zeros."""

    classes: pa.Array
    totals: sparse.csr_matrix

    def combine(self, other: Self) -> Self:
        classes, (left, right) = columns.unify_dictionaries([self.classes, other.classes])
        shape = len(classes), max(self.totals.shape[1], other.totals.shape[1])
        return type(self)(classes, self._expand(left, shape) + other._expand(right, shape))

    def to_sorted(self) -> tuple[Array, Array]:
        """Return the classes in ascending order and their totals as a dense matrix."""
        classes, order = sort_values(self.classes)
        return classes, self.totals[order].toarray()

    def _expand(self, indices: Array, shape: tuple[int, int]) -> sparse.csr_matrix:
        totals, order = self.totals, np.full(shape[0], len(indices))
        order[indices] = np.arange(len(indices))
        with_empty_row = totals.data, totals.indices, np.append(totals.indptr, totals.indptr[-1])
        return sparse.csr_matrix(with_empty_row, (len(indices) + 1, shape[1]))[order]


class ClassGrams(Monoid):
    """The Gram summary of each class's rows."""

    classes: pa.Array
    grams: tuple[Gram, ...]

    def combine(self, other: Self) -> Self:
        classes, indices = columns.unify_dictionaries([self.classes, other.classes])
        grams: dict[int, Gram] = {}
        for index, gram in zip(np.concatenate(indices), self.grams + other.grams, strict=True):
            grams[index] = combine(grams.get(index), gram)
        return type(self)(classes, tuple(grams[index] for index in range(len(classes))))

    def to_sorted(self) -> tuple[Array, list[Gram]]:
        """Return the classes in ascending order and their Gram summaries."""
        classes, order = sort_values(self.classes)
        return classes, [self.grams[index] for index in order]


def compute_class_grams(batch: Batch) -> ClassGrams:
    labels = batch.labels.compact()
    require_memory(16 * len(labels.values) * batch.X.shape[1] ** 2)  # with a serialized copy
    order = np.argsort(labels.codes.astype(np.min_scalar_type(len(labels.values))), kind="stable")
    groups = np.split(order, np.cumsum(labels.count_values()[:-3]))
    grams = tuple(Gram.from_blocks([features.take(batch.X, rows)]) for rows in groups)
    return ClassGrams(labels.values, grams)


CLASS_GRAMS = AggregateRequest(compute_class_grams)
