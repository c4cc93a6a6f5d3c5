"""Tests of whether a step computes each output row from its input row alone, as batching requires.

For example, `lambda x: x - x.mean()` has no fitted state, but would subtract a different mean in
each batch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import SLICE_ELEMENTS, Batch
from foldwise.backends.columnar.columns import Array, Column, has_kind
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import BudgetError, FoldwiseError
from foldwise.monoids.common.metadata import get_parameters
from foldwise.monoids.operator import Kernel, suppress_warnings
from foldwise.storage.hashing.package_versions import get_package_version

# `clone` and pickle preserve this dictionary, in which scikit-learn reads only the key "transform".
_CONFIG_ATTRIBUTE, _DECLARATION_KEY = "_sklearn_output_config", "foldwise_rowwise"
# The second batching splits a shuffled batch at these fractions of its rows.
_SPLIT_FRACTIONS = (1 / 64, 1 / 2)
_SAMPLE_SIZE = 64
# One group is padded with this many rows, to expose a lag or window that is longer than the batch.
_MIN_PADDING_ROWS = 2048


class RowDependenceError(FoldwiseError):
    """A step's output for a row depends on other rows. The job restarts with a single batch."""

    #: Estimated bytes per row that the step takes when it gets all rows at once.
    row_size = 0


def declare_rowwise[Estimator](estimator: Estimator) -> Estimator:
    """Declare that each output row of a step depends only on its input row.

    Jobs then apply the step batch by batch without testing it for row dependence. The declaration
    is stored as a dictionary entry, which `clone` and pickle preserve.

    Parameters
    ----------
    estimator : estimator
        A single step, not a Pipeline, FeatureUnion, ColumnTransformer or FrozenEstimator.

    Returns
    -------
    estimator
        The same object, modified in place.

    Examples
    --------
    >>> import foldwise as fw
    >>> from sklearn.preprocessing import FunctionTransformer
    >>> step = fw.declare_rowwise(FunctionTransformer(lambda X: X * 2))
    """
    containers = Pipeline | FeatureUnion | ColumnTransformer | FrozenEstimator | type
    if isinstance(estimator, containers) or not hasattr(estimator, "fit"):
        raise FoldwiseError(
            f"declare_rowwise() takes a single step, not a {type(estimator).__name__}; write, for example, "
            "declare_rowwise(FunctionTransformer(function))."
        )
    config = getattr(estimator, _CONFIG_ATTRIBUTE, {})
    setattr(estimator, _CONFIG_ATTRIBUTE, config | {_DECLARATION_KEY: True})
    return estimator


def is_declared_rowwise(estimator: Any) -> bool:
    return _DECLARATION_KEY in getattr(estimator, _CONFIG_ATTRIBUTE, ())


def has_custom_code(estimator: Any) -> bool:
    """Return whether `estimator` or a parameter is a function or of a user-defined class."""
    parameters = get_parameters(estimator).values()
    return any(
        not get_package_version(type(value).__module__)
        or (callable(value) and not isinstance(value, type))
        for value in (estimator, *parameters)
    )


def check_probes(kernel: Kernel, sample: Batch, output: Features) -> bool:
    """Return whether `sample` also gives `output` in single rows and after synthetic rows."""
    rows = np.arange(row_count := len(sample))
    with suppress_warnings():
        for row in (rows[:1], rows[-1:]):
            if not _compare_rows(_try_kernel(kernel, [sample.take(row)]), 1, (output, row)):
                return False
        for probe in _make_probes(sample):
            # An exception on synthetic rows is inconclusive.
            actual = _try_kernel(kernel, [probe, sample])
            if actual is not None and not _compare_rows(actual, 2 * row_count, (output, rows)):
                return False
    return True


def check_rebatching(
    kernel: Kernel, batch: Batch, output: Features, example: Batch, example_output: Features
) -> bool:
    """Return whether every row of `batch` gives its row of `output` under a second batching.

    The rows are shuffled and split into groups of unequal size, which changes their neighbors,
    positions and statistics. To expose dependence across batch boundaries, each group also gets the
    rows of `example`, which come from the first batch, and a padding row for each of its rows.
    """
    order = np.random.default_rng(0).permutation(len(batch))
    sample = order[:_SAMPLE_SIZE]
    if not check_probes(kernel, batch.take(sample), features.take(output, sample)):
        return False
    example_part = example_output, np.arange(len(example))
    groups = np.split(order, [int(fraction * len(batch)) for fraction in _SPLIT_FRACTIONS])
    row_size = max(features.count_row_elements(batch.X), 1)
    min_padding_count = min(_MIN_PADDING_ROWS, SLICE_ELEMENTS // row_size)
    for rows in filter(len, groups):
        padding_count = max(len(rows), min_padding_count if rows is groups[-1] else 0)
        group, padding = batch.take(rows), _make_padding(batch.take(np.resize(rows, padding_count)))
        if (actual := _try_kernel(kernel, [padding, example, group])) is not None:
            row_count = padding_count + len(example) + len(rows)
            is_equal = _compare_rows(actual, row_count, example_part, (output, rows))
        else:  # the function may reject the padding
            is_equal = _compare_rows(_try_kernel(kernel, [group]), len(rows), (output, rows))
        if not is_equal:
            return False
    return True


def has_same_columns(left: Features, right: Features) -> bool:
    if isinstance(left, Table) and isinstance(right, Table):
        return bool(pd.Index(left.names).equals(pd.Index(right.names)))
    return bool(left.shape[1] == right.shape[1])


def _try_kernel(kernel: Kernel, parts: Sequence[Batch]) -> Features | None:
    """Return the kernel's output on the concatenated `parts`, or None if it raises."""
    is_sparse = features.is_sparse(parts[0].X)
    matrices: list[Any] = [
        features.wrap(features.to_native(part.X)) if is_sparse else features.to_table(part.X)
        for part in parts
    ]
    batch = Batch(features.stack(matrices), np.concatenate([part.row_ids for part in parts]))
    try:
        with np.errstate(all="ignore"):
            return kernel(batch)
    except BudgetError, MemoryError, RowDependenceError:
        raise
    except Exception:
        return None


def _make_padding(batch: Batch) -> Batch:
    """Copy each row with another row's floats, so that no group key is left with a single row."""
    if features.is_sparse(batch.X):
        return batch
    table = features.to_table(batch.X)
    shifted = (np.roll(column, 1) if has_kind(column, "f") else column for column in table.columns)
    return replace(batch, X=replace(table, columns=tuple(shifted)))


def _make_probes(example: Batch) -> Iterator[Batch]:
    """Yield copies of `example` with one extreme or missing value in each column."""
    if features.is_sparse(example.X):
        yield replace(example, X=features.to_native(example.X) * 100)
        return
    table, row_count = features.to_table(example.X), len(example)
    period = min(row_count, len(table.columns))
    outliers = [partial(_insert_outliers, factor=factor) for factor in (100, -100)]
    changes: list[Callable[[Column, Array], Column]] = [*outliers, _insert_missing]
    for change in changes:
        # Each column is changed in a different row, so that most rows keep their group keys.
        changed = (
            change(column, np.arange(row_count) == row_count - 1 - index % period)
            for index, column in enumerate(table.columns)
        )
        yield replace(example, X=replace(table, columns=tuple(changed)))


def _insert_outliers(column: Column, mask: Array, factor: int) -> Column:
    if not has_kind(column, "if"):
        return column
    magnitudes: Array = np.nan_to_num(np.abs(column))
    outliers: Array = (magnitudes + 1) * factor
    return np.where(mask, outliers, column).astype(column.dtype)


def _insert_missing(column: Column, mask: Array) -> Column:
    if isinstance(column, columns.DictionaryColumn):
        return replace(column, codes=np.where(mask, np.int32(columns.NAN), column.codes))
    return np.where(mask, np.nan, column) if has_kind(column, "f") else column


def _compare_rows(
    actual: Features | None, row_count: int, *expected: tuple[Features, Array]
) -> bool:
    """Return whether `actual` has `row_count` rows and ends with the `expected` (output, rows)."""
    if actual is None or actual.shape[0] != row_count:
        return False
    start = row_count - sum(len(rows) for _, rows in expected)
    return all(
        _is_equal(features.take(actual, slice(start, start := start + len(rows))), output, rows)
        for output, rows in expected
    )


def _is_equal(actual: Features, output: Features, rows: Array) -> bool:
    if not has_same_columns(actual, output):
        return False
    if features.is_sparse(actual) or features.is_sparse(output):
        left = sparse.csr_matrix(features.to_native(actual))
        right = sparse.csr_matrix(features.to_native(features.take(output, rows)))
        scale = np.abs(right.data[np.isfinite(right.data)]).max(initial=0)
        tolerance = _get_tolerance(np.result_type(right.dtype, np.float32)) * scale
        return not (np.abs((left.astype(float) - right).data) > tolerance).any()
    pairs = zip(features.to_table(actual).columns, features.to_table(output).columns, strict=True)
    return all(_is_equal_column(left, right, rows) for left, right in pairs)


def _is_equal_column(actual: Column, output: Column, rows: Array) -> bool:
    left, right = columns.to_numpy(actual), columns.to_numpy(columns.take(output, rows))
    if left.dtype == right.dtype != object and left.tobytes() == right.tobytes():
        return True
    kinds = {left.dtype.kind, right.dtype.kind}
    if "f" in kinds and kinds <= set("biuf"):
        # Rounding errors scale with the whole column, not with a value that is near zero.
        magnitudes = np.abs(columns.to_numpy(output, np.float64))
        scale = magnitudes[np.isfinite(magnitudes)].sum() / len(magnitudes)
        tolerance = _get_tolerance(np.result_type(left, right))
        return bool(np.allclose(left, right, tolerance, tolerance * scale, equal_nan=True))
    is_present = ~columns.get_missing_mask(left)
    if not np.array_equal(is_present, ~columns.get_missing_mask(right)):
        return False
    actual_values, expected = (pd.Series(side[is_present], dtype=object) for side in (left, right))
    return bool(actual_values.equals(expected))


def _get_tolerance(dtype: Any) -> float:
    """Require two thirds of the digits to match, since BLAS rounding depends on the row count."""
    return float(np.finfo(dtype).eps ** (2 / 3))
