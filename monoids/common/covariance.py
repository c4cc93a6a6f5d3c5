"""Per-class covariance matrices with the shrinkage options of discriminant analysis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import covariance
from sklearn.covariance import OAS, EmpiricalCovariance, LedoitWolf, ShrunkCovariance

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.targets import encode_labels
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.summaries.gram import Gram


@dataclass(frozen=True)
class Shrinkage:
    """The `shrinkage` and `covariance_estimator` parameters."""

    setting: float | str | None
    estimator: Any

    @staticmethod
    def supports_estimator(estimator: Any) -> bool:
        is_supported = type(estimator) in (EmpiricalCovariance, ShrunkCovariance, LedoitWolf, OAS)
        return estimator is None or (is_supported and not estimator.assume_centered)

    @property
    def is_linear(self) -> bool:
        """Whether shrinkage commutes with averaging covariance matrices."""
        return self.setting != "auto" and not isinstance(self.estimator, LedoitWolf | OAS)

    def compute_covariances(
        self, classes: Array, parts: Sequence[Gram], total: Gram
    ) -> FitGenerator[list[Array]]:
        """Return the covariances of `parts`, then of `total`. Unless `is_linear`, parts are classes."""
        grams = [*parts, total]
        empirical = [gram.scatter / gram.weight for gram in grams]
        if self.is_linear:
            amount = getattr(self.estimator, "shrinkage", self.setting) or 0
            return [covariance.shrunk_covariance(matrix, amount) for matrix in empirical]
        if isinstance(self.estimator, OAS):
            return list(map(_shrink_oas, grams))
        # shrinkage="auto" shrinks the correlations; a covariance estimator shrinks the covariances.
        stds = np.sqrt([np.diag(matrix) for matrix in empirical])
        scales = np.where((stds > 0) & (self.estimator is None), stds, 1)
        means = np.array([gram.mean for gram in grams])
        options = {"classes": classes, "means": means, "scales": scales}
        fourth_powers = (yield AggregateRequest(_sum_fourth_powers, options)).value
        return list(map(_shrink_ledoit_wolf, grams, scales, fourth_powers, strict=True))


def _sum_fourth_powers(batch: Batch, classes: Array, means: Array, scales: Array) -> Sum:
    """Sum the fourth powers of the distances to each class mean, and last to the overall mean."""
    codes = encode_labels(batch, classes)
    within, overall = np.zeros((2, len(batch)))
    columns = features.iter_numeric_columns(batch.X)
    for column, mean, scale in zip(columns, means.T, scales.T, strict=True):
        within += ((column - mean[codes]) / scale[codes]) ** 2
        overall += ((column - mean[-1]) / scale[-1]) ** 2
    return Sum(np.append(np.bincount(codes, within**2, len(classes)), overall @ overall))


def _shrink_ledoit_wolf(gram: Gram, scale: Array, fourth_powers: float) -> Array:
    """Shrink by the ratio of the sampling error to the distance from a scaled identity matrix."""
    scale_products: Array = np.outer(scale, scale)
    matrix: Array = gram.scatter / gram.weight / scale_products
    error = (fourth_powers / gram.weight - (matrix**2).sum()) / gram.weight
    distance = ((matrix - covariance.shrunk_covariance(matrix, 1)) ** 2).sum()
    amount = np.clip(error / distance, 0, 1) if distance else 0
    return np.asarray(covariance.shrunk_covariance(matrix, amount) * scale_products)


def _shrink_oas(gram: Gram) -> Array:
    """Apply the oracle approximating shrinkage of Chen, Wiesel, Eldar and Hero."""
    matrix: Array = gram.scatter / gram.weight
    squares, trace = (matrix**2).sum(), np.trace(matrix)
    distance = (gram.weight + 1) * (squares - trace**2 / len(matrix))
    amount = min((squares + trace**2) / distance, 1) if distance > 0 else 1
    return np.asarray(covariance.shrunk_covariance(matrix, amount))
