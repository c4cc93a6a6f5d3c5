"""Gram matrices: the sufficient statistics of least-squares models."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, DictionaryColumn, split_range
from foldwise.backends.columnar.features import Features
from foldwise.monoids.monoid import Monoid, combine_all
from foldwise.monoids.requests import AggregateRequest
from foldwise.monoids.summaries.counts import merge_slots, sort_values
from foldwise.monoids.summaries.moments import require_finite

# Above this column count, a Gram matrix is larger than the batches that it summarizes.
MAX_WIDTH = 1024
_CHUNK_ELEMENTS = 1 << 20


class Gram(Monoid):
    """The means and centered cross-products of numeric columns, followed by one-hot columns.

    Each entry of `levels` lists the values of one categorical column, which has a one-hot column
    per value, one for None and one for NaN. `combine` aligns summaries whose values differ.
    """

    weight: float
    mean: Array
    scatter: Array
    levels: tuple[pa.Array, ...] = ()

    @classmethod
    def from_blocks(
        cls,
        blocks: Sequence[Features],
        encoded: Sequence[DictionaryColumn] = (),
        weights: Array | None = None,
    ) -> Self:
        """Summarize the horizontally stacked numeric `blocks` and the categorical `encoded` columns."""
        flat = [part for X in blocks for part in features.get_blocks(X)]
        encoded = [column.compact() for column in encoded]
        if encoded:
            flat.append(_encode_one_hot(encoded))
        step = max(_CHUNK_ELEMENTS // sum(map(features.count_row_elements, flat)), 1024)
        chunks = split_range(flat[0].shape[0], step)
        total = combine_all(_compute_chunk_gram(flat, weights, rows) for rows in chunks)
        start = 0
        for X in blocks:
            require_finite(total.mean[start : (start := start + X.shape[1])], X)
        levels = tuple(column.values for column in encoded)
        return cls(total.weight, total.mean, total.scatter, levels)

    def combine(self, other: Self) -> Self:
        left, right = self._align_levels(other) if self.levels else (self, other)
        weight = left.weight + right.weight
        fraction = right.weight / weight if weight else 0.0
        delta = right.mean - left.mean
        scatter = np.outer(delta, delta * (left.weight * fraction))
        scatter += left.scatter
        scatter += right.scatter
        return type(self)(weight, left.mean + delta * fraction, scatter, left.levels)

    @property
    def numeric_count(self) -> int:
        """The number of columns before the one-hot columns."""
        return len(self.mean) - sum(len(level) + 2 for level in self.levels)

    def get_level_indices(self, level: int) -> Array:
        """Return the indices of the one-hot columns of categorical column `level`."""
        ends = self.numeric_count + np.cumsum([len(values) + 2 for values in self.levels])
        return np.arange(ends[level] - len(self.levels[level]) - 2, ends[level])

    def get_classes(self) -> tuple[Array, Array]:
        """Return the sorted values of the last categorical column and their column indices."""
        classes, order = sort_values(self.levels[-1])
        return classes, self.get_level_indices(-1)[order]

    def expand_columns(self, indices: Array, size: int, levels: tuple[pa.Array, ...]) -> Self:
        """Return a summary of `size` columns: these at `indices`, and zeros elsewhere."""
        mean, scatter = np.zeros(size), np.zeros((size, size))
        mean[indices], scatter[np.ix_(indices, indices)] = self.mean, self.scatter
        return type(self)(self.weight, mean, scatter, levels)

    def _align_levels(self, other: Self) -> tuple[Self, Self]:
        size, levels = self.numeric_count, []
        left, right = [np.arange(size)], [np.arange(size)]
        for pair in zip(self.levels, other.levels, strict=True):
            union, (left_slots, right_slots) = merge_slots(pair, allow_mixed=False)
            left.append(size + left_slots)
            right.append(size + right_slots)
            levels.append(union)
            size += len(union) + 2
        expanded = self.expand_columns(np.concatenate(left), size, tuple(levels))
        return expanded, other.expand_columns(np.concatenate(right), size, tuple(levels))


def _encode_one_hot(encoded: Sequence[DictionaryColumn]) -> sparse.csr_matrix:
    sizes = np.array([len(column.values) + 2 for column in encoded], np.int32)
    indices = np.column_stack([column.get_dictionary_indices() for column in encoded])
    indices = indices + (np.cumsum(sizes) - sizes)
    starts = np.arange(0, indices.size + 1, len(encoded))
    shape = (len(indices), sizes.sum())
    return sparse.csr_matrix((np.ones(indices.size), indices.ravel(), starts), shape)


def _compute_chunk_gram(blocks: Sequence[Features], weights: Array | None, rows: slice) -> Gram:
    """Summarize `rows`. Dense columns are centered before the product, and sparse ones after it."""
    blocks = [features.take(block, rows) for block in blocks]
    weights = None if weights is None else weights[rows]
    row_count = blocks[0].shape[0]
    dense_columns: list[Array] = []
    csr_parts, is_dense = [sparse.csr_matrix((row_count, 0))], []
    for block in blocks:
        if sparse.issparse(block):
            matrix = features.to_numeric_matrix(block)
            # A column of zeros and ones loses no precision when it is centered afterwards.
            mask = np.bincount(matrix.indices, matrix.data != 1, matrix.shape[1]) > row_count / 2
            if mask.any():
                dense_columns.extend(matrix[:, mask].toarray(order="F").T)
            csr_parts.append(matrix[:, ~mask] if mask.any() else matrix)
            is_dense.extend(mask)
        else:
            dense_columns.extend(features.iter_numeric_columns(block))
            is_dense.extend([True] * block.shape[1])
    weight = float(row_count if weights is None else weights.sum())
    if not weight:
        return Gram(0.0, np.zeros(len(is_dense)), np.zeros((len(is_dense),) * 2))
    dense, means = np.empty((len(dense_columns), row_count)), np.empty(len(dense_columns))
    with np.errstate(invalid="ignore"):
        for position, (deviations, column) in enumerate(zip(dense, dense_columns, strict=True)):
            np.subtract(column, column[0], out=deviations)
            shift = (deviations.sum() if weights is None else deviations @ weights) / weight
            deviations -= shift
            means[position] = column[0] + shift
        inner = dense @ (dense if weights is None else dense * weights).T
    codes = csr_parts[-1] if len(csr_parts) <= 2 else sparse.hstack(csr_parts[1:], format="csr")
    weighted = (codes if weights is None else codes.multiply(weights[:, None]).tocsr()).T
    totals = weighted @ np.ones(row_count)
    cross = weighted @ dense.T if codes.nnz else np.zeros((codes.shape[1], len(dense_columns)))
    outer = (weighted @ codes).toarray() - np.outer(totals, totals / weight)
    order = np.argsort(np.argsort(~np.array(is_dense, bool), kind="stable"))
    scatter = np.block([[inner, cross.T], [cross, outer]])[np.ix_(order, order)]
    return Gram(weight, np.append(means, totals / weight)[order], scatter)


def compute_input_gram(batch: Batch) -> Gram:
    return Gram.from_blocks([batch.X])


def compute_regression_gram(batch: Batch, weighted: bool = False) -> Gram:
    return Gram.from_blocks([batch.X, batch.target], weights=batch.weights if weighted else None)


def compute_class_gram(
    batch: Batch, weighted: bool = False, class_weight: Mapping[Any, float] | None = None
) -> Gram:
    weights = compute_row_weights(batch, weighted, class_weight)
    return Gram.from_blocks([batch.X], [batch.labels], weights)


def compute_row_weights(
    batch: Batch, weighted: bool, class_weight: Mapping[Any, float] | None = None
) -> Array | None:
    """Return each row's sample weight times its class weight, or None if neither applies."""
    weights = batch.weights if weighted else None
    if not class_weight:
        return weights
    labels = batch.labels.get_dictionary()
    by_class = np.array([class_weight.get(label, 1.0) for label in labels], float)
    return by_class[batch.labels.codes] * (1.0 if weights is None else weights)  # type: ignore[no-any-return]


GRAM = AggregateRequest(compute_input_gram)
REGRESSION_GRAM = AggregateRequest(compute_regression_gram)
CLASS_GRAM = AggregateRequest(compute_class_gram)
