"""CatBoostEncoder's training output: the mean target of the preceding rows in each row's group."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.batch import PARTITION_SHIFT, Batch, stack
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import BudgetError
from foldwise.monoids.operators.category_encoders import inputs
from foldwise.monoids.operators.category_encoders.fit_transform import Grouping
from foldwise.monoids.summaries.categories import get_numeric_target
from foldwise.monoids.summaries.ranks import Ranks


@dataclass(frozen=True)
class _StoredEncoding:
    """Looks up the encoded values, which are stored for every row."""

    ranks: Ranks
    encoded: dict[Hashable, Array]

    def __call__(self, table: Table, batch: Batch) -> dict[Hashable, Array]:
        ranks = self.ranks.get_ranks(batch.row_ids)
        return {name: codes[ranks] for name, codes in self.encoded.items()}


@dataclass(frozen=True)
class _RecomputedEncoding:
    """Recomputes the encoded values from the group totals at the start of each partition.

    `initial_totals` holds the count and sum, including the prior, of each group in a partition.
    `largest` is the display name of the column with the most groups.
    """

    groupings: dict[Hashable, Grouping]
    largest: Hashable
    classes: pa.Array | None
    row_counts: dict[int, int]
    initial_totals: dict[tuple[int, Hashable], Array]

    def __call__(self, table: Table, batch: Batch) -> dict[Hashable, Array]:
        partition = _get_partition(batch)
        is_sorted = (np.diff(batch.row_ids) >= 0).all() and _get_partition(batch, -1) == partition
        if not is_sorted or len(batch) != self.row_counts[partition]:
            raise _make_budget_error("to be shuffled for a later step", self.largest)
        target, encoded = get_numeric_target(batch, self.classes), {}
        for name, grouping in self.groupings.items():
            grouped = _GroupedRows(grouping, table[name])
            encoded[name] = grouped.compute_means(target, self.initial_totals[partition, name])[0]
        return encoded


class _GroupedRows:
    """The rows of one partition, sorted by group."""

    def __init__(self, grouping: Grouping, column: columns.Column) -> None:
        groups = grouping(column).astype(np.min_scalar_type(len(grouping.counts)))
        sizes = np.bincount(groups)
        self.groups = np.flatnonzero(sizes)
        self._sizes, self._order = sizes[self.groups], np.argsort(groups, kind="stable")
        self._is_missing = grouping.is_missing[self.groups]

    def compute_means(self, target: Array, initial_totals: Array) -> tuple[Array, Array]:
        """Return the mean of the preceding targets for each row, and the final group totals."""
        sizes, values = self._sizes, target[self._order]
        starts = np.cumsum(sizes) - sizes
        totals = np.add.reduceat(values, starts)
        # All groups share one cumulative sum. Centering each group limits its rounding error.
        centers = (totals / sizes).repeat(sizes)
        residuals = values - centers
        running = np.cumsum(residuals) - residuals
        positions = np.arange(len(values)) - starts.repeat(sizes)
        means = np.empty(len(values))
        with np.errstate(invalid="ignore", divide="ignore"):
            sums = (running - running[starts].repeat(sizes)) + positions * centers
            offsets = np.where(self._is_missing, np.nan, initial_totals[1])
            counts = positions + initial_totals[0].repeat(sizes)
            means[self._order] = (sums + offsets.repeat(sizes)) / counts
        return means, initial_totals + np.array([sizes, totals])


def compute_ordered_statistics(
    fitted: Any,
    groupings: dict[Hashable, Grouping],
    largest: Hashable,
    classes: pa.Array | None,
    ranks: Ranks,
    memory_limit: int | None,
    batches: Iterable[Batch],
) -> inputs.EncodeFunction:
    """Return the encode function: stored per row, or per partition if `memory_limit` is set."""
    prior = np.array([[fitted.a], [fitted.a * fitted._mean]])
    totals = {name: prior.repeat(len(group.counts), axis=1) for name, group in groupings.items()}
    stored_rows = 0 if memory_limit else ranks.rows
    stored = _StoredEncoding(ranks, {name: np.empty(stored_rows) for name in groupings})
    recomputed = _RecomputedEncoding(groupings, largest, classes, {}, {})
    offset = stored_bytes = 0
    for partition, batch in _iter_partitions(batches):
        table, target = inputs.get_input_table(fitted, batch), get_numeric_target(batch, classes)
        for name, grouping in groupings.items():
            grouped = _GroupedRows(grouping, table[name])
            initial_totals = totals[name][:, grouped.groups]
            means, totals[name][:, grouped.groups] = grouped.compute_means(target, initial_totals)
            if memory_limit:
                recomputed.initial_totals[partition, name] = initial_totals
                if (stored_bytes := stored_bytes + initial_totals.nbytes) > memory_limit // 2:
                    raise _make_budget_error("to be kept", largest)
            else:
                stored.encoded[name][offset : offset + len(batch)] = means
        recomputed.row_counts[partition] = len(batch)
        offset += len(batch)
    return recomputed if memory_limit else stored


def _iter_partitions(batches: Iterable[Batch]) -> Iterator[tuple[int, Batch]]:
    """Yield each partition's index and its rows in order, merging folds and slices."""
    for partition, parts in groupby(batches, _get_partition):
        batch = stack(list(parts))
        is_sorted = (np.diff(batch.row_ids) >= 0).all()
        batch = batch if is_sorted else batch.take(np.argsort(batch.row_ids, kind="stable"))
        yield partition, batch


def _get_partition(batch: Batch, row: int = 0) -> int:
    return int(batch.row_ids[row] >> PARTITION_SHIFT)


def _make_budget_error(purpose: str, column: Hashable) -> BudgetError:
    return BudgetError(
        f"the running means of column {column!r} are too many {purpose} within the budget. Raise "
        "memory=, or use LeaveOneOutEncoder, which keeps nothing for each row."
    )
