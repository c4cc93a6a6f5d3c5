"""One batch of stochastic gradient descent, run by scikit-learn's compiled loop.

`partial_fit` would validate, convert and shuffle the rows again for every class. It also cannot
stop one class before the others, or keep a learning rate per class.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.compat.sklearn import get_sgd_loop, make_dataset
from foldwise.storage.serialization.codec import register_dataclass


@register_dataclass
@dataclass(frozen=True)
class LinearWeights:
    """One row of coefficients and one intercept per one-vs-rest or regression problem."""

    coef: Array
    intercept: Array

    @classmethod
    def make_zeros(cls, problem_count: int, width: int, dtype: Any) -> Self:
        return cls(np.zeros((problem_count, width), dtype), np.zeros(problem_count))

    def copy(self) -> Self:
        return replace(self, coef=self.coef.copy(), intercept=self.intercept.copy())


@dataclass(frozen=True)
class UpdateRule:
    """Adapts the parameters of `model` to the compiled loop."""

    model: Any

    @property
    def negative_label(self) -> int:
        """The target value of the rows that are not in a problem's positive class."""
        return 0 if self.model.loss == "log_loss" else -1

    def compute_objective(self, X: Any, y: Array, coef: Array, intercept: float) -> float:
        """Return the unweighted sum over the rows of the objective that the stopping rule monitors."""
        scores = X @ coef + intercept
        total = float(_LOSSES[self.model.loss](y, scores, self.model).sum(dtype=np.float64))
        if self.model.penalty is None or self.model.learning_rate in ("pa1", "pa2"):
            return total
        l1_ratio = {"l2": 0, "l1": 1}.get(self.model.penalty, self.model.l1_ratio)
        penalty = (1 - l1_ratio) * (coef @ coef) / 2 + l1_ratio * np.abs(coef).sum()
        return total + float(len(y) * self.model.alpha * penalty)

    def update_weights(self, state: Any, problem: int, rows: Sequence[Any], offset: int) -> None:
        """Update the current and averaged weights of one `problem` of `state` in place.

        `rows` is (X, y, weights), and starts at index `offset` of its batch.
        """
        model, current, average = self.model, state.current, state.average
        dataset, intercept_decay = make_dataset(*rows, random_state=_UNUSED_RNG)
        loop = get_sgd_loop(current.coef.dtype)
        _, current.intercept[problem], _, mean_intercept, _ = loop(
            weights=current.coef[problem],
            intercept=current.intercept[problem],
            average_weights=average.coef[problem] if average else None,
            average_intercept=average.intercept[problem] if average else 0,
            loss=model._get_loss_function(model.loss),
            penalty_type=model._get_penalty_type(model.penalty),
            alpha=model.alpha,
            l1_ratio=model._get_l1_ratio(),
            dataset=dataset,
            validation_mask=np.zeros(len(rows[1]), np.uint8),
            # This stops the loop from accumulating an objective that it never returns.
            early_stopping=True,
            validation_score_cb=lambda coef, intercept: 0,
            n_iter_no_change=1,
            max_iter=1,
            tol=-np.inf,
            fit_intercept=int(model.fit_intercept),
            verbose=0,
            shuffle=False,
            seed=0,
            weight_pos=state.class_weights[problem, 0],
            weight_neg=state.class_weights[problem, 1],
            learning_rate=model._get_learning_rate_type(model.learning_rate),
            eta0=state.rates[problem],
            power_t=model.power_t,
            one_class=False,
            t=state.step_count + offset + 1.0,
            intercept_decay=intercept_decay,
            average=model.average,
        )
        if average:
            average.intercept[problem] = mean_intercept


def _compute_hinge(y: Array, scores: Array, threshold: float = 1) -> Array:
    margins: Array = y * scores
    losses: Array = np.maximum(threshold - margins, 0)
    return losses


def _compute_excess(y: Array, scores: Array, model: Any) -> Array:
    errors: Array = np.abs(y - scores)
    excess: Array = np.maximum(errors - model.epsilon, 0)
    return excess


def _compute_log_loss(y: Array, scores: Array, model: Any) -> Array:
    losses: Array = np.logaddexp(0, scores)
    margins: Array = y * scores
    return np.asarray(losses - margins)


# `make_dataset` draws a seed for a sampling method that the loop never calls.
_UNUSED_RNG = np.random.RandomState(0)
_LOSSES: dict[str, Callable[[Array, Array, Any], Array]] = {
    "hinge": lambda y, p, model: _compute_hinge(y, p),
    "perceptron": lambda y, p, model: _compute_hinge(y, p, 0),
    "squared_hinge": lambda y, p, model: _compute_hinge(y, p) ** 2,
    "modified_huber": lambda y, p, model: _compute_hinge(y, p) ** 2 - _compute_hinge(y, p, -1) ** 2,
    "log_loss": _compute_log_loss,
    "squared_error": lambda y, p, model: (y - p) ** 2 / 2,
    "huber": lambda y, p, model: ((y - p) ** 2 - _compute_excess(y, p, model) ** 2) / 2,
    "epsilon_insensitive": _compute_excess,
    "squared_epsilon_insensitive": lambda y, p, model: _compute_excess(y, p, model) ** 2,
}
