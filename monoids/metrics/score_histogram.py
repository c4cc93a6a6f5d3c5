"""The distinct scores of a classifier in descending order, with their class weights.

A summary stores up to `MAX_DISTINCT_SCORES` of them, and drops low-order bits if there are more.
Later passes can then read each range of truncated scores at full precision.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import DataError
from foldwise.monoids.metrics.losses import get_class_indices
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.histogram import find_bins

MAX_DISTINCT_SCORES = 400_000
_BYTES_PER_RANGE = 4 * 32 * MAX_DISTINCT_SCORES
_ALL_KEYS = 0, 2**64 - 1
_SIGN_BIT = np.int64(-(2**63))


@dataclass(frozen=True)
class BinaryProblem:
    """Class `positive` against `negative` (None: all others), scored by `sign` times `column`."""

    positive: int
    column: int
    sign: float = 1.0
    negative: int | None = None

    @classmethod
    def from_class(cls, index: int, class_count: int, response: str) -> Self:
        """Return the class at `index` against the rest. A binary decision function has one column."""
        if class_count == 2 and response != "predict_proba":
            return cls(index, 0, 1.0 if index else -1.0)
        return cls(index, index)


class ScoreHistogram(Monoid):
    """The positive weight, negative weight and row count of each key, highest score first."""

    shift: int
    keys: Array
    totals: Array

    @classmethod
    def from_keys(cls, keys: Array, totals: Array, shift: int) -> Self:
        order = np.argsort(keys, kind="stable")
        keys, totals = keys[order], totals.take(order, axis=1)
        extra_shift, starts = find_bins(keys, MAX_DISTINCT_SCORES, 0)
        totals = np.add.reduceat(totals, starts, axis=1)
        return cls(shift + extra_shift, keys[starts] >> extra_shift, totals)

    def combine(self, other: Self) -> Self:
        shift = max(self.shift, other.shift)
        keys = np.append(self.keys >> (shift - self.shift), other.keys >> (shift - other.shift))
        return self.from_keys(keys, np.hstack([self.totals, other.totals]), shift)

    def get_scores(self) -> Array:
        """Return the score of each key, or the middle of its range if bits were dropped."""
        bits = ((self.keys << self.shift) + (1 << self.shift) // 2).view(np.int64)
        return np.asarray(-(bits ^ ((~bits >> 63) | _SIGN_BIT)).view(np.float64) + 0.0)

    def split_ranges(self) -> list[tuple[int, int]]:
        """Return key ranges that each have a single key or at most `MAX_DISTINCT_SCORES` rows."""
        ends, ranges, start = np.cumsum(self.totals[2]), [], 0
        while start < len(ends):
            limit = ends[start] - self.totals[2, start] + MAX_DISTINCT_SCORES
            stop = max(int(np.searchsorted(ends, limit, "right")), start + 1)
            low, high = int(self.keys[start]), int(self.keys[stop - 1]) + 1
            ranges.append((low << self.shift, (high << self.shift) - 1))
            start = stop
        return ranges


def request_scores(classes: Array, problem: BinaryProblem, view: Any) -> AggregateRequest:
    """Return a request for the `ScoreHistogram` of `problem`, whose scores are in `view`."""
    options = {"classes": classes, "problem": problem, "span": _ALL_KEYS}
    return AggregateRequest(_lift_scores, options, view)


def scan_scores(
    request: AggregateRequest, consume: Callable[[ScoreHistogram], None], memory_limit: int
) -> FitGenerator[None]:
    """Call `consume` on consecutive histograms that hold all scores of `request` exactly."""
    ranges_per_pass = max(memory_limit // _BYTES_PER_RANGE, 1)

    def scan_ranges(spans: list[tuple[int, int]]) -> FitGenerator[None]:
        pending = (replace(request, options={**request.options, "span": span}) for span in spans)
        for group in itertools.batched(pending, ranges_per_pass, strict=False):
            for histogram in (yield group):
                if histogram.shift:
                    yield from scan_ranges(histogram.split_ranges())
                else:
                    consume(histogram)

    return scan_ranges([_ALL_KEYS])


def _lift_scores(
    batch: Batch, classes: Array, problem: BinaryProblem, span: tuple[int, int]
) -> ScoreHistogram | None:
    scores = features.to_numeric_matrix(batch.X)[:, problem.column] * -problem.sign + 0.0
    if not np.isfinite(scores).all():
        raise DataError("the model's scores are not all finite.")
    # This bit transformation makes the unsigned integers sort in the same order as the floats.
    bits = scores.view(np.int64)
    keys = (bits ^ ((bits >> 63) | _SIGN_BIT)).view(np.uint64)
    indices = get_class_indices(batch, classes)
    positive = indices == problem.positive
    negative = ~positive if problem.negative is None else indices == problem.negative
    rows = np.flatnonzero((positive | negative) & (span[0] <= keys) & (keys <= span[1]))
    weights = 1.0 if batch.weights is None else batch.weights[rows]
    totals = np.array([positive[rows] * weights, negative[rows] * weights, np.ones(len(rows))])
    return ScoreHistogram.from_keys(keys[rows], totals, 0) if len(rows) else None
