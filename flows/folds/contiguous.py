"""Unshuffled KFold, StratifiedKFold and TimeSeriesSplit, from row counts and no per-row memory."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.folds.base import Folds, make_batch_record, make_k_fold_splits
from foldwise.monoids.requests import AggregateRequest
from foldwise.monoids.summaries.counts import ListMonoid, ValueCounts


def _count_rows(batch: Batch) -> ListMonoid:
    return make_batch_record(batch, len(batch))


def _count_classes(batch: Batch) -> ListMonoid:
    return make_batch_record(batch, ValueCounts.from_column(batch.labels, ordered=True))


BATCH_SIZES_REQUEST = AggregateRequest(_count_rows, view="source", ordered=True)
CLASS_COUNTS_REQUEST = AggregateRequest(_count_classes, view="source", ordered=True)


class ContiguousFolds(Folds):
    """Folds in which a row's group depends on its rank within its stratum.

    `counts[i]` is the size of each stratum in batch `i`, and `ends[s]` the rank at which each group
    of stratum `s` ends. `strata` lists the classes, or is None for a single stratum.
    """

    is_batch_local = False

    def __init__(
        self,
        splits: Sequence[tuple[Array, Array]],
        identity: str,
        counts: dict[int, Array],
        ends: Array,
        strata: pa.Array | None = None,
    ) -> None:
        super().__init__(splits, identity)
        self._ends, self._strata, self._counts = ends, strata, counts
        sizes = np.array(list(counts.values()))
        self._offsets = dict(zip(counts, np.cumsum(sizes, axis=0) - sizes, strict=True))

    def assign_group_ids(self, batch: Batch, index: int) -> Array:
        sizes = self._count_group_rows(index)
        runs = np.tile(np.arange(sizes.shape[1], dtype=np.int16), len(sizes)).repeat(sizes.ravel())
        if self._strata is None or not len(batch):
            return runs
        _, (_, indices) = columns.unify_dictionaries([self._strata, batch.labels.values])
        strata = indices.astype(np.min_scalar_type(indices.max()))[batch.labels.codes]
        group_ids = np.empty_like(runs)
        group_ids[np.argsort(strata, kind="stable")] = runs
        return group_ids

    def get_nonempty_groups(self, index: int) -> Array:
        return np.flatnonzero(self._count_group_rows(index).sum(axis=0))

    def _count_group_rows(self, index: int) -> Array:
        """Return the row counts of batch `index`, by stratum and group."""
        if index not in self._counts:
            return np.zeros_like(self._ends)
        ends = np.clip(self._ends - self._offsets[index][:, None], 0, self._counts[index][:, None])
        return np.asarray(np.diff(ends, prepend=0))


def build_k_folds(splitter: Any, identity: str, sizes: ListMonoid) -> Folds:
    """Return the folds of a KFold. `sizes` is the result of `BATCH_SIZES_REQUEST`."""
    row_count, n_splits = sum(size for _, size in sizes.items), splitter.n_splits
    _check_row_count(row_count, n_splits)
    ends = np.cumsum(row_count // n_splits + (np.arange(n_splits) < row_count % n_splits))
    return ContiguousFolds(make_k_fold_splits(n_splits), identity, _to_counts(sizes), ends[None])


def build_stratified_folds(splitter: Any, identity: str, classes: ListMonoid) -> Folds:
    """Return the folds of a StratifiedKFold. `classes` is the result of `CLASS_COUNTS_REQUEST`.

    As in scikit-learn, fold sizes come from a round-robin allocation of the rows, sorted by class
    in order of first appearance.
    """
    strata, mappings = columns.unify_dictionaries([summary.values for _, summary in classes.items])
    counts = {
        index: np.bincount(mapping, summary.counts[:-2], len(strata)).astype(np.int64)
        for (index, summary), mapping in zip(classes.items, mappings, strict=True)
    }
    totals, n_splits = np.sum(list(counts.values()), axis=0), splitter.n_splits
    _check_row_count(totals.sum(), n_splits)
    if n_splits > totals.max():
        raise FoldwiseError(f"No class has {n_splits} rows, one for each fold; decrease n_splits.")
    if n_splits > (smallest := totals.min()):
        text = f"The least populated class has only {smallest} rows, fewer than {n_splits} folds."
        warnings.warn(text, UserWarning, stacklevel=1)
    class_bounds = np.append(0, np.cumsum(totals))[:, None]
    allocation = (class_bounds - np.arange(n_splits) + n_splits - 1) // n_splits
    ends = np.cumsum(np.diff(allocation, axis=0), axis=1)
    return ContiguousFolds(make_k_fold_splits(n_splits), identity, counts, ends, strata)


def build_time_series_folds(splitter: Any, identity: str, sizes: ListMonoid) -> Folds:
    """Return the folds of a TimeSeriesSplit. `sizes` is the result of `BATCH_SIZES_REQUEST`."""
    row_count, n_splits = sum(size for _, size in sizes.items), splitter.n_splits
    _check_row_count(row_count, n_splits + 1)
    test_size = splitter.test_size or row_count // (n_splits + 1)
    test_starts = row_count - test_size * np.arange(n_splits, 0, -1)
    train_stops = test_starts - splitter.gap
    if train_stops[0] <= 0:
        raise FoldwiseError(
            f"{splitter} leaves no training rows among {row_count:,}; decrease n_splits."
        )
    train_starts = np.maximum(train_stops - (splitter.max_train_size or row_count), 0)
    ends = np.unique(np.concatenate([train_starts, train_stops, test_starts, [row_count]]))

    def select_groups(start: int, stop: int) -> Array:
        return np.asarray((start < ends) & (ends <= stop), np.uint8)

    trains = map(select_groups, train_starts, train_stops, strict=True)
    tests = map(select_groups, test_starts, test_starts + test_size, strict=True)
    splits = list(zip(trains, tests, strict=True))
    return ContiguousFolds(splits, identity, _to_counts(sizes), ends[None])


def _to_counts(sizes: ListMonoid) -> dict[int, Array]:
    """Convert batch `sizes` to the `counts` of a single stratum."""
    return {index: np.array([size]) for index, size in sizes.items}


def _check_row_count(row_count: int, fold_count: int) -> None:
    if fold_count > row_count:
        raise FoldwiseError(f"{row_count} rows cannot fill {fold_count} folds; decrease n_splits.")
