"""The distribution of the nine choices' accuracies, and its update after a round of trials."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr, softmax

from foldwise.backends.columnar.columns import Array

# Shrinkage of each component toward the mean, the covariance's scale, and its minimum deviation.
_SHRINKAGE, _COVARIANCE_SCALE, _MIN_STD = 0.85, 0.35, 0.003
# Deviation for a study of one data set, whose sample variance is zero.
_SINGLE_DATASET_STD = 0.2
# Test-row variance understates the noise, because fits vary too and samples are small.
_NOISE_SCALE, _NOISE_ROWS = 1.5, 1.5


@dataclass(frozen=True)
class Posterior:
    """A Gaussian mixture with a shared covariance and a component per studied data set.

    Only differences between choices are meaningful. Choices are correlated as in the study, so a
    trial of one scaler also updates the other.
    """

    log_weights: Array
    means: Array
    covariance: Array

    @classmethod
    def from_study(cls, gains: Array, accuracies: Array, weights: Array) -> Self:
        """Build a mixture with mean `gains` and the variance of the weighted `accuracies`."""
        centered = accuracies - accuracies.mean(axis=1, keepdims=True)
        deviations = centered - weights @ centered
        floor = _MIN_STD**2 + (_SINGLE_DATASET_STD / len(weights)) ** 2
        covariance = _COVARIANCE_SCALE * (deviations.T * weights) @ deviations
        covariance += floor * np.eye(len(gains))
        return cls(np.log(weights), gains + _SHRINKAGE * deviations, covariance)

    @property
    def gains(self) -> Array:
        """Each choice's expected accuracy above the baseline's."""
        mean = softmax(self.log_weights) @ self.means
        return np.asarray(mean - mean[0])

    def compute_expected_improvement(self, best: int) -> Array:
        """Return each choice's expected improvement in accuracy over choice `best`."""
        variances, covariances = np.diag(self.covariance), self.covariance[best]
        std = np.sqrt(np.maximum(variances + variances[best] - 2 * covariances, 1e-12))
        z = (self.means - self.means[:, [best]]) / std
        improvement = z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
        return np.asarray(softmax(self.log_weights) @ (std * improvement))

    def update(self, choices: Array, scores: Array, subsample_std: float = 0.0) -> Self:
        """Condition on `scores`, which has a row per index in `choices` and a column per test row.

        `subsample_std` is the error in accuracy from training on a subset of the rows.
        """
        row_count = scores.shape[1]
        extra_variance = (_NOISE_ROWS / row_count**2 + subsample_std**2) * np.eye(len(choices))
        # Adding 1 marginalizes out the accuracy level that all choices share.
        noise = _NOISE_SCALE * np.cov(scores) / row_count + extra_variance + 1
        precision = np.linalg.inv(self.covariance[np.ix_(choices, choices)] + noise)
        residuals = scores.mean(axis=1) - self.means[:, choices]
        residuals -= residuals.mean(axis=1, keepdims=True)
        gain = self.covariance[:, choices] @ precision
        log_weights = self.log_weights - ((residuals @ precision) * residuals).sum(axis=1) / 2
        covariance = self.covariance - gain @ self.covariance[choices]
        return type(self)(log_weights, self.means + residuals @ gain.T, covariance)
