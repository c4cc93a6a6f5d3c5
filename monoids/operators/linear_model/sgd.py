"""The operator for linear models that train by stochastic gradient descent."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.utils import assert_all_finite, column_or_1d, gen_batches

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.runtime.thread_limits import run_in_threads
from foldwise.monoids.common import epochs
from foldwise.monoids.common.epochs import EarlyStopping, ValidationSplit
from foldwise.monoids.common.targets import compute_class_weights, encode_labels
from foldwise.monoids.fallback import SequentialOperator
from foldwise.monoids.operators.linear_model.linear import LinearModelOperator
from foldwise.monoids.operators.linear_model.sgd_update import LinearWeights, UpdateRule
from foldwise.monoids.registry import register
from foldwise.monoids.requests import EpochRequest, FitGenerator
from foldwise.storage.serialization.codec import register_dataclass

# The objective is evaluated this many times per epoch, each time on the rows that come next.
_CHECKS_PER_EPOCH = 64
_MIN_LEARNING_RATE = 1e-6


@register_dataclass
@dataclass(frozen=True)
class _State:
    """Training state. `rates` and `objective` have an entry per problem; rate 0 means stopped."""

    classes: Array | None
    class_weights: Array
    seed: int
    rates: Array
    objective: Array
    #: The number of rows between evaluations of the objective, if the stopping rule needs it.
    stride: int | None = None
    example: Batch | None = None
    current: LinearWeights | None = None
    average: LinearWeights | None = None
    epoch_count: int = 0
    #: The number of rows read, and the number trained on, which excludes validation rows.
    seen_rows: int = 0
    step_count: int = 0
    has_weight: bool = False

    def get_targets(self, batch: Batch) -> Array:
        """Return the target values, or the class indices, which compare faster than strings."""
        if len(batch.target.columns) > 1:
            column_or_1d(batch.target.to_native())
        if self.classes is not None:
            return encode_labels(batch, self.classes)
        [values] = features.iter_numeric_columns(batch.target)
        assert_all_finite(values, input_name="y")
        return values

    @property
    def positives(self) -> Array:
        """The positive class of each one-vs-rest problem. Two classes make one problem."""
        return np.arange(len(self.rates)) + (len(self.rates) == 1)


@register(linear_model.SGDClassifier, linear_model.SGDRegressor, linear_model.Perceptron)
class SGDOperator(SequentialOperator, LinearModelOperator):
    """Each epoch takes one pass. Without `shuffle`, `tol` and an L1 penalty, the coefficients equal
    scikit-learn's. Its stopping rules apply to each class, but the objective is evaluated at 64
    points per epoch rather than at every row. `early_stopping` draws unstratified validation rows
    and scores them in a second pass per epoch.
    """

    is_rowwise = True

    @property
    def prefers_memory(self) -> bool:
        model = self.estimator
        # The compiled loop does not carry the cumulative L1 penalty from one batch to the next.
        is_exact = model.penalty in ("l2", None) and not model.shuffle and not model.early_stopping
        return not (is_exact and model.max_iter == 1)

    def create_state(self, classes: Array | None, counts: Array | None) -> Any:
        model, weights = self.estimator, np.ones((1, 2))
        model._validate_params()
        model._more_validate_params()
        if classes is not None and counts is not None:
            if len(classes) < 2:
                raise ValueError("The number of classes has to be greater than one; got 1 class")
            by_class = compute_class_weights(model.class_weight, classes, counts)
            factors = np.array(list(by_class.values())) if by_class else np.ones(len(classes))
            one_vs_rest = np.c_[factors, np.ones(len(factors))]
            weights = factors[None, ::-1] if len(factors) == 2 else one_vs_rest
        rates = np.full(len(weights), float(model.eta0))
        return _State(classes, weights, epochs.draw_seed(model), rates, np.zeros(len(rates)))

    def update_state(self, state: Any, batch: Batch) -> Any:
        state = replace(state, seen_rows=state.seen_rows + len(batch))
        if state.current is None:
            example = epochs.copy_rows(Batch(batch.X, batch.row_ids), 0, 1)
            dtype = epochs.to_finite_matrix(example.X).dtype
            zeros = LinearWeights.make_zeros(len(state.rates), batch.X.shape[1], dtype)
            average = zeros if self.estimator.average else None
            state = replace(state, example=example, current=zeros, average=average)
        validation = ValidationSplit.from_estimator(self.estimator, state.seed)
        batch = validation.select_training_rows(batch)
        return self._train_batch(state, batch) if len(batch) else state

    def run_epochs(self, state: Any, row_count: int) -> FitGenerator[Any]:
        model = self.estimator
        may_stop = model.tol is not None and model.max_iter > model.n_iter_no_change
        if may_stop and not model.early_stopping:
            state = replace(state, stride=-(-row_count // _CHECKS_PER_EPOCH))
        stopping = EarlyStopping(model.tol, len(state.rates))
        while state.epoch_count < model.max_iter and state.rates.any():
            objective = np.zeros(len(state.rates))
            state = replace(state, epoch_count=state.epoch_count + 1, objective=objective)
            state = yield EpochRequest(state, self.update_state, model.shuffle)
            if not state.has_weight:
                raise ValueError("Sample weights must contain at least one non-zero number.")
            if may_stop:
                stopping.record_scores((yield from self._score_epoch(state, row_count)))
                stalled = stopping.no_improvement_count >= model.n_iter_no_change
                can_decay = (model.learning_rate == "adaptive") & (state.rates > _MIN_LEARNING_RATE)
                rates = np.where(stalled, can_decay * state.rates / 5, state.rates)
                state = replace(state, rates=rates)
                stopping.no_improvement_count[stalled] = 0
        if model.tol is not None and state.epoch_count == model.max_iter:
            epochs.warn_unconverged(model)
        return state

    def build_estimator(self, state: Any) -> Any:
        y = np.zeros(1) if state.classes is None else state.classes
        dummy_batch = state.example.take(np.zeros(len(y), np.intp))
        serial = {} if state.classes is None else {"n_jobs": None}
        overrides = {"max_iter": 1, "early_stopping": False, "verbose": 0, **serial}
        fitted = self.fit_witness(dummy_batch, y, **overrides)
        fitted.n_iter_, fitted.t_ = max(state.epoch_count, 1), state.seen_rows + 1.0

        def to_attributes(weights: LinearWeights) -> tuple[Array, Array]:
            coef = weights.coef.reshape(fitted.coef_.shape).copy()
            return coef, weights.intercept.astype(fitted.intercept_.dtype)

        fitted.coef_, fitted.intercept_ = to_attributes(state.current)
        if state.average:
            fitted._standard_coef, fitted._standard_intercept = fitted.coef_, fitted.intercept_
            fitted._average_coef, fitted._average_intercept = to_attributes(state.average)
            if fitted.average <= state.seen_rows:
                fitted.coef_, fitted.intercept_ = to_attributes(state.average)
        return fitted

    def _train_batch(self, state: Any, batch: Batch) -> Any:
        rule, dtype = UpdateRule(self.estimator), state.current.coef.dtype
        X, y = epochs.to_finite_matrix(batch.X, dtype), state.get_targets(batch)
        weights = np.ones(len(y), dtype) if batch.weights is None else batch.weights.astype(dtype)
        if self.estimator.shuffle:
            order = epochs.draw_permutation(len(y), state.seed, state.seen_rows)
            X, y = epochs.reorder_rows(X, order), y[order]
            weights = weights if batch.weights is None else weights[order]
        chunks = list(gen_batches(len(y), state.stride or len(y)))
        parts = [X[chunk] for chunk in chunks] if len(chunks) > 1 else [X]
        # Copy, because a state that is loaded from the store is read-only.
        current, average = state.current.copy(), state.average and state.average.copy()
        state = replace(state, current=current, average=average, objective=state.objective.copy())

        def solve(problem: int) -> None:
            if state.classes is None:
                targets = y.astype(dtype)
            else:
                signs = np.full(len(state.classes), rule.negative_label, dtype)
                signs[state.positives[problem]] = 1
                targets = signs.take(y)
            for chunk, part in zip(chunks, parts, strict=True):
                if state.stride:
                    parameters = current.coef[problem], current.intercept[problem]
                    objective = rule.compute_objective(part, targets[chunk], *parameters)
                    state.objective[problem] += objective
                rows = part, targets[chunk], weights[chunk]
                rule.update_weights(state, problem, rows, chunk.start)

        run_in_threads(solve, np.flatnonzero(state.rates).tolist(), len(y))
        has_weight = state.has_weight or bool(weights.any())
        return replace(state, step_count=state.step_count + len(y), has_weight=has_weight)

    def _score_epoch(self, state: _State, row_count: int) -> FitGenerator[Array | float]:
        """Return each problem's score for the last epoch. Higher is better."""
        validation = ValidationSplit.from_estimator(self.estimator, state.seed)
        if not validation.fraction:
            return -state.objective / row_count
        if state.classes is None:
            return (yield from validation.compute_r2(partial(_predict_scores, state)))
        return (yield from validation.compute_accuracy(partial(_match_labels, state)))


def _predict_scores(state: Any, batch: Batch) -> tuple[Array, Array]:
    scores = features.multiply(batch.X, state.current.coef.T) + state.current.intercept
    return state.get_targets(batch)[:, None], scores


def _match_labels(state: _State, batch: Batch) -> Array:
    codes, scores = _predict_scores(state, batch)
    return np.asarray((codes == state.positives) == (scores > 0))
