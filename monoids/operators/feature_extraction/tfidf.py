"""The operator for TfidfTransformer."""

from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.feature_extraction.text import TfidfTransformer

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.monoids.operator import FitContext, Kernel, Operator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import ROW_COUNT, ValueCounts
from foldwise.monoids.summaries.moments import require_finite


@register(TfidfTransformer)
class TfidfTransformerOperator(Operator):
    """With `use_idf=False`, it reads no data."""

    convergent = True

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.requires_fit = bool(estimator.use_idf)
        self.min_passes = self.max_passes = int(self.requires_fit)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        fitted = self.fit_witness(context.example)
        if fitted.use_idf:
            row_count, frequencies = yield ROW_COUNT, AggregateRequest(_count_documents)
            counts = np.zeros(context.width)
            counts[frequencies.values.to_numpy()] = frequencies.counts[:-2]
            set_idf(fitted, counts, row_count.value)
        return fitted

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        if not features.is_sparse(example.X) or hasattr(fitted, "feature_names_in_"):
            return None
        # The dtype conversion makes the only copy; scikit-learn would make two.
        return lambda batch: fitted.transform(_to_matrix(batch.X))


def set_idf(transformer: Any, counts: Array, row_count: int) -> None:
    """Set `idf_` from `counts`, the number of documents among `row_count` that contain each term."""
    dtype, smoothing = transformer.idf_.dtype, int(transformer.smooth_idf)
    with np.errstate(divide="ignore"):
        ratios = dtype.type(row_count + smoothing) / (counts + smoothing).astype(dtype)
        transformer.idf_ = np.log(ratios) + 1


def _count_documents(batch: Batch) -> ValueCounts:
    """Count the documents per column, omitting empty columns, since hashed input is very wide."""
    X, matrix = batch.X, _to_matrix(batch.X)
    if features.is_sparse(X):
        if not np.isfinite(matrix.data.sum()):
            require_finite(np.ravel(matrix.sum(axis=0)), X)
        counts = np.bincount(matrix.indices)
    else:
        require_finite(matrix.sum(axis=0), X)
        counts = np.count_nonzero(matrix, axis=0)
    used = np.flatnonzero(counts)
    return ValueCounts(pa.array(used), np.append(counts[used], (0, 0)))


def _to_matrix(X: Features) -> Any:
    """Convert `X` to a matrix: float64 if it is dense, and of its current dtype if sparse."""
    return features.to_numeric_matrix(X, X.dtype if features.is_sparse(X) else np.float64)
