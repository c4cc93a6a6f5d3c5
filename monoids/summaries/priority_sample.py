"""Priority sampling: a weighted sample of bounded size that includes all high-priority rows."""

from dataclasses import replace
from typing import Self

import numpy as np

from foldwise.backends.columnar import batch as batches
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.monoid import Monoid

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class PrioritySample(Monoid):
    """The rows whose uniform random key is below `threshold` times their priority.

    `threshold` decreases so that at most `max_rows` rows remain. A row's key is a hash of its ID,
    so it is equal in every sample and the request must be `ordered`.
    """

    max_rows: int
    threshold: float
    rows: Batch
    priorities: Array

    @classmethod
    def from_batch(cls, batch: Batch, priorities: Array, max_rows: int) -> Self:
        return cls(max_rows, 1.0, replace(batch, fold=None, extras=None), priorities)._trim_rows()

    def combine(self, other: Self) -> Self:
        rows = batches.stack([self.rows, other.rows])
        priorities = np.append(self.priorities, other.priorities)
        threshold = min(self.threshold, other.threshold)
        return type(self)(self.max_rows, threshold, rows, priorities)._trim_rows()

    def merge_newer(self, newer: Self, decay: float) -> Self:
        """Merge two samples of the same rows, scaling this sample's priorities by `decay`."""
        rows = batches.stack([self.rows, newer.rows])
        decayed = self.priorities * (self.threshold * decay)
        priorities = np.append(decayed, newer.priorities * newer.threshold)
        order = np.argsort(-priorities, kind="stable")
        selected = order[np.unique(rows.row_ids[order], return_index=True)[1]]
        merged = type(self)(2 * newer.max_rows, 1.0, rows.take(selected), priorities[selected])
        return merged._trim_rows()

    def to_weighted_batch(self) -> Batch:
        """Return the sampled rows with weights divided by their inclusion probabilities."""
        weights = 1.0 if self.rows.weights is None else self.rows.weights
        return replace(self.rows, weights=weights / np.minimum(self.priorities * self.threshold, 1))

    def _trim_rows(self) -> Self:
        keys = self.rows.row_ids.astype(np.uint64) * _GOLDEN_RATIO / 2.0**64
        threshold = self.threshold
        selected = np.flatnonzero(keys < threshold * self.priorities)
        if len(selected) > self.max_rows:
            ranks = keys[selected] / self.priorities[selected]
            threshold = float(np.partition(ranks, self.max_rows)[self.max_rows])
            selected = selected[ranks < threshold]
        rows = self.rows.take(selected)
        return type(self)(self.max_rows, threshold, rows, self.priorities[selected])
