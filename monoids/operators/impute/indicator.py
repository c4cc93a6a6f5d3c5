"""The operator for MissingIndicator."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.impute import MissingIndicator

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.monoids.operator import FitContext, Kernel, Operator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitGenerator
from foldwise.monoids.summaries import missing_counts
from foldwise.monoids.summaries.missing_counts import MISSING_COUNTS, get_missing_mask, is_nan
from foldwise.monoids.summaries.moments import require_finite


@register(MissingIndicator)
class MissingIndicatorOperator(Operator):
    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.marker = estimator.missing_values
        self.algebra = "affine" if is_nan(self.marker) else None

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        fitted = self.fit_witness(context.example)
        if fitted.features == "all":
            return fitted
        if is_nan(self.marker):
            counts = yield MISSING_COUNTS
        else:
            counts, nans = yield missing_counts.request_missing_counts(self.marker), MISSING_COUNTS
            require_finite(np.where(nans.missing_counts, np.nan, 0), context.example.X, "NaN")
        fitted.features_ = np.flatnonzero(counts.missing_counts)
        return fitted

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        is_faster = isinstance(example.X, Table) and is_nan(self.marker) and len(fitted.features_)
        return partial(self._compute_masks, fitted) if is_faster else None

    def _compute_masks(self, fitted: Any, batch: Batch) -> Features:
        columns = features.to_table(batch.X).columns
        masks = np.array([get_missing_mask(column, self.marker) for column in columns])
        has_inf = any(np.isinf(array).any() for array in columns if isinstance(array, np.ndarray))
        if has_inf or (fitted.error_on_new and np.delete(masks, fitted.features_, axis=0).any()):
            return self.apply_estimator(fitted, "transform", batch)
        return masks[fitted.features_].T
