"""The Gram algebra: one summary of the raw columns trains every step up to a linear model.

Imputing, scaling and one-hot encoding make each output column a linear function of a *basis*: the
raw numbers, their missing-value indicators, and the one-hot codes of the raw categories. The
summaries of the outputs can therefore be derived from the Gram matrix of the basis. The linear map
is measured by transforming one probe row per basis column with the fitted steps.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from foldwise.backends.columnar import columns, features, mixed_types
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, Column, DictionaryColumn
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.requests import AggregateRequest, FitGenerator, GeneratorDriver
from foldwise.monoids.summaries.counts import VALUE_COUNTS, ValueCounts
from foldwise.monoids.summaries.gram import CLASS_GRAM, MAX_WIDTH, REGRESSION_GRAM, Gram
from foldwise.monoids.summaries.min_max import MIN_MAX, MinMax
from foldwise.monoids.summaries.missing_counts import MISSING_COUNTS, MissingCounts
from foldwise.monoids.summaries.moments import MOMENTS, Moments


class BasisGram(Monoid):
    """The Gram summary of the basis and target. `gram` is None if too wide or a value is invalid.

    Its columns are: each number minus its column's minimum (zero if missing), the indicators, any
    numeric targets, the categories, and any classes.
    """

    min_max: MinMax
    gram: Gram | None

    def combine(self, other: Self) -> Self:
        min_max = self.min_max.combine(other.min_max)
        if self.gram is None or other.gram is None:
            return type(self)(min_max, None)
        low = min_max.low
        gram = _shift_origin(self.gram, self.min_max.low - low)
        gram = gram.combine(_shift_origin(other.gram, other.min_max.low - low))
        return type(self)(min_max, gram if len(gram.mean) <= MAX_WIDTH else None)


@dataclass(frozen=True)
class Basis:
    """The numeric and categorical raw columns. If `has_classes` is None, the target is excluded."""

    numeric: tuple[Hashable, ...]
    categorical: tuple[Hashable, ...]
    has_classes: bool | None

    def can_summarize(self, head: Table) -> bool:
        """Return False if the rows in `head` already make the basis too wide."""
        return _is_supported(len(self.numeric), [_encode(head[name]) for name in self.categorical])

    @cached_property
    def request(self) -> AggregateRequest:
        names = (*self.numeric, *self.categorical)
        options = {"count": len(self.numeric), "has_classes": self.has_classes}
        return AggregateRequest(_lift, options, "source", columns=names)


def _encode(column: Column) -> DictionaryColumn:
    return columns.dictionary_encode(column, allow_mixed=True).compact()


def _is_supported(numeric_count: int, encoded: Sequence[DictionaryColumn]) -> bool:
    width = 2 * numeric_count + sum(len(column.values) + 2 for column in encoded)
    return width <= MAX_WIDTH and not any(mixed_types.is_mixed(column.values) for column in encoded)


def _lift(batch: Batch, count: int, has_classes: bool | None) -> BasisGram:
    try:
        return _summarize_basis(batch, count, has_classes)
    except DataError:
        # All steps share this request. The per-step requests will report which step fails, and why.
        return BasisGram(MinMax(0, np.zeros(count), np.zeros(count)), None)


def _summarize_basis(batch: Batch, count: int, has_classes: bool | None) -> BasisGram:
    table = features.to_table(batch.X)
    numeric = table.take_columns(range(count))
    min_max = MinMax.from_features(numeric)
    encoded = list(map(_encode, table.columns[count:]))
    encoded += [batch.labels.compact()] if has_classes else []
    if not _is_supported(count, encoded):
        return BasisGram(min_max, None)
    shifted, indicators = [], {}
    for position, column in enumerate(features.iter_numeric_columns(numeric)):
        shifted.append(column - min_max.low[position])
        if (missing_mask := np.isnan(shifted[-1])).any():
            indicators[count + position] = missing_mask
            np.fmax(shifted[-1], 0, out=shifted[-1])
    targets = batch.target.columns if has_classes is False else ()
    parts = (*shifted, *indicators.values(), *targets)
    gram = Gram.from_blocks([Table(parts, tuple(range(len(parts))), len(batch))], encoded)
    size = len(gram.mean) + count - len(indicators)
    indices = np.array([*range(count), *indicators, *range(2 * count, size)])
    return BasisGram(min_max, gram.expand_columns(indices, size, gram.levels))


def _shift_origin(gram: Gram, offsets: Array) -> Gram:
    """Return the summary after adding `offsets` to the non-missing values of each numeric column."""
    offsets, count = np.nan_to_num(offsets), len(offsets)
    numbers, indicators = slice(count), slice(count, 2 * count)
    mean, scatter = gram.mean.copy(), gram.scatter.copy()
    present_fractions: Array = 1 - mean[indicators]
    mean_shifts: Array = offsets * present_fractions
    mean[numbers] += mean_shifts
    scatter[numbers] -= offsets[:, None] * scatter[indicators]
    scatter[:, numbers] -= offsets * scatter[:, indicators]
    return replace(gram, mean=mean, scatter=scatter)


class SummaryDeriver:
    """Derives the summaries of a step's input. `transform` applies the preceding steps."""

    def __init__(
        self, basis: Basis, min_max: MinMax, gram: Gram, transform: Callable[[Table], Features]
    ) -> None:
        self._gram, self._min_max, self._has_classes = gram, min_max, basis.has_classes
        self._numeric_count = count = len(basis.numeric)
        self._row_count = round(gram.weight)
        indices = [gram.get_level_indices(level) for level in range(len(basis.categorical))]
        occurring = [span[gram.mean[span] > 0] for span in indices]
        nullable = np.flatnonzero(gram.mean[count : 2 * count] > 0)
        # Each probe row represents one basis column, and varies one raw column: its source.
        self._indices = np.concatenate([np.arange(count), count + nullable, *occurring])
        categories = np.repeat(count + np.arange(len(indices)), list(map(len, occurring)))
        self._probe_sources = np.concatenate([np.arange(count), nullable, categories]).astype(int)
        self._weights = np.rint(gram.mean[self._indices] * gram.weight)
        missing_counts = np.rint(gram.mean[count : 2 * count] * gram.weight)
        self._weights[:count] = self._row_count - missing_counts
        # A large stride preserves the precision of the slope for a column that is far from zero.
        extent: Array = np.fmax(min_max.high - min_max.low, abs(min_max.low))
        self._stride = np.fmax(extent, 1)
        parts: list[Column] = []
        for position, low in enumerate(min_max.low):
            values = np.where(self._indices == position, low + self._stride[position], low)
            values = np.where(self._indices == count + position, np.nan, values)
            parts.append(np.append(values, low))
        for level, (span, used) in enumerate(zip(indices, occurring, strict=True)):
            slots = np.where(self._probe_sources == count + level, self._indices, used[0])
            slots = np.append(slots, used[0])
            codes = np.where(slots >= span[-2], slots - span[-1] - 1, slots - span[0])
            parts.append(DictionaryColumn(codes.astype(np.int32), gram.levels[level], "object"))
        probe = Table(tuple(parts), (*basis.numeric, *basis.categorical), len(self._indices) + 1)
        self._output = features.to_table(transform(probe))

    def derive_moments(self) -> Moments:
        count, gram = self._numeric_count, self._gram
        present = np.maximum(self._weights[:count], 1)
        means = gram.mean[:count] * gram.weight / present
        missing = gram.weight - present
        squares = np.diag(gram.scatter)[:count] - means * gram.mean[:count] * missing
        slopes = self._slopes.copy()
        slopes[:count] *= means[:, None]
        weights = np.where(np.isnan(self._values[:-1]), 0, self._row_counts)
        slopes, weight = np.nan_to_num(slopes), weights.sum(axis=0)
        shift = (weights * slopes).sum(axis=0) / np.maximum(weight, 1)
        between = (weights * (slopes - shift) ** 2).sum(axis=0)
        within = np.maximum(squares, 0) @ np.nan_to_num(self._slopes[:count]) ** 2
        return Moments(weight, self._origin + shift, between + within)

    def derive_min_max(self) -> MinMax:
        values, count = self._values.copy(), self._numeric_count
        extent = np.nan_to_num(self._min_max.high - self._min_max.low)
        values[:count] = self._origin + self._slopes[:count] * extent[:, None]
        return MinMax(self._row_count, np.fmin.reduce(values), np.fmax.reduce(values))

    def derive_missing_counts(self) -> MissingCounts:
        mask = np.column_stack([column.codes[:-1] == columns.NAN for column in self._encoded])
        counts = (self._row_counts * mask).sum(axis=0)
        return MissingCounts(self._row_count, counts.astype(np.int64))

    def derive_value_counts(self) -> tuple[ValueCounts, ...] | None:
        if ((self._sources < self._numeric_count) & self._varies.any(axis=0)).any():
            return None
        summaries = [
            ValueCounts.from_column(column[np.flatnonzero(row_counts)], row_counts[row_counts > 0])
            for column, row_counts in zip(self._encoded, self._row_counts.T, strict=True)
        ]
        return tuple(ValueCounts(part.values, part.counts.astype(np.int64)) for part in summaries)

    def derive_gram(self) -> Gram | None:
        if not np.isfinite(self._values).all():
            return None
        gram, width = self._gram, self._values.shape[1]
        numeric_targets = np.arange(2 * self._numeric_count, gram.numeric_count)
        targets = gram.get_level_indices(-1) if self._has_classes else numeric_targets
        linear = np.zeros((len(gram.mean), width + len(targets)))
        linear[self._indices, :width] = self._slopes
        linear[targets, width:] = np.eye(len(targets))
        mean = gram.mean @ linear
        mean[:width] += self._origin
        scatter = linear.T @ gram.scatter @ linear
        return Gram(gram.weight, mean, scatter, gram.levels[-1:] if self._has_classes else ())

    @cached_property
    def _values(self) -> Array:
        """The output for each probe row; the last row is the baseline from which the others differ."""
        return np.asarray(features.to_numeric_matrix(self._output))

    @cached_property
    def _origin(self) -> Array:
        baseline: Array = self._values[-1]
        origin: Array = np.nan_to_num(baseline)
        return origin

    @cached_property
    def _slopes(self) -> Array:
        """The change of the output per unit of each basis column."""
        slopes = self._values[:-1] - self._origin
        stride = (self._min_max.low + self._stride) - self._min_max.low
        slopes[: self._numeric_count] /= np.nan_to_num(stride, nan=1)[:, None]
        return np.asarray(slopes)

    @cached_property
    def _encoded(self) -> list[DictionaryColumn]:
        return list(map(columns.dictionary_encode, self._output.columns))

    @cached_property
    def _varies(self) -> Array:
        output = self._output.columns
        parts = (part if isinstance(part, np.ndarray) else _encode(part).codes for part in output)
        # NaN, which differs from itself, counts as one value.
        masks = [(part != part[-1]) & ((part == part) | (part[-1] == part[-1])) for part in parts]
        return np.column_stack(masks)[:-1]

    @cached_property
    def _sources(self) -> Array:
        """The raw column that each output column depends on; arbitrary for a constant output."""
        return np.asarray(self._probe_sources[self._varies.argmax(axis=0)])

    @cached_property
    def _row_counts(self) -> Array:
        """The number of data rows that each probe row represents, per output column."""
        return np.asarray(self._weights[:, None] * (self._probe_sources[:, None] == self._sources))


# Each method returns the result that a pass would give for the request, or None if it cannot.
_DERIVED: dict[str, Callable[[SummaryDeriver], Any]] = {
    MOMENTS.key: SummaryDeriver.derive_moments,
    MIN_MAX.key: SummaryDeriver.derive_min_max,
    MISSING_COUNTS.key: SummaryDeriver.derive_missing_counts,
    VALUE_COUNTS.key: SummaryDeriver.derive_value_counts,
    CLASS_GRAM.key: SummaryDeriver.derive_gram,
    REGRESSION_GRAM.key: SummaryDeriver.derive_gram,
}


def derive_from_basis(
    generator: FitGenerator[Any], basis: Basis, derive: Callable[[BasisGram], SummaryDeriver | None]
) -> FitGenerator[Any]:
    """Run `generator`, replacing each derivable request by the request for `basis`."""
    deriver = None
    for yielded in (driver := GeneratorDriver(generator)):
        requests: Sequence[Any] = yielded if isinstance(yielded, tuple) else (yielded,)
        if all(request.key in _DERIVED for request in requests):
            deriver = deriver or derive((yield basis.request))
            summaries = tuple(deriver and _DERIVED[request.key](deriver) for request in requests)
            if all(summary is not None for summary in summaries):
                driver.response = summaries if isinstance(yielded, tuple) else summaries[0]
                continue
        driver.response = yield yielded
    return driver.result
