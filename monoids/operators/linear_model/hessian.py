"""Hessian approximations, and the steps that minimize a quadratic model with an L1 penalty."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from scipy import special

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.operators.linear_model.likelihood import Likelihood
from foldwise.monoids.summaries.design_matrix import DesignMatrix

# The inner solver stops once the model's gradient has shrunk to this fraction.
_FORCING = 0.03
_MAX_CONJUGATE_STEPS = 200
_MAX_PROXIMAL_STEPS = 1000


class Hessian(Protocol):
    """A positive definite matrix that acts on arrays with one row per output."""

    diagonal: Array

    def multiply(self, direction: Array) -> Array: ...

    def apply_preconditioner(self, residual: Array) -> Array: ...


class SampledHessian:
    """The Hessian of a weighted sample's loss, plus `ridge` on its diagonal.

    Only the diagonal block of each class is materialized. With one output, that is the full matrix.
    """

    def __init__(
        self,
        design: DesignMatrix,
        likelihood: Likelihood,
        targets: Array,
        weights: Array,
        point: Array,
        ridge: Array,
    ) -> None:
        self._design, self._weights, self._ridge = design, weights, ridge
        scores = design.compute_scores(point)
        if len(point) == 1:
            _, _, curvature = likelihood.compute_loss_terms(scores, targets, weights)
            blocks = [design.compute_gram(curvature)]
        else:
            self._probabilities = special.softmax(scores, axis=0)
            curvatures = self._probabilities * (1 - self._probabilities) * weights
            blocks = list(map(self._compute_block, curvatures))
        self._blocks = np.array(blocks) + np.diag(ridge)
        self.diagonal = np.diagonal(self._blocks, axis1=1, axis2=2)
        rows: Array = self.diagonal[:, :, None]
        scales = np.sqrt(rows * rows.mT)
        self._inverses = np.linalg.inv(self._blocks / scales + 1e-12 * np.eye(len(ridge))) / scales

    def multiply(self, direction: Array) -> Array:
        if len(direction) == 1:
            return np.asarray(direction @ self._blocks[0])
        changes = self._design.compute_scores(direction)
        changes -= np.einsum("ij,ij->j", changes, self._probabilities)
        changes *= self._probabilities
        changes *= self._weights
        return np.asarray(self._design.sum_rows(changes) + self._ridge * direction)

    def apply_preconditioner(self, residual: Array) -> Array:
        return np.asarray((self._inverses @ residual[:, :, None])[:, :, 0])

    def _compute_block(self, curvature: Array) -> Array:
        """Approximate one class's block from the rows that have significant curvature."""
        rows = np.flatnonzero(curvature > 0.02 * curvature.mean())
        return self._design.take(rows).compute_gram(curvature[rows])


class LBFGSHessian:
    """The limited-memory BFGS matrix for a `history` of steps and gradient changes.

    The initial matrix is `ridge` plus a multiple of `mean_squares` that is fitted to the last step.
    """

    def __init__(
        self, history: Sequence[tuple[Array, Array]], mean_squares: Array, ridge: Array
    ) -> None:
        self.diagonal = mean_squares + ridge
        if history:
            step, change = history[-1]
            loss_change = change - ridge * step
            if (product := np.vdot(loss_change, step)) > 0:
                scale = np.vdot(loss_change, loss_change / mean_squares) / product
                self.diagonal = scale * mean_squares + ridge
        self._terms: list[tuple[Array, float]] = []
        for step, change in history:
            image = self.multiply(step)
            if (product := float(np.vdot(step, image))) > 0:
                self._terms += [(image, -1 / product), (change, 1 / float(np.vdot(step, change)))]

    def multiply(self, direction: Array) -> Array:
        image: Array = self.diagonal * direction
        for vector, factor in self._terms:
            image += vector * (factor * np.vdot(vector, direction))
        return image

    def apply_preconditioner(self, residual: Array) -> Array:
        return np.asarray(residual / self.diagonal)


def compute_newton_step(hessian: Hessian, gradient: Array, free_mask: Array) -> Array:
    """Solve by conjugate gradients, projecting out the shift that is common to all classes."""

    def apply_preconditioner(residual: Array) -> Array:
        direction = hessian.apply_preconditioner(residual * free_mask) * free_mask
        return np.asarray(direction - direction.mean(axis=0) * (len(direction) > 1))

    step: Array = np.zeros_like(gradient)
    residual = gradient.mean(axis=0) * (len(gradient) > 1) - gradient
    direction = apply_preconditioner(residual)
    size = start = np.vdot(residual, direction)
    for _ in range(_MAX_CONJUGATE_STEPS):
        image = hessian.multiply(direction)
        if size <= _FORCING**2 * start or (product := np.vdot(direction, image)) <= 0:
            break
        step, residual = step + size / product * direction, residual - size / product * image
        preconditioned = apply_preconditioner(residual)
        size, previous = np.vdot(residual, preconditioned), size
        direction = preconditioned + size / previous * direction
    return step


def compute_proximal_step(
    hessian: Hessian, gradient: Array, free_mask: Array, point: Array, lasso: Array
) -> Array:
    """Solve by accelerated proximal gradient descent with adaptive restarts."""
    scales, lipschitz, streak = hessian.diagonal, 1.0, 0
    step: Array = np.zeros_like(point)
    image = lookahead = lookahead_image = step
    start = np.sum((compute_min_subgradient(gradient, point, lasso) * free_mask) ** 2 / scales)
    for _ in range(_MAX_PROXIMAL_STEPS):
        target = point + lookahead - (gradient + lookahead_image) / (lipschitz * scales)
        shrunk = np.sign(target) * np.maximum(np.abs(target) - lasso / (lipschitz * scales), 0)
        candidate = (shrunk - point) * free_mask
        candidate_image, delta = hessian.multiply(candidate), candidate - lookahead
        curvature = np.vdot(delta, candidate_image - lookahead_image)
        if curvature > lipschitz * np.vdot(delta, scales * delta):
            lipschitz *= 1.5
            continue
        streak = 0 if np.vdot(delta * scales, candidate - step) < 0 else streak + 1
        momentum = streak / (streak + 3)
        lookahead = candidate + momentum * (candidate - step)
        lookahead_image = candidate_image + momentum * (candidate_image - image)
        step, image = candidate, candidate_image
        subgradient = compute_min_subgradient(gradient + image, point + step, lasso) * free_mask
        if np.sum(subgradient**2 / scales) <= (_FORCING / 3) ** 2 * start:
            break
    return step


def compute_min_subgradient(gradient: Array, point: Array, lasso: Array) -> Array:
    """Return the subgradient of minimum norm, which equals `gradient` without an L1 penalty."""
    at_zero = gradient - np.clip(gradient, -lasso, lasso)
    elsewhere: Array = gradient + lasso * np.sign(point)
    return np.where(point == 0, at_zero, elsewhere)
