"""Code shared by the XGBoost and LightGBM operators: category codes and memory estimates."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.base import is_classifier

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, Column, DictionaryColumn
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import MemoryLimitError
from foldwise.backends.runtime.isolation import run_isolated
from foldwise.monoids import requests
from foldwise.monoids.common.boosting_rounds import RoundMonitor
from foldwise.monoids.common.held_out import RowSplit, request_split
from foldwise.monoids.fallback import (
    InMemoryOperator,
    estimate_collected_size,
    get_class_counts,
    make_memory_limit_error,
)
from foldwise.monoids.monoid import Monoid
from foldwise.monoids.operator import Fidelity, FitContext, FitResult, make_budget_error
from foldwise.monoids.requests import FitGenerator, FitRuntime, ResumableFitRequest
from foldwise.monoids.summaries.counts import LABEL_COUNTS, ROW_COUNT

type CategoryDtypes = dict[Hashable, pd.CategoricalDtype]
_MIN_BYTES_PER_OUTPUT = 16


class Categories(Monoid):
    """The categories of a column, in their original order if all batches agree, else sorted."""

    values: pa.Array
    ordered: bool

    def combine(self, other: Self) -> Self:
        if self.values.equals(other.values):
            return self
        values, _ = columns.unify_dictionaries([self.values, other.values])
        return type(self)(values.sort(), self.ordered)

    @property
    def dtype(self) -> pd.CategoricalDtype:
        return pd.CategoricalDtype(self.values.to_pandas(), self.ordered)


@dataclass(frozen=True)
class BoostingConfig:
    """The information that training needs before it reads the rows."""

    estimator: Any
    example: Batch
    categories: CategoryDtypes
    split: RowSplit

    @property
    def classes(self) -> Array | None:
        return self.split.classes

    def make_dummy_data(self) -> tuple[Any, Any]:
        """Return X and y for a dummy `fit`, with every class or values valid for any objective."""
        row_count = max(len(self.example), 0 if self.classes is None else len(self.classes))
        batch = self.example.take(np.arange(row_count) % len(self.example))
        X, y = recode_categories(batch.X, self.categories), batch.target.to_native()
        if self.classes is None:
            y = np.ones(y.shape)
        elif len(batch.target.columns) > 1:
            y = np.eye(*y.shape)
        else:
            y = np.resize(self.classes, row_count)
        return features.to_native(X), y


class BoostingOperator(InMemoryOperator):
    """Trains boosted trees through the library's interface for batched input."""

    fidelity: Fidelity = "converged"
    is_rowwise = uses_validation = requires_validation = True

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        if is_classifier(estimator):
            self.prefetch_requests = ROW_COUNT, LABEL_COUNTS
        if not self.supports_batches:
            self.fidelity, self.min_passes, self.max_passes = "in-memory", 1, 1

    @property
    def supports_batches(self) -> bool:
        """Whether the library can train with these parameters without all raw rows in memory."""
        raise NotImplementedError

    @property
    def has_prefixes(self) -> bool:
        """Whether later rounds leave the earlier ones unchanged, which `truncate` requires."""
        raise NotImplementedError

    def truncate(self, fitted: Any, count: int) -> Any:
        """Return the model that `n_estimators=count` gives, or None if that needs its own fit."""
        raise NotImplementedError

    def get_sharing_key(self) -> str:
        """Return a key that is equal for estimators that can share their binned rows."""
        return ""

    def train(self, config: BoostingConfig, batches: Iterable[Batch], runtime: FitRuntime) -> Any:
        """Train on `batches` and return the fitted estimator."""
        raise NotImplementedError

    def fit_rows(self, batch: Batch, held_out: Batch | None, monitor: RoundMonitor) -> Any:
        """Return a clone of the estimator, fitted by its own `fit` from the last checkpoint."""
        raise NotImplementedError

    def estimate_round_memory(self, context: FitContext, row_count: int) -> int:
        """Return an upper bound on the bytes of one round's histograms and trees."""
        raise NotImplementedError

    def estimate_library_memory(
        self, context: FitContext, row_count: int, output_count: int
    ) -> int:
        """Return the bytes that the library needs to build `output_count` trees per round."""
        raise NotImplementedError

    def check_memory(self, context: FitContext, row_count: int, classes: int = 0) -> None:
        """Raise BudgetError if training exceeds the limit. If `classes` is 0, use the example's."""
        if self.can_collect(context, row_count, classes):
            return
        if not self.supports_batches:
            self.check_collectable(context, count_all_rows(context, row_count))
        is_counted, classes = classes > 0, classes or self._count_example_classes(context)
        # Scores and gradients are allocated only after all batches have been read.
        score_bytes = _MIN_BYTES_PER_OUTPUT * row_count * _count_outputs(context, classes)
        limit = context.memory_limit + min(context.extra_memory, score_bytes)
        round_memory = self.estimate_round_memory(context, row_count)
        if (required := self._estimate_memory(context, row_count, classes) + round_memory) > limit:
            more = "" if is_counted else " or more"
            per_class = f" for each of {classes}{more} classes" if classes > 2 else ""
            total_count = count_all_rows(context, row_count)
            cause = f"it keeps a score and a gradient{per_class} of all {total_count:,} rows"
            cause += ", which with its bins and buffers takes"
            remedy = "make the trees smaller, " * (2 * round_memory > required)
            remedy += "or use BatchedBaggingClassifier or BatchedBaggingRegressor"
            raise make_budget_error(cause, required, limit, remedy)

    def can_collect(self, context: FitContext, row_count: int, classes: int = 0) -> bool:
        limit, classes = context.memory_limit, classes or self._count_example_classes(context)
        if self.supports_batches:
            limit -= self._estimate_memory(context, row_count, classes)
        total_count = count_all_rows(context, row_count)
        return super().can_collect(replace(context, memory_limit=limit), total_count)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        count, *counts = yield self.prefetch_requests
        row_count, labels = count.value, counts[0] if counts else None
        classes = get_class_counts(counts[0])[0] if is_classifier(self.estimator) else None
        size = row_count, 0 if classes is None else len(classes)
        self.check_memory(context, *size)
        split = RowSplit(context.validation, row_count, labels=labels, classes=classes)
        split = yield from request_split(split)
        required = self._estimate_memory(context, *size)
        required += self.estimate_round_memory(context, row_count)
        if self.can_collect(context, *size):
            return (yield from self._fit_in_memory(context, row_count, split, required))
        names = _list_categorical_columns(context.example.X)
        categories = (yield requests.AggregateRequest(_list_categories)) if names else ()
        dtypes = _get_dtypes(names, categories)
        train = partial(self.train, BoostingConfig(self.estimator, context.example, dtypes, split))
        return (yield ResumableFitRequest(train, required, sharing_key=self.get_sharing_key()))

    def _fit_in_memory(
        self, context: FitContext, row_count: int, split: RowSplit, library_bytes: int
    ) -> FitGenerator[FitResult]:
        row_bytes = estimate_collected_size(context.example, count_all_rows(context, row_count))
        # The trees may be far smaller than their bound, so a fit above it has its memory measured.
        is_isolated = row_bytes + library_bytes > context.memory_limit or not self.supports_batches
        if is_isolated and not split.validation:
            return (yield from self.fit_collected(context, row_count, library_bytes))
        memory = min(row_bytes + library_bytes, context.memory_limit)
        fit = partial(self._fit_batch, split, is_isolated)
        if (fitted := (yield ResumableFitRequest(fit, memory, collected=True))) is None:
            raise make_memory_limit_error(self.estimator, row_count)
        return FitResult(fitted, "in-memory")

    def _fit_batch(
        self, split: RowSplit, is_isolated: bool, batches: Iterable[Batch], runtime: FitRuntime
    ) -> Any:
        """Return the fitted estimator, or None if an isolated fit exceeds the budget."""
        batch, held_out = split.collect_rows(batches, runtime)
        if held_out and (names := _list_categorical_columns(batch.X)):
            dtypes = _get_dtypes(names, _list_categories(batch))
            held_out = replace(held_out, X=recode_categories(held_out.X, dtypes))
        if not is_isolated:
            return self.fit_rows(batch, held_out, RoundMonitor(runtime))
        try:
            return run_isolated(self.fit_rows, batch, held_out, RoundMonitor(None))
        except MemoryLimitError:
            return None

    def _count_example_classes(self, context: FitContext) -> int:
        return len(context.example.labels.compact().values) if is_classifier(self.estimator) else 0

    def _estimate_memory(self, context: FitContext, row_count: int, classes: int) -> int:
        sizes = count_all_rows(context, row_count), _count_outputs(context, classes)
        return self.estimate_library_memory(context, *sizes)


def count_all_rows(context: FitContext, row_count: int) -> int:
    """Return `row_count` plus the number of rows of separate validation data."""
    return row_count + (context.validation.row_count if context.validation else 0)


def _count_outputs(context: FitContext, classes: int) -> int:
    return classes if classes > 2 else len(context.example.target.columns)


def recode_categories(X: Features, categories: CategoryDtypes) -> Features:
    """Encode `X` with the same category codes in every batch. Unlisted values become missing."""
    if not (categories and isinstance(X, Table)):
        return X
    parts = (
        _recode_column(column, categories[name]) if name in categories else column
        for name, column in zip(X.names, X.columns, strict=True)
    )
    return replace(X, columns=tuple(parts))


def _recode_column(column: Column, dtype: pd.CategoricalDtype) -> pd.Series:
    encoded = columns.dictionary_encode(column)
    codes = dtype.categories.get_indexer(encoded.get_dictionary())[encoded.codes]
    return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype, validate=False))


def _list_categorical_columns(X: Features) -> list[Hashable]:
    if not isinstance(X, Table):
        return []
    pairs, types = zip(X.names, X.columns, strict=True), (DictionaryColumn, pd.Series)
    return [name for name, part in pairs if isinstance(part, types) and part.dtype == "category"]


def _get_dtypes(names: list[Hashable], categories: Iterable[Categories]) -> CategoryDtypes:
    return {name: summary.dtype for name, summary in zip(names, categories, strict=True)}


def _list_categories(batch: Batch) -> tuple[Categories, ...]:
    X = features.to_table(batch.X).select(_list_categorical_columns(batch.X))
    dtypes = (columns.to_pandas(column).dtype for column in X.take(slice(0)).columns)
    return tuple(Categories(pa.array(item.categories.to_numpy()), item.ordered) for item in dtypes)
