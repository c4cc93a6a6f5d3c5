"""Encode functions that reproduce `fit_transform` of a supervised encoder on any batch."""

import copy
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.utils import check_random_state

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import NAN, NONE, Array
from foldwise.backends.columnar.lookup import CategoryLookup
from foldwise.backends.columnar.table import Table
from foldwise.monoids.operators.category_encoders.encoder import DummyData
from foldwise.monoids.operators.category_encoders.inputs import EncodeFunction
from foldwise.monoids.summaries.categories import get_numeric_target, merge_groups
from foldwise.monoids.summaries.ranks import Ranks

_DRAWS_PER_STATE = 1 << 15


@dataclass(frozen=True)
class NoisyEncoding:
    """Multiplies the output of `encode` by the library's noise.

    The factors are reproduced from `states`, which are checkpoints of its random generator.
    """

    encode: EncodeFunction
    ranks: Ranks
    sigma: float
    states: dict[Hashable, list[Any]]

    @classmethod
    def from_encoder(
        cls, fitted: Any, encode: EncodeFunction, ranks: Ranks, share_generator: bool
    ) -> Self:
        seed = copy.deepcopy(fitted.random_state)
        generator = check_random_state(seed)
        states: dict[Hashable, list[Any]] = {name: [] for name in fitted.cols}
        for column_states in states.values():
            generator = generator if share_generator else check_random_state(seed)
            for start in range(0, ranks.rows, _DRAWS_PER_STATE):
                column_states.append(generator.get_state())
                generator.standard_normal(min(_DRAWS_PER_STATE, ranks.rows - start))
        return cls(encode, ranks, fitted.sigma, states)

    def __call__(self, table: Table, batch: Batch) -> dict[Hashable, Array]:
        encoded = self.encode(table, batch)
        for name, values in encoded.items():
            encoded[name] = values * self._draw_factors(name, batch.row_ids)
        return encoded

    def _draw_factors(self, name: Hashable, rows: Array) -> Array:
        blocks, offsets = np.divmod(self.ranks.get_ranks(rows), _DRAWS_PER_STATE)
        order, factors = np.argsort(blocks, kind="stable"), np.empty(len(rows))
        generator = np.random.RandomState(0)
        for members in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            generator.set_state(self.states[name][blocks[members[0]]])
            indices = offsets[members]
            factors[members] = generator.normal(1, self.sigma, indices.max() + 1)[indices]
        return factors


@dataclass(frozen=True)
class Grouping:
    """The groups of one column: its categories, after merging rare and missing values.

    `groups` is indexed by the result of `lookup`. A group that `is_missing` is encoded as NaN.
    """

    lookup: CategoryLookup
    groups: Array
    counts: Array
    sums: Array
    is_missing: Array

    @classmethod
    def from_encoder(cls, fitted: Any, dummy: DummyData) -> dict[Hashable, Self]:
        groupings = {}
        for name, categories in dummy.categories.items():
            coded = columns.dictionary_encode(categories, allow_mixed=True)
            values = coded.get_dictionary()[np.where(coded.codes < 0, NAN, coded.codes)]
            keys = pd.Series(values, dtype=object)
            if lumping := fitted.min_group_lumping_.get(name):
                keys = keys.map(lumping).astype(object).fillna(keys)
            groups, distinct = pd.factorize(keys, use_na_sentinel=False)
            moments = merge_groups(dummy.moments[name], groups, len(distinct))
            values[coded.codes == NONE] = None
            is_missing = pd.isna(distinct) & (fitted.handle_missing == "return_nan")
            sums = moments.mean * moments.weight
            groupings[name] = cls(CategoryLookup(values), groups, moments.weight, sums, is_missing)
        return groupings

    def __call__(self, column: columns.Column) -> Array:
        coded = columns.dictionary_encode(column, allow_mixed=True)
        return np.asarray(self.groups[self.lookup(coded)][coded.codes])


@dataclass(frozen=True)
class LeaveOneOutEncoding:
    """Encodes each row as the mean target of the other rows in its group."""

    groupings: dict[Hashable, Grouping]
    classes: pa.Array | None
    prior: float

    def __call__(self, table: Table, batch: Batch) -> dict[Hashable, Array]:
        target, encoded = get_numeric_target(batch, self.classes), {}
        for name, grouping in self.groupings.items():
            groups, other_counts = grouping(table[name]), grouping.counts - 1
            divisors = np.where(other_counts > 0, other_counts, np.inf)
            base = np.where(grouping.is_missing, np.nan, self.prior * (other_counts == 0))
            encoded[name] = (grouping.sums[groups] - target) / divisors[groups] + base[groups]
        return encoded
