"""Operators for OrdinalEncoder and OneHotEncoder."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import clone
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from sklearn.utils import check_array

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, Column, DictionaryColumn
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.lookup import UNKNOWN, CategoryLookup
from foldwise.monoids.compat import override_methods
from foldwise.monoids.operator import FitContext, Kernel, Operator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitGenerator
from foldwise.monoids.summaries.categories import check_category_memory
from foldwise.monoids.summaries.counts import VALUE_COUNTS, ValueCounts
from foldwise.monoids.summaries.missing_counts import is_nan

_NO_COLUMN = -1
_MIN_LOW_MEMORY_CATEGORIES = 10_000


class LowMemoryEncoderOperator(Operator):
    """Base class for encoders that are applied through `make_low_memory_encoder`."""

    def apply_estimator(self, fitted: Any, method: str, *inputs: Batch) -> Features:
        return super().apply_estimator(make_low_memory_encoder(fitted), method, *inputs)


class EncoderOperator(LowMemoryEncoderOperator):
    """Base class that counts the categories, and encodes each distinct value of a batch once."""

    algebra = "categorical"

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        counts = yield VALUE_COUNTS
        fitted = clone(self.estimator)
        check_category_memory(context.column_names, counts, context)
        # Infrequent categories depend on counts that dummy data cannot reproduce, so the private
        # method that counts is overridden during `fit`.
        with override_methods(fitted, {"_fit": partial(_fit_from_counts, fitted, counts)}):
            X = _make_dummy_input(context, counts, fitted.categories == "auto")
            fitted.fit(features.to_native(X))
        return fitted

    def build_code_tables(self, fitted: Any) -> Iterator[Array]:
        """Yield, per column, the code of each category and then the code of unknown values."""
        raise NotImplementedError

    def assemble_output(self, fitted: Any, encoded: list[Array]) -> Features:
        """Build the output from one array of codes per input column."""
        raise NotImplementedError

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        lookups = list(map(CategoryLookup, fitted.categories_))
        return partial(self._encode, fitted, lookups, list(self.build_code_tables(fitted)))

    def _encode(
        self, fitted: Any, lookups: Sequence[CategoryLookup], tables: Sequence[Array], batch: Batch
    ) -> Features:
        has_drop = getattr(fitted, "drop", None) is not None
        must_report = has_drop or fitted.handle_unknown in ("error", "warn")
        encoded = []
        inputs = features.to_table(batch.X).columns
        for column, lookup, table in zip(inputs, lookups, tables, strict=True):
            coded = columns.dictionary_encode(column, allow_mixed=True)
            indices = lookup(coded)
            encoded.append(table[indices][coded.codes])
            if must_report and (unknown := (indices == UNKNOWN)[coded.codes]).any():
                # Let scikit-learn raise its error or warning.
                self.apply_estimator(fitted, "transform", batch.take(np.flatnonzero(unknown)[:20]))
        return self.assemble_output(fitted, encoded)


@register(OrdinalEncoder)
class OrdinalEncoderOperator(EncoderOperator):
    def build_code_tables(self, fitted: Any) -> Iterator[Array]:
        for index, categories in enumerate(fitted.categories_):
            has_nan = is_nan(categories[-1])
            codes = _group_infrequent(fitted, index, categories[: len(categories) - has_nan])
            special = [fitted.encoded_missing_value] * has_nan + [fitted.unknown_value or 0]
            yield np.concatenate([codes, special], dtype=fitted.dtype, casting="unsafe")

    def assemble_output(self, fitted: Any, encoded: list[Array]) -> Features:
        return features.join([column[:, None] for column in encoded])


@register(OneHotEncoder)
class OneHotEncoderOperator(EncoderOperator):
    def build_code_tables(self, fitted: Any) -> Iterator[Array]:
        start = 0
        for index, categories in enumerate(fitted.categories_):
            codes = _group_infrequent(fitted, index, categories)
            width = codes.max() + 1
            has_infrequent = _get_infrequent(fitted, index) is not None
            is_grouped = has_infrequent and fitted.handle_unknown != "ignore"
            codes = np.append(codes, width - 1 if is_grouped else _NO_COLUMN)
            if fitted.drop_idx_ is not None and fitted.drop_idx_[index] is not None:
                dropped = codes[fitted.drop_idx_[index]]
                codes = np.where(codes == dropped, _NO_COLUMN, codes - (codes > dropped))
                width -= 1
            yield np.where(codes == _NO_COLUMN, _NO_COLUMN, codes + start).astype(np.int32)
            start += width

    def assemble_output(self, fitted: Any, encoded: list[Array]) -> Features:
        indices = np.column_stack(encoded)
        if (stored := indices != _NO_COLUMN).all():
            starts = np.arange(0, indices.size + 1, len(encoded))
        else:
            starts, indices = np.append(0, np.cumsum(stored.sum(axis=1))), indices[stored]
        shape = (len(stored), sum(fitted._n_features_outs))
        ones = np.ones(indices.size, fitted.dtype)
        return sparse.csr_matrix((ones, indices.ravel(), starts), shape)

    def get_nnz_bounds(self, fitted: Any) -> tuple[int, int]:
        is_complete = fitted.categories == "auto" and fitted.drop is None
        return fitted.n_features_in_ * is_complete, fitted.n_features_in_


def make_low_memory_encoder(fitted: Any) -> Any:
    """Return an equivalent encoder that indexes only the categories present in its input."""
    if max(map(len, fitted.categories_)) < _MIN_LOW_MEMORY_CATEGORIES:
        return fitted
    encoder = copy.copy(fitted)
    encoder._transform = partial(_transform_among_present, fitted)
    return encoder


def _transform_among_present(
    fitted: Any, X: Any, ignore_category_indices: Any = None, **options: Any
) -> tuple[Array, Array]:
    selections, reduced = [], copy.copy(fitted)
    parts, *_ = fitted._check_X(X, ensure_all_finite=False)
    for levels, values in zip(fitted.categories_, parts, strict=False):
        is_present = np.ones(len(levels), bool)
        if levels.dtype == object:  # the last two may be None and NaN
            is_present[:-2] = np.fromiter(map(set(values).__contains__, levels[:-2]), bool)
        selections.append(np.flatnonzero(is_present))
    reduced.categories_ = list(map(np.take, fitted.categories_, selections, strict=True))
    reduced._map_infrequent_categories = lambda *_: None
    codes, is_known = reduced._transform(X, **options)
    for column, indices in zip(codes.T, selections, strict=True):
        column[:] = indices[column]
    fitted._map_infrequent_categories(codes, is_known, ignore_category_indices)
    return codes, is_known


def _make_dummy_input(
    context: FitContext, counts: Sequence[ValueCounts], first_only: bool
) -> Features:
    """Return rows that contain every value of every column, or only the first value."""
    table = features.to_table(context.example.X)
    slots = [np.flatnonzero(summary.counts)[: 1 if first_only else None] for summary in counts]
    row_count = max(map(len, slots))
    parts: list[Column] = []
    for summary, used, template in zip(counts, slots, table.columns, strict=True):
        codes = np.where(used < len(summary.values), used, used - len(summary.counts))
        codes = np.resize(codes, row_count)
        column = DictionaryColumn(codes, summary.values[: used[-1] + 1], "object")
        if (dtype := _get_value_dtype(template, summary)).kind == "O":
            parts.append(column)
        else:
            parts.append(pd.Series(columns.to_numpy(column)).astype(dtype))
    return replace(table, columns=tuple(parts), row_count=row_count)


def _get_value_dtype(template: Column, summary: ValueCounts) -> Any:
    """Return the dtype in which scikit-learn sees a column like `template` with these values."""
    if isinstance(template, DictionaryColumn):
        return np.dtype(object)
    if isinstance(template.dtype, pd.CategoricalDtype):
        codes = [0, -1] if summary.counts[-2:].any() else [0]
        if len(template.dtype.categories):
            sample = pd.Series(pd.Categorical.from_codes(codes, dtype=template.dtype))
            return check_array(sample, dtype=None, ensure_2d=False, ensure_all_finite=False).dtype
    return template.dtype


def _fit_from_counts(
    fitted: Any, counts: Sequence[ValueCounts], X: Any, **options: Any
) -> dict[str, Any]:
    result: dict[str, Any] = type(fitted)._fit(fitted, X, **options)
    frequencies, names = [], getattr(fitted, "feature_names_in_", range(len(counts)))
    for index, (summary, levels) in enumerate(zip(counts, fitted.categories_, strict=True)):
        if fitted.categories == "auto":
            fitted.categories_[index], frequency = summary.to_sorted(levels.dtype, names[index])
        else:
            distinct = DictionaryColumn(np.empty(0, np.int32), summary.values)
            indices = CategoryLookup(levels)(distinct)
            frequency = np.bincount(indices + 1, summary.counts, len(levels) + 1)[1:]
        frequencies.append(frequency)
    result["missing_indices"] = {
        index: len(categories) - 1
        for index, categories in enumerate(fitted.categories_)
        if is_nan(categories[-1]) and isinstance(fitted, OrdinalEncoder)
    }
    if fitted._infrequent_enabled:
        row_count = counts[0].counts.sum()
        fitted._fit_infrequent_category_mapping(row_count, frequencies, result["missing_indices"])
    return result


def _get_infrequent(fitted: Any, index: int) -> Array | None:
    return cast(Array, fitted._infrequent_indices[index]) if fitted._infrequent_enabled else None


def _group_infrequent(fitted: Any, index: int, categories: Array) -> Array:
    """Return each category's code. Infrequent categories share the last code."""
    if (infrequent := _get_infrequent(fitted, index)) is None:
        return np.arange(len(categories), dtype=np.int32)
    frequent = np.ones(len(categories), bool)
    frequent[infrequent] = False
    return np.asarray(np.where(frequent, np.cumsum(frequent) - 1, frequent.sum()))
