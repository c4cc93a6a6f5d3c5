"""Splits that are given as row indices. They count all rows of the data, with a target or not."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from sklearn.model_selection import PredefinedSplit

from foldwise.backends.columnar.batch import PARTITION_SHIFT, Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.folds.base import make_batch_record
from foldwise.flows.folds.splitter_folds import to_indices
from foldwise.monoids.compat.sklearn import CVIterableWrapper
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import ListMonoid


@dataclass(frozen=True)
class ReindexedSplitter:
    """The splits of `splitter` without the rows that lack a target, as indices into the rest."""

    splitter: Any
    has_target: Array

    def split(self, X: Any, y: Any, groups: Any) -> Iterator[tuple[Array, ...]]:
        new_indices = np.cumsum(self.has_target) - 1
        for pair in self.splitter.split(np.empty((len(self.has_target), 0))):
            sides = (to_indices(side, len(self.has_target)) for side in pair)
            yield tuple(new_indices[side[self.has_target[side]]] for side in sides)


def learn_index_splitter(splitter: Any, dataset: Dataset) -> FitGenerator[Any]:
    """Return a splitter of the rows that have a target. All batches must have been counted."""
    if dataset.view.selections or not isinstance(splitter, PredefinedSplit | CVIterableWrapper):
        return splitter
    dataset.load_row_counts()
    for index in dataset.manifest:
        if index not in dataset.row_counts:  # the store has evicted its row counts
            dataset.scan_batch(index, ())
    sizes = [dataset.row_counts[index][:2] for index in dataset.manifest]
    if not any(dropped_count for _, dropped_count in sizes):
        return splitter
    *starts, row_count = accumulate(map(sum, sizes), initial=0)
    if isinstance(splitter, PredefinedSplit) and len(splitter.test_fold) != row_count:
        raise FoldwiseError(
            f"PredefinedSplit has {len(splitter.test_fold):,} entries, but the data has "
            f"{row_count:,} rows. Give one for every row, including those without a target."
        )
    has_target = np.zeros(row_count, bool)
    records = yield AggregateRequest(_list_offsets, view="source", ordered=True)
    for index, offsets in records.items:
        has_target[starts[index] :][offsets] = True
    return ReindexedSplitter(splitter, has_target)


def _list_offsets(batch: Batch) -> ListMonoid:
    return make_batch_record(batch, (batch.row_ids % (1 << PARTITION_SHIFT)).astype(np.uint32))
