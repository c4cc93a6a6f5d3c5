"""Operators for RBFSampler and Nystroem."""

import copy
import warnings
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.utils import check_random_state
from sklearn.utils.extmath import row_norms

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.monoids.operator import FitContext, Kernel, Operator, StatelessOperator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitGenerator
from foldwise.monoids.summaries import random_indices
from foldwise.monoids.summaries.counts import ROW_COUNT
from foldwise.monoids.summaries.design_matrix import FINITE_ROW_COUNT
from foldwise.monoids.summaries.moments import MOMENTS, require_finite

_CHUNK_ROWS = 2048


@register(RBFSampler)
class RBFSamplerOperator(StatelessOperator):
    """With a number for `gamma`, it reads no data."""

    uses_random_state = True


@register(RBFSampler)
class ScaledRBFSamplerOperator(Operator):
    """With `gamma="scale"`, one pass computes the variance of the input."""

    uses_random_state = True
    convergent = True

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return bool(estimator.gamma == "scale")

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        moments, row_count = yield MOMENTS, ROW_COUNT
        require_finite(np.where(moments.weight < row_count.value, np.nan, 0), context.example.X)
        variance = float(moments.variance.mean() + (moments.mean - moments.mean[0]).var())
        gamma = 1 / (context.width * variance) if variance else 1.0
        return self.fit_witness(context.example, gamma=gamma)


@register(Nystroem)
class NystroemOperator(Operator):
    """One pass counts the rows, and another reads those that scikit-learn would draw."""

    uses_random_state = True
    min_passes = max_passes = 2

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return bool(estimator.kernel != "precomputed")

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        chunks, _ = yield random_indices.request_chunk_totals(_get_unit_weights), FINITE_ROW_COUNT
        row_count, count = int(chunks.total), self.estimator.n_components
        if count > row_count:
            message = f"n_components={count} exceeds the {row_count:,} rows, so all rows are used."
            warnings.warn(message, stacklevel=1)
        generator = check_random_state(copy.deepcopy(self.estimator.random_state))
        indices = random_indices.draw_permutation_prefix(
            generator, row_count, min(count, row_count)
        )
        basis = yield from random_indices.find_rows(indices, chunks, _get_unit_weights)
        # `fit` permutes the rows, so they are given in the inverse of that order.
        order = np.argsort(check_random_state(0).permutation(len(basis)))
        fitted = self.fit_witness(basis.take(order), random_state=0)
        fitted.component_indices_ = indices
        return fitted

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        basis = fitted.components_
        is_plain = fitted.kernel == "rbf" and not fitted.kernel_params and not issparse(basis)
        if method != "transform" or not is_plain or basis.dtype != np.float64:
            return None
        return partial(_embed_rbf, fitted)

    def estimate_working_width(self, fitted: Any) -> int | None:
        return 2 * len(fitted.normalization_)


def _embed_rbf(fitted: Any, batch: Batch) -> Features:
    """Compute `transform` on chunks of rows, whose temporaries stay in the CPU cache."""
    basis = fitted.components_
    gamma = 1 / basis.shape[1] if fitted.gamma is None else fitted.gamma
    weights, offsets = 2 * gamma * basis, gamma * row_norms(basis, squared=True)[:, None]
    output = np.empty((len(basis), len(batch)))
    for rows in columns.split_range(len(batch), _CHUNK_ROWS):
        X = features.to_numeric_matrix(features.take(batch.X, rows))
        if not np.isfinite(norms := row_norms(X, squared=True)).all():
            return features.wrap(fitted.transform(features.to_native(batch.X)))
        exponents = weights @ X.T
        exponents -= offsets
        exponents -= gamma * norms
        np.exp(np.minimum(exponents, 0, out=exponents), out=exponents)
        np.matmul(fitted.normalization_, exponents, out=output[:, rows])
    return output.T


def _get_unit_weights(batch: Batch) -> Array:
    return np.ones(len(batch))
