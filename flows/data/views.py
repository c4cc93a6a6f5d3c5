"""Views of a dataset for nested fits: a subset of its rows, or other targets and weights."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from foldwise.backends.columnar.batch import Batch
from foldwise.flows.folds.base import Folds
from foldwise.storage.hashing.keys import combine_keys

type BatchMap = Callable[[Batch], Batch]


@dataclass(frozen=True)
class _Selection:
    folds: Folds
    fold: int

    def select_rows(self, batch: Batch, index: int) -> Batch:
        group_ids = self.folds.assign_group_ids(batch, index)
        return self.folds.split(replace(batch, fold=group_ids), self.fold)


@dataclass(frozen=True)
class DatasetView:
    """The `operations` that follow each scan, in order. `key` identifies them."""

    operations: tuple[_Selection | BatchMap, ...] = ()
    key: str = ""

    def with_selection(self, folds: Folds, fold: int) -> DatasetView:
        """Return a view of only the rows in `fold`."""
        key = combine_keys(self.key, folds.identity, fold)
        return DatasetView((*self.operations, _Selection(folds, fold)), key)

    def with_map(self, function: BatchMap, function_key: str) -> DatasetView:
        """Return a view whose batches went through `function`, which must keep their rows."""
        return DatasetView((*self.operations, function), combine_keys(self.key, function_key))

    def without_selections(self) -> DatasetView:
        return DatasetView(tuple(filter(callable, self.operations)), self.key)

    @property
    def selections(self) -> list[_Selection]:
        return [item for item in self.operations if isinstance(item, _Selection)]

    @property
    def reads_features(self) -> bool:
        return any(item.folds.reads_features for item in self.selections)

    def is_empty(self, index: int) -> bool:
        """Return True if batch `index` is known to have no selected rows."""
        return any(item.folds.is_empty(index, item.fold) for item in self.selections)

    def apply(self, batch: Batch, index: int) -> Batch:
        """Return the view of `batch`, which is the complete batch `index`."""
        for item in self.operations:
            batch = item.select_rows(batch, index) if isinstance(item, _Selection) else item(batch)
        return batch

    def map_batch(self, batch: Batch) -> Batch:
        """Return the view of any rows, without selecting among them."""
        return self.without_selections().apply(batch, 0)
