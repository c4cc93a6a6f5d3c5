"""The operator for multilayer perceptrons that train on minibatches."""

import copy
import math
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.utils import assert_all_finite, check_random_state, gen_batches

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import BudgetError
from foldwise.backends.runtime.sizes import format_size
from foldwise.monoids.common import epochs
from foldwise.monoids.common.epochs import EarlyStopping, ValidationSplit
from foldwise.monoids.common.slicing import limit_working_memory
from foldwise.monoids.common.targets import encode_labels
from foldwise.monoids.compat.sklearn import AdamOptimizer, SGDOptimizer
from foldwise.monoids.fallback import SequentialOperator
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import register
from foldwise.monoids.requests import EpochRequest, FitGenerator

_AUTO_BATCH_SIZE = 200
# The weights and Adam's two moments, in the state, its checkpoint and the epoch's initial copy,
# plus the gradients.
_WEIGHT_COPIES = 12


@dataclass
class _State:
    """Training state. `loss` and `epoch_rows` accumulate over the current epoch."""

    classes: Array | None
    seed: int
    model: Any = None
    pending: Batch | None = None
    seen_rows: int = 0
    loss: float = 0.0
    epoch_rows: int = 0


@register(MLPClassifier, MLPRegressor)
class MLPOperator(SequentialOperator):
    """Each epoch takes one pass. Without `shuffle` and `early_stopping`, the weights and `n_iter_`
    equal scikit-learn's. `early_stopping` draws unstratified validation rows and scores them in a
    second pass per epoch. With `solver="lbfgs"`, it is fitted in memory.
    """

    is_rowwise = True
    is_memory_bounded = False
    can_refuse_rows = True

    def check_memory(self, context: FitContext, row_count: int) -> None:
        layer_sizes = [context.width, *np.ravel(self.estimator.hidden_layer_sizes).tolist(), 1]
        weight_count = sum(map(math.prod, pairwise(layer_sizes)))
        if (size := _WEIGHT_COPIES * 8 * weight_count * context.model_count) > context.memory_limit:
            raise BudgetError(
                f"its {weight_count:,} weights take about {format_size(size)} to fit, and "
                f"{format_size(context.memory_limit)} is left. Raise memory=, or reduce "
                f"hidden_layer_sizes={self.estimator.hidden_layer_sizes}."
            )

    def create_state(self, classes: Array | None, counts: Array | None) -> Any:
        self.estimator._validate_params()
        return _State(classes, epochs.draw_seed(self.estimator))

    def update_state(self, state: Any, batch: Batch) -> Any:
        model = self.estimator
        state.model = state.model or self._initialize_model(state.classes, batch)
        state.seen_rows += len(batch)
        batch = ValidationSplit.from_estimator(model, state.seed).select_training_rows(batch)
        if model.shuffle:
            batch = batch.take(epochs.draw_permutation(len(batch), state.seed, state.seen_rows))
        ready, state.pending = epochs.split_minibatches(state.pending, batch, self._batch_size)
        self._train(state, ready)
        return state

    def run_epochs(self, state: Any, row_count: int) -> FitGenerator[Any]:
        stopping, best = EarlyStopping(self.estimator.tol), None
        for _ in range(self.estimator.max_iter):
            state = yield EpochRequest(state, self.update_state, self.estimator.shuffle)
            self._finish_epoch(state)
            model = state.model
            if model.early_stopping:
                validation = ValidationSplit.from_estimator(model, state.seed)
                score = yield from self._score_validation(model, validation)
                model.validation_scores_.append(score)
                if score > model.best_validation_score_:
                    model.best_validation_score_ = score
                    best = copy.deepcopy((model.coefs_, model.intercepts_))
            stopping.record_scores(score if model.early_stopping else -model.loss_)
            if stopping.no_improvement_count[0] > model.n_iter_no_change:
                if model._optimizer.trigger_stopping("", verbose=False):
                    break
                stopping.no_improvement_count[0] = 0
        else:
            epochs.warn_unconverged(model)
        if best:
            model.coefs_, model.intercepts_ = best
        return state

    def build_estimator(self, state: Any) -> Any:
        state = copy.deepcopy(state)
        if state.epoch_rows or state.pending:
            self._finish_epoch(state)
        return state.model

    def estimate_working_width(self, fitted: Any) -> int:
        """Return the size of the largest layer, whose activations dominate a prediction."""
        return max(map(len, fitted.intercepts_))

    @property
    def _batch_size(self) -> int:
        size = self.estimator.batch_size
        return _AUTO_BATCH_SIZE if size == "auto" else int(size)

    def _initialize_model(self, classes: Array | None, batch: Batch) -> Any:
        """Return the network as scikit-learn's `fit` initializes it before the first update."""
        output_count = len(batch.target.columns)
        has_labels = classes is not None and output_count == 1
        y: Any = classes if has_labels else np.eye(2, output_count, dtype=int)
        dummy_batch = Batch(batch.X, batch.row_ids).take(np.zeros(len(y), np.intp))
        model = self.fit_witness(dummy_batch, y, max_iter=1, early_stopping=False, verbose=False)
        units = [len(model.coefs_[0]), *map(len, model.intercepts_)]
        model._random_state = check_random_state(copy.deepcopy(self.estimator.random_state))
        model._initialize(np.empty((0, units[-1])), units, model.coefs_[0].dtype)
        arguments = model.coefs_ + model.intercepts_, model.learning_rate_init
        if model.solver == "adam":
            model._optimizer = AdamOptimizer(*arguments, model.beta_1, model.beta_2, model.epsilon)
        else:
            schedule = model.learning_rate, model.momentum, model.nesterovs_momentum, model.power_t
            model._optimizer = SGDOptimizer(*arguments, *schedule)
        return model

    def _train(self, state: _State, batch: Batch) -> None:
        if not len(batch):
            return
        model = state.model
        X, y = epochs.to_finite_matrix(batch.X, model.coefs_[0].dtype), _get_targets(model, batch)
        weights = None if batch.weights is None else batch.weights.astype(X.dtype)
        parameters = model.coefs_ + model.intercepts_
        layer_count = len(model.coefs_)
        activations, deltas, gradients, bias_gradients = ([None] * layer_count for _ in range(4))
        for chunk in gen_batches(len(batch), self._batch_size):
            rows, row_weights = X[chunk], None if weights is None else weights[chunk]
            loss, *_ = model._backprop(
                rows, y[chunk], row_weights, [rows, *activations], deltas, gradients, bias_gradients
            )
            model._optimizer.update_params(parameters, gradients + bias_gradients)
            state.loss += loss * rows.shape[0]
        state.epoch_rows += len(batch)
        if not all(np.isfinite(array).all() for array in parameters):
            raise ValueError("The network's weights are no longer finite; scale its input.")

    def _finish_epoch(self, state: _State) -> None:
        if state.pending:
            self._train(state, state.pending)
        if not state.epoch_rows:
            fraction = self.estimator.validation_fraction
            raise ValueError(f"validation_fraction={fraction} leaves no training rows.")
        model = state.model
        model.n_iter_ += 1
        model.t_ += state.epoch_rows
        model.loss_ = state.loss / state.epoch_rows
        model.loss_curve_.append(model.loss_)
        if not model.early_stopping:
            model.best_loss_ = min(model.loss_curve_)
        model._optimizer.iteration_ends(model.t_)
        state.pending, state.loss, state.epoch_rows = None, 0.0, 0

    def _score_validation(self, model: Any, validation: ValidationSplit) -> FitGenerator[float]:
        if not is_classifier(model):
            return (yield from validation.compute_r2(partial(self._predict_targets, model)))
        accuracies = yield from validation.compute_accuracy(partial(self._match_labels, model))
        return float(accuracies[0])

    def _predict_targets(self, model: Any, batch: Batch) -> tuple[Array, Array]:
        """Return the true and the predicted targets, with one column per target."""
        predict = partial(self.apply_estimator, model, "predict")
        predicted = features.to_numpy(limit_working_memory(predict, self, model, batch)(batch))
        expected = features.to_numpy(batch.target)
        return expected.reshape(len(batch), -1), predicted.reshape(len(batch), -1)

    def _match_labels(self, model: Any, batch: Batch) -> Array:
        return np.asarray(np.equal(*self._predict_targets(model, batch)).all(axis=1, keepdims=True))


def _get_targets(model: Any, batch: Batch) -> Array:
    """Return the targets, with one column per output unit."""
    if not is_classifier(model):
        y: Array = features.to_numeric_matrix(batch.target)
        assert_all_finite(y, input_name="y")
        return y
    binarize = model._label_binarizer.transform
    if len(batch.target.columns) > 1:
        return np.asarray(binarize(batch.target.to_native()), bool)
    codes = encode_labels(batch, model.classes_)
    return np.asarray(binarize(model.classes_), bool)[codes]
