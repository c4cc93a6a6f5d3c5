"""The paper's imputer, which fills missing values with random draws from their column."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.util import hash_array
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin, clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, Column, DictionaryColumn
from foldwise.backends.columnar.table import Table
from foldwise.monoids.operator import FitContext, Kernel, Operator
from foldwise.monoids.registry import register
from foldwise.monoids.summaries.counts import ValueCounts
from foldwise.monoids.summaries.histogram import Histogram

_MAX_BINS = 512

type ColumnSummary = Histogram | ValueCounts
type _Values = Array | DictionaryColumn


class DrawingImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fill each missing value with a random draw from the observed values of its column.

    Values are drawn in proportion to their frequency. A draw depends only on the seed and the row's
    other values, so it is independent of batches and row order, and equal rows get equal draws.

    Columns may hold numbers or text. Above 512 distinct numbers, adjacent values share a bin, which
    its minimum and maximum represent. A column without any observed value is filled with 0, or
    stays missing if it is text.

    Parameters
    ----------
    random_state : int, RandomState instance or None, default=None
        The seed of the draws.

    Attributes
    ----------
    values_ : list of ndarray
        For each column, the values to draw from, in ascending order.
    counts_ : list of ndarray
        For each column, the weight of each value.
    seed_ : int
        The seed that was derived from `random_state`.

    Examples
    --------
    >>> import pandas as pd
    >>> import foldwise as fw
    >>> frame = pd.DataFrame({"age": [31, None, 31], "town": ["Ayr", "Ayr", None]})
    >>> fw.DrawingImputer(random_state=0).fit_transform(frame).to_dict("list")
    {'age': [31.0, 31.0, 31.0], 'town': ['Ayr', 'Ayr', 'Ayr']}
    """

    def __init__(self, random_state: Any = None) -> None:
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        table = self._validate_input(X, reset=True)
        return self._set_fitted_state(list(map(_summarize_column, table.columns)))

    def transform(self, X: Any) -> Any:
        check_is_fitted(self)
        filled = self._fill_missing(self._validate_input(X, reset=False)).to_native()
        return filled.set_axis(X.index) if isinstance(X, pd.DataFrame) else filled

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _validate_input(self, X: Any, reset: bool) -> Table:
        if isinstance(X, pd.DataFrame):
            return Table.from_pandas(validate_data(self, X, reset=reset, skip_check_array=True))
        if isinstance(X, np.ndarray) and X.dtype.hasobject and _has_text(X.flat):
            X = validate_data(self, X, reset=reset, dtype=None, ensure_all_finite=False)
            typed = Table.from_pandas(pd.DataFrame(X, dtype=object).apply(_convert_objects))
            return replace(typed, form="array", dtype=X.dtype.str)
        options = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}
        return Table.from_array(validate_data(self, X, reset=reset, **options))

    def _set_fitted_state(self, summaries: Sequence[ColumnSummary]) -> Self:
        self.values_, self.counts_ = map(list, zip(*map(_get_distribution, summaries), strict=True))
        self.seed_ = int(check_random_state(self.random_state).randint(2**31))
        return self

    def _fill_missing(self, table: Table) -> Table:
        parts = [
            columns.dictionary_encode(column) if values.dtype == object else _to_numbers(column)
            for column, values in zip(table.columns, self.values_, strict=True)
        ]
        masks = list(map(columns.get_missing_mask, parts))
        rows = np.flatnonzero(np.any(masks, axis=0))
        row_hashes = np.full(len(rows), self.seed_, np.uint64)
        for part, mask in zip(parts, masks, strict=True) if len(rows) else ():
            hashes = np.where(mask[rows], np.uint64(1), _hash_values(part[rows]))
            row_hashes = hash_array(row_hashes + hashes)
        for index, (values, counts) in enumerate(zip(self.values_, self.counts_, strict=True)):
            if len(values) and (is_missing := masks[index][rows]).any():
                hashes = hash_array(row_hashes[is_missing] + np.uint64(index))
                offsets = (hashes % np.uint64(counts.sum())).astype(np.int64)
                drawn = np.searchsorted(np.cumsum(counts), offsets, "right")
                parts[index] = _assign_draws(parts[index], rows[is_missing], values, drawn)
        return replace(table, columns=tuple(parts))


@register(DrawingImputer)
class DrawingImputerOperator(Operator):
    """Keeps at most 512 bins of each numeric column, and every category."""

    uses_random_state = True

    def to_monoid(self, batch: Batch) -> tuple[ColumnSummary, ...]:
        return tuple(map(_summarize_column, features.to_table(batch.X).columns))

    def from_monoid(self, summary: Sequence[ColumnSummary], context: FitContext) -> Any:
        fitted = clone(self.estimator)
        fitted._validate_input(features.to_native(context.example.X), reset=True)
        return fitted._set_fitted_state(summary)

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        return lambda batch: fitted._fill_missing(features.to_table(batch.X))


def _has_text(values: Iterable[Any]) -> bool:
    return any(isinstance(value, str) for value in values)


def _convert_objects(column: pd.Series) -> pd.Series:
    return column if _has_text(column) else column.astype(np.float64)


def _summarize_column(column: Column) -> ColumnSummary:
    if isinstance(column, DictionaryColumn) or column.dtype.kind not in "biuf":
        return ValueCounts.from_column(column)
    return Histogram.from_values(columns.to_numpy(column, np.float64), None, _MAX_BINS)


def _get_distribution(summary: ColumnSummary) -> tuple[Array, Array]:
    """Return the values to draw from, in ascending order, and their integer weights."""
    if isinstance(summary, ValueCounts):
        return ValueCounts(summary.values, np.append(summary.counts[:-2], (0, 0))).to_sorted(object)
    if not summary.total:
        return np.zeros(1), np.ones(1, np.int64)
    values, indices = np.unique([summary.low, summary.high], return_inverse=True)
    return values, np.bincount(indices.ravel(), np.tile(summary.weights, 2)).astype(np.int64)


def _to_numbers(column: Column) -> Array:
    return column if isinstance(column, np.ndarray) else columns.to_numpy(column, np.float64)


def _hash_values(column: _Values) -> Array:
    if isinstance(column, DictionaryColumn):
        hashes = hash_array(column.get_dictionary().astype(str).astype(object))
        return np.asarray(hashes[column.codes])
    return np.asarray(hash_array(column.astype(np.float64) + 0.0))  # adding 0.0 turns -0.0 into 0.0


def _assign_draws(column: _Values, rows: Array, values: Array, drawn: Array) -> _Values:
    if isinstance(column, np.ndarray):
        filled = column.copy()
        filled[rows] = values[drawn]
        return filled
    new_values = pa.array(values, column.values.type if len(column.values) else None)
    dictionary, (_, value_codes) = columns.unify_dictionaries([column.values, new_values])
    codes = column.codes.copy()
    codes[rows] = value_codes[drawn]
    return DictionaryColumn(codes, dictionary, column.dtype)
