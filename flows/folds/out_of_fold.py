"""Out-of-fold outputs: each row goes to the model of the split that tests it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import PARTITION_SHIFT, Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.folds.base import Folds, make_batch_record
from foldwise.monoids.operator import Kernel
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import ListMonoid

_OFFSET_MASK = (1 << PARTITION_SHIFT) - 1


@dataclass(frozen=True)
class OutOfFoldKernel:
    """`kernels[h]` for the test rows of split `h`.

    `holdouts` has, for each batch, the split that tests the row at each offset, and a final 0.
    Any other row was not trained on, and goes to split 0.
    """

    holdouts: Mapping[int, Array]
    kernels: Sequence[Kernel]

    def __call__(self, batch: Batch) -> Features:
        indices, offsets = batch.row_ids >> PARTITION_SHIFT, batch.row_ids & _OFFSET_MASK
        holdouts: Array = np.zeros(len(batch), np.int16)
        for index in self.holdouts.keys() & set(np.unique(indices, sorted=False).tolist()):
            mask = indices == index
            holdouts[mask] = self.holdouts[index].take(offsets[mask], mode="clip")
        order = np.argsort(holdouts, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(holdouts[order])) + 1)
        if len(groups) == 1:
            return self.kernels[holdouts[0]](batch)
        outputs = [self.kernels[holdouts[rows[0]]](batch.take(rows)) for rows in groups]
        inverse = np.empty_like(order)
        inverse[order] = np.arange(len(order))
        return features.take(features.stack(outputs), inverse)


def learn_test_holdouts(folds: Folds) -> FitGenerator[dict[int, Array]]:
    """Return the `holdouts` of `OutOfFoldKernel`, which take one or two bytes per row."""
    counts = np.array(list(map(folds.get_multiplicities, folds.holdouts)))
    options = {"counts": counts, "identity": folds.identity}
    records = yield AggregateRequest(_list_holdouts, options, "source", ordered=True)
    return dict(records.items)


def _list_holdouts(batch: Batch, counts: Array, identity: str) -> ListMonoid:
    """`identity` is part of the request's key, since `batch.fold` depends on it."""
    if (counts.sum(axis=0)[batch.fold] != 1).any():
        raise FoldwiseError(
            "Out-of-fold prediction only works for partitions, in which cv= tests each row exactly "
            "once; use a splitter such as KFold."
        )
    offsets = batch.row_ids & _OFFSET_MASK
    holdouts = np.zeros(offsets.max() + 2, np.min_scalar_type(len(counts)))
    holdouts[offsets] = counts.argmax(axis=0)[batch.fold]
    return make_batch_record(batch, holdouts)
