"""The statistics of rows as fields of 64-bit integers, so that one addition updates several.

Counts and integer weights take only the bits that their largest sum needs. Real numbers take a
whole word each, in fixed point with a scale per node. Integer sums are exact, so a running sum may
continue from one node into the next, and may overflow.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.trees.criteria import Criterion

# The sums of a node are below 2 ** this, which leaves a bit for the sign and one for rounding.
_FRACTION_BITS, _WORD_BITS = 61, 63


@dataclass(frozen=True)
class PackedSums:
    """`words` has a column per row. The row count is the lowest field of the first word.

    The other fields are the weight of each class, or the weight and the sum of each regression
    output. Field `i` of those is `words[indices[i]] >> shifts[i] & masks[i]`.
    """

    criterion: Criterion
    words: Array
    count_mask: int
    indices: Array
    shifts: Array
    masks: Array

    @classmethod
    def from_rows(cls, criterion: Criterion, y: Array, weights: Array, lengths: Array) -> Self:
        """Pack consecutive nodes of `lengths` rows."""
        starts, bits = np.cumsum(lengths) - lengths, _WORD_BITS
        totals = np.add.reduceat(weights, starts)
        if totals.max() < 2**_FRACTION_BITS and ((counts := weights.astype(int)) == weights).all():
            bits = int(totals.max()).bit_length()
        else:
            counts = _to_fixed_point(weights, totals, lengths)
        field_count = criterion.channel_count if criterion.is_classifier else 1
        indices, positions = np.divmod(np.arange(1, field_count + 1), 64 // bits)
        shifts, masks = bits * positions, np.full(field_count, 2**bits - 1)
        units = np.zeros((indices[-1] + 1, field_count), np.int64)
        units[indices, np.arange(field_count)] = 1 << shifts
        if criterion.is_classifier:
            outputs = zip(np.cumsum([0, *criterion.class_counts[:-1]]), y.T, strict=True)
            words = reduce(np.add, (units[:, start:].take(labels, 1) for start, labels in outputs))
            words *= counts
        else:
            sums = y.T * weights
            limits = np.add.reduceat(np.abs(sums).max(axis=0), starts)
            words = np.vstack([units * counts, _to_fixed_point(sums, limits, lengths)])
            indices = np.append(indices, np.arange(len(units), len(words)))
            shifts, masks = np.append(shifts, [0] * len(sums)), np.append(masks, [-1] * len(sums))
        words[0] += 1
        return cls(criterion, words, 2**bits - 1, indices, shifts[:, None], masks[:, None])

    @property
    def is_exact(self) -> bool:
        """Whether the words hold all statistics of the criterion, without a scale."""
        return self.criterion.is_classifier and self.count_mask < 2**_WORD_BITS - 1

    def to_statistics(self, sums: Array) -> Array:
        """Return the statistics of each column of summed words. It requires `is_exact`."""
        channels, weights = self._unpack(sums)
        return np.vstack([sums[0] & self.count_mask, weights, channels])

    def compute_scores(self, sums: Array) -> Array:
        """Return the score of each column of summed words, up to a factor per node."""
        return self.criterion.sum_scores(*self._unpack(sums))

    def _unpack(self, sums: Array) -> tuple[Array, Array]:
        """Return the channels and the weight of each column."""
        fields = (sums if len(sums) == 1 else sums.take(self.indices, axis=0)) >> self.shifts
        fields &= self.masks
        values = fields.astype(float)
        if self.criterion.is_classifier:
            return values, values[: self.criterion.class_counts[0]].sum(axis=0)
        return values[1:], values[0]


def _to_fixed_point(values: Array, limits: Array, lengths: Array) -> Array:
    """Scale the `values` of each node by a power of 2, given `limits` on their absolute sums."""
    exponents = (_FRACTION_BITS - np.frexp(limits)[1]).repeat(lengths)
    return np.asarray(np.ldexp(values, exponents), np.int64)
