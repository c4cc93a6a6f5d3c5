"""The operator for HashingEncoder."""

import copy
import hashlib
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from category_encoders import HashingEncoder

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, Column, DictionaryColumn
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.monoids.compat.category_encoders import convert_input
from foldwise.monoids.operator import FitContext, Kernel
from foldwise.monoids.operators.category_encoders import inputs
from foldwise.monoids.operators.category_encoders.encoder import CategoryEncoderOperator, DummyData
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.categories import replace_columns
from foldwise.monoids.summaries.min_max import MinMax


@register(HashingEncoder)
class HashingEncoderOperator(CategoryEncoderOperator):
    """It reads no data, except for one pass each for `min_group_size` and `drop_invariant`. If an
    earlier step outputs an object array, `feature_dtypes_in_` is inferred from the first rows.
    """

    min_passes, max_passes = 0, 2

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.convergent = not estimator.drop_invariant
        passes = bool(estimator.drop_invariant) + (estimator.min_group_size is not None)
        self.min_passes = self.max_passes = passes
        self.requires_fit = passes > 0

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        dummy = DummyData(features.to_table(context.example.X), {}, {})
        if self.estimator.min_group_size is not None:
            dummy, _ = yield from self.read_dummy_data(context)
        fitted = self.fit_dummy_data(dummy, max_process=1, drop_invariant=False)
        if fitted.drop_invariant and len(fitted.cols):
            min_max = yield AggregateRequest(_compute_count_range, {"fitted": fitted})
            names = fitted.feature_names_out_
            constant = np.flatnonzero(min_max.low == min_max.high)
            fitted.invariant_cols = names[constant].tolist()
            fitted.feature_names_out_ = np.delete(names, constant)
        return fitted

    def apply_estimator(self, fitted: Any, method: str, *batches: Batch) -> Features:
        return super().apply_estimator(_disable_multiprocessing(fitted), method, *batches)

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        if not len(fitted.cols):
            return None
        encode = partial(_encode, fitted)
        return inputs.build_kernel(_disable_multiprocessing(fitted), example, encode)


def _disable_multiprocessing(fitted: Any) -> Any:
    """Return a copy with `max_process=1`, because a multithreaded process must not fork."""
    return copy.copy(fitted).set_params(max_process=1)


def _encode(fitted: Any, table: Table, batch: Batch) -> dict[Hashable, Array]:
    return {f"col_{bucket}": row for bucket, row in enumerate(_count_buckets(fitted, batch))}


def _compute_count_range(batch: Batch, fitted: Any) -> MinMax:
    return MinMax.from_features(_count_buckets(fitted, batch).T)


def _count_buckets(fitted: Any, batch: Batch) -> Array:
    """Return the number of values per bucket and row, with one array row per bucket."""
    original, size = features.to_table(batch.X), fitted.n_components
    table = inputs.get_input_table(fitted, batch).select(fitted.cols)
    codes, categories = zip(*map(_factorize_column, table.columns), strict=True)
    # The library hashes `str(value)`, which depends on the common dtype of the columns.
    template = replace(table, form=original.form, dtype=original.dtype)
    rows = replace_columns(template, dict(enumerate(categories)))
    frame = convert_input(rows.to_native()).set_axis(table.names, axis=1)
    frame = frame.astype(dict.fromkeys(fitted.min_group_lumping_, object))
    fitted._apply_min_group_lumping(frame)
    # An extra last bucket collects None, which is not hashed.
    counts = np.zeros((size + 1) * len(batch), np.min_scalar_type(len(codes)))
    for column, values, distinct in zip(codes, frame.to_numpy().T, categories, strict=True):
        buckets = _hash_values(values[: len(distinct)], fitted.hash_method, size)
        counts[(buckets * len(batch))[column] + np.arange(len(batch))] += 1
    return counts.reshape(size + 1, -1)[:size]


def _factorize_column(column: Column) -> tuple[Array, Column]:
    """Return codes and distinct values. Values that print differently, like 1 and 1.0, differ."""
    if isinstance(column, DictionaryColumn):
        keys = column.codes
    elif isinstance(column, np.ndarray):
        keys = column.view(f"u{column.itemsize}")
    else:
        keys = column.map(repr) if column.dtype == object else column
    codes, distinct = pd.factorize(keys, use_na_sentinel=False)
    return codes, columns.take(column, inputs.find_representative_rows(codes, len(distinct)))


def _hash_values(values: Array, method: str, size: int) -> Array:
    make_hash: Any = getattr(hashlib, method, partial(hashlib.new, method))
    buckets = [
        size if value is None else int.from_bytes(make_hash(str(value).encode()).digest()) % size
        for value in values
    ]
    return np.array(buckets, np.intp)
