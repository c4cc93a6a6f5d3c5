"""The cross-fitting folds that scikit-learn's TargetEncoder creates within its training rows."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.utils import check_random_state

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import DataError
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.operator import make_budget_error
from foldwise.monoids.summaries.ranks import Ranks

# A row's fold, its shuffled index or its class, and the copies made for hashing and storage.
_BYTES_PER_ROW = 10


class LabelCodes(Monoid):
    """The classes in order of appearance and optional row codes. `values` is None if continuous."""

    values: pa.Array | None
    codes: Array

    @property
    def is_discrete(self) -> bool:
        assert self.values is not None
        return _is_discrete(self.values.to_numpy(zero_copy_only=False))

    def combine(self, other: Self) -> Self:
        if self.values is None or other.values is None:
            return self if self.values is None else other
        values, (_, indices) = columns.unify_dictionaries([self.values, other.values])
        codes = indices.astype(np.min_scalar_type(len(values)))[other.codes]
        return type(self)(values, np.concatenate([self.codes, codes]))


def list_labels(batch: Batch, by_row: bool, fractions: bool) -> LabelCodes:
    """Summarize the labels. `by_row` adds row codes; `fractions` allows non-integer classes."""
    column = batch.target.columns[0]
    if columns.get_missing_mask(column).any():
        raise DataError("The target holds a missing value; drop those rows first.")
    is_categorical = fractions or isinstance(column, columns.DictionaryColumn)
    if not (is_categorical or _is_discrete(columns.to_numpy(column))):
        return LabelCodes(None, np.empty(0, np.uint8))
    factorized = columns.dictionary_encode(batch.labels.codes)
    codes = factorized.codes if by_row else factorized.codes[:0]
    dtype = np.min_scalar_type(len(factorized.values))
    return LabelCodes(batch.labels.values.take(factorized.values), codes.astype(dtype))


def get_splitter(encoder: Any, stratified: bool) -> Any:
    """Return the splitter that `encoder.fit_transform` would use."""
    if hasattr(encoder.cv, "split"):
        return encoder.cv
    seed = None if isinstance(encoder.random_state, str) else encoder.random_state
    count = 5 if encoder.cv is None else encoder.cv
    splitter_class = StratifiedKFold if stratified else KFold
    return splitter_class(count, shuffle=bool(encoder.shuffle), random_state=seed)


@dataclass(frozen=True)
class CrossFitFolds:
    """The fold index of each training row, as the splitter assigns it."""

    ranks: Ranks
    folds: Array
    count: int

    @classmethod
    def from_splitter(
        cls, splitter: Any, ranks: Ranks, labels: LabelCodes | None, memory_limit: int
    ) -> Self:
        row_count, count = ranks.rows, splitter.n_splits
        if count > row_count:
            raise DataError(f"{row_count} rows cannot fill the {count} folds of cv=; decrease cv.")
        if (required := _BYTES_PER_ROW * row_count) > memory_limit:
            cause = f"for {row_count:,} rows, its folds take"
            raise make_budget_error(cause, required, memory_limit, "or use LeaveOneOutEncoder")
        generator = check_random_state(copy.deepcopy(splitter.random_state) or 0)
        shuffle = generator.shuffle if splitter.shuffle else lambda values: None
        fold_ids = np.arange(count, dtype=np.min_scalar_type(count))
        folds = np.empty(row_count, fold_ids.dtype)
        if type(splitter) is KFold:
            shuffle(order := np.arange(row_count, dtype=np.min_scalar_type(row_count)))
            for fold, members in enumerate(np.array_split(order, count)):
                folds[members] = fold
            return cls(ranks, folds, count)
        if labels is None or labels.values is None or not labels.is_discrete:
            raise DataError("StratifiedKFold needs classes, and the target is continuous.")
        assigned_count = max_size = 0
        for label in range(len(labels.values)):
            size = int(np.count_nonzero(members := labels.codes == label))
            # Round-robin assignment of the rows, sorted by class, sets each fold's class counts.
            fold_sizes = np.roll(size // count + (fold_ids < size % count), assigned_count)
            shuffle(class_folds := fold_ids.repeat(fold_sizes))
            folds[members] = class_folds
            assigned_count, max_size = assigned_count + size, max(max_size, size)
        if count > max_size:
            raise DataError(f"No class has {count} rows, one for each fold of cv=; decrease cv.")
        return cls(ranks, folds, count)

    def __call__(self, rows: Array) -> Array:
        return np.asarray(self.folds[self.ranks.get_ranks(rows)], np.intp)


def _is_discrete(values: Array) -> bool:
    return values.dtype.kind != "f" or bool((values == np.trunc(values)).all())
