"""Per-category statistics for encoders: first row, count and target moments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from foldwise.backends.columnar import columns, mixed_types
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, Column, DictionaryColumn
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.monoids.monoid import Monoid, get_summary_size
from foldwise.monoids.operator import FitContext, make_budget_error
from foldwise.monoids.summaries.counts import Sum, ValueCounts
from foldwise.monoids.summaries.grouped import FirstRow, GroupedSummary
from foldwise.monoids.summaries.moments import Moments

# Bytes per category besides its text: a Python string object and its entry in a lookup table.
_BYTES_PER_CATEGORY = 76
# The same if the library fits on all categories and stores them in pandas tables.
_LIBRARY_BYTES_PER_CATEGORY = 200
# A library's `fit` hashes each value and makes several copies of its input and output.
_FIT_BYTES_PER_VALUE, _FIT_BYTES_PER_ELEMENT = 130, 40

type _Summaries = Sequence[GroupedSummary | ValueCounts]


class CategoryClassCounts(Monoid):
    """The `FirstRow` of each category and its count per class, with `classes` unsorted."""

    classes: pa.Array
    summary: GroupedSummary

    def combine(self, other: Self) -> Self:
        classes, (left, right) = columns.unify_dictionaries([self.classes, other.classes])
        summary = self._expand_classes(left, len(classes))
        return type(self)(classes, summary.combine(other._expand_classes(right, len(classes))))

    def to_moments(self) -> GroupedSummary:
        """Replace the class counts by the `Moments` of the classes' ranks in ascending order."""
        first, counts = self.summary.parts[0], self.summary.parts[1].value
        ranks, weight = np.argsort(pc.sort_indices(self.classes)), counts.sum(axis=1, dtype=float)
        mean = counts @ ranks / np.maximum(weight, 1)
        squares = (counts * (ranks - mean[:, None]) ** 2).sum(axis=1)
        return GroupedSummary(self.summary.values, (first, Moments(weight, mean, squares)))

    def _expand_classes(self, indices: Array, size: int) -> GroupedSummary:
        first, original = self.summary.parts
        counts = np.zeros((len(original.value), size), np.int64)
        counts[:, indices] = original.value
        return GroupedSummary(self.summary.values, (first, Sum(counts)))


def summarize_categories(
    column: Column, rows: Array, target: Array | DictionaryColumn | None
) -> GroupedSummary | CategoryClassCounts:
    """Return the `FirstRow` and a target statistic of each category in `column`.

    The statistic is a row count if `target` is None, `Moments` if it is numeric, and a count per
    class if it is dictionary-encoded.
    """
    encoded = columns.dictionary_encode(column, allow_mixed=True).compact()
    slots, size = encoded.get_dictionary_indices().astype(np.intp), len(encoded.values) + 2
    first = FirstRow(np.full(size, FirstRow.NO_ROW))
    np.minimum.at(first.row, slots, rows)
    if target is None:
        return GroupedSummary(encoded.values, (first, Sum(np.bincount(slots, minlength=size))))
    if not isinstance(target, DictionaryColumn):
        return GroupedSummary(encoded.values, (first, compute_group_moments(target, slots, size)))
    width = len(target.values)
    counts = np.bincount(slots * width + target.codes, minlength=size * width)
    summary = GroupedSummary(encoded.values, (first, Sum(counts.reshape(size, width))))
    return CategoryClassCounts(target.values, summary)


def sort_by_appearance(summary: GroupedSummary) -> Array:
    """Return the indices of the non-empty slots, ordered by their first row."""
    first = summary.parts[0].row
    return np.argsort(first, kind="stable")[: np.count_nonzero(first != FirstRow.NO_ROW)]


def compute_group_moments(
    values: Array, groups: Array, size: int, weights: Array | None = None
) -> Moments:
    """Return the moments of `values` in each of `size` groups; `groups` holds the group indices."""

    def sum_groups(terms: Array) -> Array:
        return np.bincount(groups, terms if weights is None else terms * weights, size)

    weight = np.bincount(groups, weights, size).astype(np.float64)
    # Subtracting one of the values makes the variance of a constant exactly zero.
    origin = values[0 if weights is None else weights.argmax()]
    deviations = values - origin
    mean = sum_groups(deviations)
    np.divide(mean, weight, out=mean, where=weight > 1)
    deviations -= mean[groups]
    mean += origin
    return Moments(weight, mean, sum_groups(np.square(deviations, out=deviations)))


def merge_groups(moments: Moments, groups: Array, size: int) -> Moments:
    """Merge per-group `moments` into `size` groups; `groups` holds each one's new index."""
    between = compute_group_moments(moments.mean, groups, size, moments.weight)
    return replace(between, squares=between.squares + np.bincount(groups, moments.squares, size))


def merge_all_groups(moments: Moments) -> Moments:
    return merge_groups(moments, np.zeros(len(moments.weight), np.intp), 1)[0]


def get_numeric_target(batch: Batch, classes: pa.Array | None = None) -> Array:
    """Return the target as floats, or as indices into `classes` if that is not None."""
    if classes is None:
        values = columns.to_numpy(batch.target.columns[0], np.float64)
    else:
        indices = pc.index_in(batch.labels.values, classes).to_numpy(zero_copy_only=False)
        values = np.append(indices, (np.nan, np.nan))[batch.labels.codes]
    if not np.isfinite(values).all():
        raise DataError("The target holds a missing or infinite value; drop those rows first.")
    return values


def make_category_column(values: pa.Array, slots: Array, template: Column) -> Column:
    """Return a column with the type of `template` that holds the `values` at `slots`."""
    codes = np.where(slots < len(values), slots, slots - len(values) - 2).astype(np.int32)
    if mixed_types.is_mixed(values):
        return DictionaryColumn(codes, values, "object").to_pandas()
    if isinstance(template, DictionaryColumn):
        return DictionaryColumn(codes, values, template.dtype)
    dtype: Any = template.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        union = dtype.categories.append(pd.Index(values.to_pandas())).unique()
        dtype = pd.CategoricalDtype(union, dtype.ordered)
    objects = pd.Series(np.array([*values.to_pylist(), None, np.nan], object)[slots], dtype=object)
    if isinstance(template, np.ndarray) and template.dtype.kind != "f" and (codes < 0).any():
        dtype = np.float64
    return columns.from_pandas(objects.astype(dtype))


def replace_columns(example: Table, replacements: dict[int, Column], row_count: int = 1) -> Table:
    """Replace columns of `example` by position, and tile all columns to at least `row_count` rows."""
    row_count = max([row_count, *map(len, replacements.values())])
    parts = (replacements.get(index, column) for index, column in enumerate(example.columns))
    repeated = tuple(columns.take(part, np.arange(row_count) % len(part)) for part in parts)
    return replace(example, columns=repeated, row_count=row_count)


def check_library_fit_memory(
    names: Sequence[Any], summaries: _Summaries, width: int, context: FitContext
) -> None:
    """Raise BudgetError if a library's `fit` on `width` columns of all categories is too large."""
    max_count = max((len(summary.values) for summary in summaries), default=0)
    fit_bytes = (_FIT_BYTES_PER_VALUE + _FIT_BYTES_PER_ELEMENT * width) * max_count
    check_category_memory(names, summaries, context, _LIBRARY_BYTES_PER_CATEGORY, fit_bytes)


def check_category_memory(
    names: Sequence[Any],
    summaries: _Summaries,
    context: FitContext,
    bytes_per_category: int = _BYTES_PER_CATEGORY,
    fit_bytes: int = 0,
) -> None:
    """Raise BudgetError if the categories and `fit_bytes` exceed `context.memory_limit` bytes.

    `bytes_per_category` excludes the text of the category.
    """
    sizes = [len(summary.values) for summary in summaries]
    text_bytes = sum(summary.values.nbytes for summary in summaries)
    model_bytes = bytes_per_category * sum(sizes) + 2 * text_bytes
    required = context.model_count * model_bytes + fit_bytes + 2 * get_summary_size(summaries)
    if required > (limit := context.memory_limit):
        folds = f" in {context.model_count} folds" * (context.model_count > 1)
        name = names[int(np.argmax(sizes))]
        cause = f"column {name!r} has {max(sizes):,} distinct values, whose encoding{folds} takes"
        raise make_budget_error(cause, required, limit, "leave the column out, or hash it")
