"""Column sums from which the simple and statistical metafeatures are computed."""

from collections.abc import Hashable
from typing import Self

import numpy as np

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.summaries.distinct import BoundedSet, collect_distinct_values
from foldwise.monoids.summaries.moments import require_finite

type _Names = tuple[Hashable, ...]

_MAX_CORRELATED = 128


class ColumnSums(Monoid):
    """Sums over rows, of values shifted by an origin near their mean to preserve precision.

    `powers` has the sums of each numeric column's 0th to 4th powers. `products` is the Gram matrix
    of the first `_MAX_CORRELATED` numeric columns and their non-missing indicators.
    """

    missing_counts: Array
    incomplete_row_count: int
    powers: Array
    products: Array

    def combine(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(left + right for left, right in pairs))


def summarize_columns(
    batch: Batch, numbers: _Names, categories: _Names, origin: Array, limit: int
) -> tuple[ColumnSums, tuple[BoundedSet, ...]]:
    """Return the sums of `batch`, and up to `limit` distinct values of each of `categories`."""
    table = features.to_table(batch.X)
    masks = [columns.get_missing_mask(table[name]) for name in (*numbers, *categories)]
    pair_count = min(len(numbers), _MAX_CORRELATED)
    powers, pairs = np.empty((5, len(numbers))), np.empty((2 * pair_count, len(batch)))
    for index, values in enumerate(features.iter_numeric_columns(table.select(numbers))):
        observed, values = ~masks[index], np.where(masks[index], 0, values - origin[index])
        with np.errstate(all="ignore"):
            square = values * values
            sums = observed.sum(), values.sum(), square.sum(), square @ values, square @ square
        powers[:, index] = sums
        if index < pair_count:
            pairs[index], pairs[pair_count + index] = values, observed
    require_finite(powers[1], table.select(numbers), "an infinite value")
    missing_counts = np.array([mask.sum() for mask in masks])
    total = ColumnSums(missing_counts, int(np.any(masks, axis=0).sum()), powers, pairs @ pairs.T)
    return total, collect_distinct_values(table.select(categories), limit)
