"""Reproduces the `subsample` that scikit-learn's quantile and binning transformers draw."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.dummy_data import infer_float_dtype
from foldwise.monoids.common.targets import get_weights, require_weight
from foldwise.monoids.operator import FitContext, make_budget_error
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.random_indices import find_rows, request_chunk_totals

type ColumnFunction[T] = Callable[[int, Array], T]

# A sampled value takes 8 bytes, and concatenating the batches' samples copies it.
_BYTES_PER_VALUE = 48


def map_subsample[T](
    function: ColumnFunction[T], estimator: Any, context: FitContext, check: AggregateRequest
) -> FitGenerator[list[T]]:
    """Return `function(column_index, values)` for each column of the estimator's subsample.

    The first pass also runs `check`. Each later pass reads as many columns as fit in memory.
    """
    chunks, _ = yield request_chunk_totals(get_weights), replace(check, ordered=True)
    require_weight(chunks.total)
    size, rng = estimator.subsample, check_random_state(estimator.random_state)
    if context.is_weighted:
        positions = rng.random_sample(size) * chunks.total
    else:
        positions = rng.randint(0, int(chunks.total), size)
    if (required := _BYTES_PER_VALUE * len(positions)) > (limit := context.memory_limit):
        cause = f"a subsample of {size:,} rows takes"
        raise make_budget_error(cause, required, limit, "or set subsample lower or to None")
    results: list[T] = []
    step = 1 << (limit // required).bit_length() - 1
    for start in range(0, context.width, step):
        indices = np.arange(start, min(start + step, context.width))
        view = partial(_select_columns, indices, infer_float_dtype(context))
        sample = yield from find_rows(np.sort(positions), chunks, get_weights, view)
        results += map(function, indices.tolist(), np.asarray(sample.X).T, strict=True)
    return results


def _select_columns(indices: Array, dtype: Any, batch: Batch) -> Array:
    return np.asarray(features.to_numeric_matrix(features.take_columns(batch.X, indices), dtype))
