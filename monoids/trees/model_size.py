"""The size of trees, predicted from trees on a sample so that a job is refused early."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import clone, is_classifier

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import BudgetError
from foldwise.monoids.operator import make_budget_error, suppress_warnings
from foldwise.monoids.trees.config import count_node_bytes

# The copies of one tree that exist while its parts are joined.
_ASSEMBLY_COPIES = 2
# The growth exponent of a sample's trees may exceed that of all rows by this much.
_EXPONENT_ERROR = 0.15
# Leaves have on average at most this many times `min_samples_leaf` rows, unless they are pure.
_LEAF_SLACK = 1.5
# A sample may show no repeated row although this many pairs were to be expected.
_UNSEEN_PAIRS = 3
_MIN_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class ModelSize:
    """The size of `tree_count` trees like the unfitted `tree`, each on a share of `row_count` rows."""

    tree: Any
    tree_count: int
    row_count: int
    #: The fraction of the rows that are distinct training rows of one tree.
    row_fraction: float
    #: The outputs times the most classes of one.
    value_count: int

    @property
    def upper_bound(self) -> int:
        return self.count_bytes(self._bound_leaves())

    def count_bytes(self, leaf_count: float) -> int:
        """Return the bytes of the model, while it is built, if each tree has `leaf_count` leaves."""
        node_bytes = count_node_bytes(self.value_count)
        return int(2 * leaf_count * node_bytes * (self.tree_count + _ASSEMBLY_COPIES))

    def estimate_bytes(self, sample: Batch) -> tuple[int, int]:
        """Return a low and a likely size, from unrestricted trees on `sample` and a quarter of it."""
        tree = self.tree
        if tree.min_impurity_decrease or tree.min_weight_fraction_leaf or tree.ccp_alpha:
            return 0, 0
        limits = {"min_samples_leaf": 1, "min_samples_split": 2, "max_depth": None}
        unrestricted = clone(tree).set_params(**limits, max_leaf_nodes=None, random_state=0)
        try:
            with suppress_warnings():
                parts = (sample, *(sample.take(slice(start, None, 4)) for start in range(4)))
                full, *quarters = (
                    unrestricted.fit(*part.native()).get_n_leaves() for part in parts
                )
        except ValueError, TypeError:  # the fit on all rows reports it
            return 0, 0
        exponent = min(math.log(full / np.mean(quarters), 4), 1)
        scale = max(self.row_fraction * self.row_count / len(sample), 1)
        # Each distinct row gives at most one leaf. Their number is Chao's estimate.
        multiplicities = np.bincount(_count_copies(sample.native()[0]), minlength=3)
        seen_count, pair_count = multiplicities.sum(), multiplicities[2]
        pair_counts = np.array([1.5 * pair_count + _UNSEEN_PAIRS, max(pair_count, 1e-9)])
        distinct_counts = seen_count + multiplicities[1] ** 2 / (2 * pair_counts)
        # Trees are unbalanced, so they fill few of the leaves that their depth allows.
        depth_bounds = 2 ** (np.array([0.7, 0.85]) * min(tree.max_depth or 64, 64))
        extrapolated = full * scale ** np.array([exponent - _EXPONENT_ERROR, exponent])
        low, likely = np.min([extrapolated, distinct_counts, depth_bounds], axis=0).tolist()
        bound, is_reliable = self._bound_leaves() / _LEAF_SLACK, len(sample) >= _MIN_SAMPLE_ROWS
        return self.count_bytes(min(low, bound) * is_reliable), self.count_bytes(min(likely, bound))

    def make_error(self, size: int, limit: int) -> BudgetError:
        """Return the error for a model of `size` bytes, with a `min_samples_leaf` that fits `limit`."""
        leaf_limit = limit / self.count_bytes(1)
        remedy = "or use fewer trees"
        if leaf_limit >= 2:
            leaf_rows = math.ceil(self.row_fraction * self.row_count / leaf_limit)
            step = 10 ** max(len(str(leaf_rows)) - 2, 0)
            remedy = (
                f"use fewer trees, or set min_samples_leaf={math.ceil(leaf_rows / step) * step}"
            )
        trees = f"its {self.tree_count:,} trees" if self.tree_count > 1 else "its tree"
        return make_budget_error(
            f"{trees} on {self.row_count:,} rows would take", size, limit, remedy
        )

    def _bound_leaves(self) -> float:
        tree, rows = self.tree, self.row_fraction * self.row_count
        leaf_rows = tree.min_samples_leaf
        leaf_rows *= 1 if isinstance(leaf_rows, Integral) else self.row_count
        depth_bound = 2 ** min(tree.max_depth or 64, 64)
        return float(min(max(rows / leaf_rows, 1), depth_bound, tree.max_leaf_nodes or math.inf))


def _count_copies(X: Any) -> Array:
    """Return how often each distinct row of `X` occurs."""
    rows = X @ np.random.default_rng(0).random(X.shape[1]) if sparse.issparse(X) else X
    hashes = pd.util.hash_pandas_object(pd.DataFrame(rows), index=False)
    return np.asarray(hashes.value_counts())


def count_values(estimator: Any, example: Batch) -> int:
    """Return `ModelSize.value_count`, with the classes that `example` has."""
    targets = example.target
    return targets.shape[1] * (
        len(example.labels.compact().values) if is_classifier(estimator) else 1
    )
