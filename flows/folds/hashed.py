"""HashedKFold: shuffled folds that are computed from each row alone, without an extra pass."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from sklearn.model_selection import BaseCrossValidator

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, Column
from foldwise.backends.columnar.hashing import hash_rows
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.folds.base import Folds, make_k_fold_splits
from foldwise.storage.hashing.keys import combine_keys


class HashedKFold(BaseCrossValidator):
    """K-fold splitter that hashes each row's group or, without groups, its features.

    A row's fold depends on no other row, so this works at any data size, and existing rows keep
    their folds when files are added. Rows with equal features share a fold. Folds have equal sizes
    only on average. It also works as a scikit-learn splitter.

    Parameters
    ----------
    n_splits : int, default=5
        Number of folds, at least 2.
    random_state : int, default=0
        Seed of the hash.

    Examples
    --------
    >>> import pandas as pd
    >>> from foldwise import HashedKFold
    >>> frame = pd.DataFrame({"x": range(1000)})
    >>> sum(len(test) for train, test in HashedKFold(4, random_state=1).split(frame))
    1000
    """

    __metadata_request__split: ClassVar = {"groups": True}

    def __init__(self, n_splits: int = 5, *, random_state: int = 0) -> None:
        if n_splits < 2:
            raise FoldwiseError(f"n_splits must be at least 2, not {n_splits}.")
        self.n_splits, self.random_state = n_splits, random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def assign(self, parts: Sequence[Column]) -> Array:
        """Return the fold of each row of the columns `parts`."""
        state = hash_rows(parts, self.random_state)
        return np.asarray(state % np.uint64(self.n_splits), np.int16)

    def _iter_test_masks(self, X: Any = None, y: Any = None, groups: Any = None) -> Iterator[Array]:
        table = features.to_table(features.wrap(X if groups is None else groups))
        folds = self.assign(table.columns)
        return (folds == fold for fold in range(self.n_splits))


class HashedFolds(Folds):
    """The folds of a HashedKFold. `columns_key` identifies the hashed columns."""

    def __init__(self, splitter: HashedKFold, groups: Any, columns_key: str) -> None:
        identity = combine_keys("hashed", splitter.n_splits, splitter.random_state, columns_key)
        super().__init__(make_k_fold_splits(splitter.n_splits), identity)
        self._splitter, self._groups = splitter, groups
        self.reads_features = groups is None

    def assign_group_ids(self, batch: Batch, index: int) -> Array:
        if batch.extras is not None and self._groups is not None:
            return self._splitter.assign([batch.extras[self._groups]])
        return self._splitter.assign(features.to_table(batch.X).columns)
