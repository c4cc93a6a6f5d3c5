"""Reductions: one train task on every batch, and the combination of its results."""

import copy
import threading
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from foldwise.backends.columnar.batch import Batch, LazyBatch
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.planning.tasks import Task
from foldwise.flows.runtime.scheduler import Node
from foldwise.monoids.monoid import ReductionTree, combine, combine_all
from foldwise.monoids.requests import AggregateRequest, EpochRequest, Request
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.store.store import EntryRef, StoreNamespace

type Inputs = Sequence[Batch | LazyBatch]


class Reduction:
    """`task` on every batch of `dataset`, restricted to `folds`. `key` is the task's cache key.

    This base class stands for a `FullDataRequest`, which reads the batches itself.
    """

    def __init__(self, task: Task, key: str, folds: Sequence[int | None], dataset: Dataset) -> None:
        self.task, self.key, self.folds, self.dataset = task, key, folds, dataset
        self.failure: Exception | None = None
        self.nodes: list[Node] = []
        self.ref: EntryRef | None = None
        #: This job computed at least a part of the result.
        self.is_computed = False
        #: The bytes of the latest summary, and finally of the total.
        self.size = 0

    def get_task(self, index: int) -> Task:
        return self.task._replace(batch=index)

    def get_batch_key(self, index: int) -> str:
        """Return the key of the result on a batch. It includes `index` only if the result may."""
        fold_keys = (self.dataset.folds.get_key(index, fold) for fold in self.folds)
        position = index if getattr(self.task.request, "uses_row_ids", True) else None
        return combine_keys(self.key, self.dataset.get_batch_key(index), position, *fold_keys)

    def get_prefix_keys(self) -> list[str]:
        """Return, for each batch, the key of the result on that batch and all earlier ones."""
        batch_keys = map(self.get_batch_key, self.dataset.manifest)
        return list(accumulate(batch_keys, combine_keys, initial=self.key))[1:]

    def get_sort_key(self) -> tuple[Any, ...]:
        """Return the key that determines the order in which a node processes reductions.

        Sequential ones come last, so that the node has done all else before it blocks. Those with
        the same input are adjacent, so that the input is freed early.
        """
        task, is_sequential = self.task, isinstance(self, SequentialReduction)
        labels = (step.label for parent in task.inputs for step in parent.upstream)
        return is_sequential, str(task.holdout), str(task.fold), *labels

    def is_idle(self, index: int) -> bool:
        """Return whether there is nothing to read in batch `index`."""
        return bool(self.failure) or all(self.dataset.is_empty(index, fold) for fold in self.folds)

    def wait_for_batch(self, index: int) -> bool:
        """Block until batch `index` may be processed. Return False if it must be skipped."""
        return True

    def train(self, inputs: Inputs) -> Any:
        """Return the summary of `inputs`, or the state after them."""
        raise NotImplementedError

    def fail(self, failure: Exception) -> None:
        self.failure = self.failure or failure


class TreeReduction(Reduction):
    """`to_monoid` on each batch in any order. The summaries are combined in the fixed tree."""

    def open(self, tree: ReductionTree) -> None:
        self.tree = tree

    def train(self, inputs: Inputs) -> Any:
        self.is_computed |= bool(inputs)
        return train_batch(self.task.request, None, inputs)


class SequentialReduction(Reduction):
    """`partial_fit` on each batch in order. Each checkpoint replaces the previous one."""

    def open(self, checkpoints: StoreNamespace) -> None:
        """Start after the last checkpoint of an earlier run, if there is one."""
        assert isinstance(self.task.request, EpochRequest)
        self._checkpoints, self._keys = checkpoints, self.get_prefix_keys()
        states = checkpoints.get_many(self._keys)
        if indices := [index for index, key in enumerate(self._keys) if key in states]:
            self.resume(indices[-1] + 1, states[self._keys[indices[-1]]])
        else:
            self.resume(0, copy.deepcopy(self.task.request.state))

    def resume(self, index: int, state: Any) -> None:
        """Continue at batch `index`, from the `state` after all earlier batches."""
        self._start_index = self.next_index = index
        self.state, self._condition = state, threading.Condition()

    def is_idle(self, index: int) -> bool:
        return index < self._start_index or super().is_idle(index)

    def wait_for_batch(self, index: int) -> bool:
        with self._condition:
            self._condition.wait_for(lambda: self.failure or self.next_index >= index)
        return not self.failure and self.next_index == index

    def train(self, inputs: Inputs) -> Any:
        self.is_computed |= any(map(len, inputs))
        self.state = train_batch(self.task.request, self.state, inputs)
        return self.state

    def commit_batch(self, index: int) -> EntryRef:
        """Store `state` as the checkpoint after batch `index`, and unblock the next batch."""
        ref = self._checkpoints.put(self._keys[index], self.state)
        if self.next_index > self._start_index:
            self._checkpoints.remove(self._keys[self.next_index - 1])
        with self._condition:
            self.next_index = index + 1
            self._condition.notify_all()
        return ref

    def fail(self, failure: Exception) -> None:
        with self._condition:
            super().fail(failure)
            self._condition.notify_all()


def train_batch(request: Request | None, state: Any, inputs: Inputs) -> Any:
    """Return `state` combined with the summary of `inputs`, or updated by `partial_fit` on them."""
    if isinstance(request, AggregateRequest):
        return combine(state, combine_all(map(request.to_monoid, inputs)))
    assert isinstance(request, EpochRequest)
    for batch in filter(len, inputs):
        for chunk in batch.iter_slices():
            state = request.update(state, chunk)
    return state
