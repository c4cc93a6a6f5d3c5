"""Per-batch terms of a generalized linear model: its loss, gradient and an importance sample."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.targets import encode_labels
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.summaries.design_matrix import DesignMatrix
from foldwise.monoids.summaries.gram import compute_row_weights
from foldwise.monoids.summaries.priority_sample import PrioritySample

_MAX_SAMPLE_VALUES = 1 << 20
_MAX_SAMPLE_ROWS, _BASE_SAMPLE_ROWS = 40_000, 10_000
_MAX_ROWS_PER_COEFFICIENT = 200
_MIN_ROWS_PER_COEFFICIENT = 8
_PROBE_COUNT = 6
# Priorities sum to this multiple of the sample size, since inclusion probabilities are capped at 1.
_OVERSAMPLING = 2.0
# The variance assumed in a direction in which the sample has none.
_MIN_VARIANCE = 1e-8
_MAX_PRIORITY = 1e6


@dataclass(frozen=True)
class Likelihood:
    """The loss as a function of the raw scores.

    `loss` is a scikit-learn loss of one score, or None for the multinomial loss. With `use_fisher`,
    the Fisher information replaces a second derivative that can be negative.
    """

    loss: Any
    classes: Array | None = None
    class_weight: dict[Any, float] | None = None
    use_fisher: bool = False

    def get_weights(self, batch: Batch) -> Array:
        weights = compute_row_weights(batch, True, self.class_weight)
        return np.ones(len(batch)) if weights is None else weights

    def get_targets(self, batch: Batch) -> Array:
        if self.classes is None:
            return np.ravel(features.to_numeric_matrix(batch.target))
        return encode_labels(batch, self.classes)

    def compute_loss_terms(
        self, scores: Array, targets: Array, weights: Array
    ) -> tuple[float, Array, Array]:
        """Return the total loss, its gradient with respect to `scores`, and each row's curvature.

        Multinomial `scores` are overwritten.
        """
        if self.loss is not None:
            targets, [raw] = targets.astype(np.float64), scores
            gradients, curvature = self.loss.gradient_hessian(targets, raw)
            if self.use_fisher:
                curvature = self.loss.gradient_hessian(self.loss.link.inverse(raw), raw)[1]
            total = self.loss.loss(targets, raw) @ weights
            return total, (gradients * weights)[None], np.abs(curvature * weights)
        true_indices = targets * len(targets) + np.arange(len(targets))
        scores -= scores.max(axis=0)
        true_scores = scores.take(true_indices)
        sums = np.exp(scores, out=scores).sum(axis=0)
        curvature = weights * np.abs(1 - np.einsum("ij,ij->j", scores, scores) / sums**2)
        scores *= weights / sums
        scores.ravel()[true_indices] -= weights
        return (np.log(sums) - true_scores) @ weights, scores, curvature

    def compute_influence(self, gradients: Array, curvature: Array, targets: Array) -> Array:
        """Return each row's absolute gradient plus its curvature."""
        is_single = len(gradients) == 1
        gradient = gradients[0] if is_single else gradients[targets, np.arange(len(targets))]
        return np.asarray(np.abs(gradient) + curvature)

    def get_groups(self, targets: Array) -> Array:
        return np.zeros(len(targets), np.intp) if self.classes is None else targets

    def draw_initial_sample(
        self, batch: Batch, row_count: int, coefficient_count: int
    ) -> PrioritySample:
        """Return the batch's part of a sample from `row_count` rows, favoring rare classes and values."""
        max_size = max(_MAX_ROWS_PER_COEFFICIENT * coefficient_count, _BASE_SAMPLE_ROWS)
        row_width = features.count_row_elements(batch.X)
        size = min(_MAX_SAMPLE_VALUES // row_width, max_size, _MAX_SAMPLE_ROWS)
        size = max(size, _MIN_ROWS_PER_COEFFICIENT * coefficient_count)
        if row_count <= size:
            return PrioritySample.from_batch(batch, np.full(len(batch), np.inf), size)
        weights = np.abs(self.get_weights(batch))
        groups = self.get_groups(self.get_targets(batch))
        leverage = np.empty(len(batch))
        for chunk, design in DesignMatrix.iter_chunks(batch.X, None, 1):
            squares = design.to_squared()
            totals = squares.sum_rows(weights[None, chunk])
            inverse_totals = 1 / np.where(totals > 1e-150, totals, np.inf)
            leverage[chunk] = squares.compute_scores(inverse_totals)[0]
        priorities = weights * (self.compute_group_factors(weights, groups)[groups] * 2)
        priorities += weights * leverage / (weights @ leverage or 1)
        priorities *= size * len(batch) / row_count / 3
        return PrioritySample.from_batch(batch, priorities, size)

    def evaluate_loss(
        self, batch: Batch, center: Array, point: Array, scorer: ImportanceScorer | None = None
    ) -> tuple[Sum, Sum, PrioritySample | None]:
        """Return the loss, gradient and sample. `point` has a row per output, intercept last."""
        targets, weights = self.get_targets(batch), self.get_weights(batch)
        loss, gradient, priorities = 0.0, np.zeros_like(point), np.empty(len(batch))
        factors = point if scorer is None else np.vstack([point, scorer.probes])
        # A step that is too long may overflow. The caller then rejects it.
        with np.errstate(all="ignore"):
            for chunk, design in DesignMatrix.iter_chunks(batch.X, center, len(factors)):
                scores, probed = np.split(design.compute_scores(factors), [len(point)])
                y = targets[chunk]
                total, gradients, curvature = self.compute_loss_terms(scores, y, weights[chunk])
                loss += total
                gradient += design.sum_rows(gradients)
                if scorer:
                    priorities[chunk] = self.compute_influence(gradients, curvature, y)
                    priorities[chunk] *= np.einsum("ij,ij->j", probed, probed)
            if not scorer:
                return Sum(loss), Sum(gradient), None
            groups = self.get_groups(targets)
            priorities = np.fmin(priorities * scorer.factors[groups], _MAX_PRIORITY)
        return Sum(loss), Sum(gradient), PrioritySample.from_batch(batch, priorities, scorer.size)

    def compute_group_factors(self, influence: Array, groups: Array) -> Array:
        """Return factors that distribute half of the total influence equally among the groups."""
        count = 1 if self.classes is None else len(self.classes)
        totals = np.bincount(groups, influence, count)
        total, group_count = float(totals.sum()) or 1.0, int(np.count_nonzero(totals)) or 1
        return np.asarray((1 / total + 1 / np.maximum(totals, 1e-6 * total) / group_count) / 2)


@dataclass(frozen=True)
class ImportanceScorer:
    """Parameters of a row's sampling priority, which is its influence times its leverage.

    Leverage is the squared norm of the whitened row, estimated with random `probes`. `factors` has
    one multiplier per group of rows, such as a class, which upweights rare groups.
    """

    size: int
    probes: Array
    factors: Array

    @classmethod
    def from_sample(
        cls, sample: Batch, likelihood: Likelihood, center: Array, point: Array, size: int
    ) -> Self:
        design = DesignMatrix.from_features(sample.X, center)
        targets = likelihood.get_targets(sample)
        scores, weights = design.compute_scores(point), likelihood.get_weights(sample)
        _, gradients, curvature = likelihood.compute_loss_terms(scores, targets, weights)
        influence = likelihood.compute_influence(gradients, curvature, targets)
        groups = likelihood.get_groups(targets)
        factors = likelihood.compute_group_factors(influence, groups)
        gram = design.compute_gram(influence * factors[groups])
        scales = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), _MIN_VARIANCE))
        values, vectors = np.linalg.eigh(gram / np.outer(scales, scales))
        rank = int(np.count_nonzero(values > _MIN_VARIANCE))
        noise = np.random.default_rng(0).normal(size=(_PROBE_COUNT, len(gram)))
        probes = noise @ (vectors / np.sqrt(np.maximum(values, _MIN_VARIANCE)) @ vectors.T) / scales
        probes /= np.sqrt(_PROBE_COUNT * max(rank, 1))
        return cls(size, probes, _OVERSAMPLING * size * factors)
