"""The operator for MiniBatchKMeans."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.cluster import MiniBatchKMeans
from sklearn.utils import gen_batches

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common import epochs
from foldwise.monoids.common.targets import get_weights, require_weight
from foldwise.monoids.compat.sklearn import compute_labels_inertia, run_minibatch_step
from foldwise.monoids.fallback import SequentialOperator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, EpochRequest, FitGenerator
from foldwise.monoids.summaries.counts import Sum


@dataclass
class _State:
    """Training state. The stopping rule applies only once `row_count` is known."""

    seed: int
    model: Any = None
    pending: Batch | None = None
    row_count: int | None = None
    seen_rows: int = 0
    #: The total weight of this epoch, and the mean weight of a row. Weights are divided by that
    #: mean, because scikit-learn's cluster counts are in rows.
    weight: float = 0.0
    mean_weight: float = 1.0
    converged: bool = False


@register(MiniBatchKMeans)
class MiniBatchKMeansOperator(SequentialOperator):
    """Each epoch takes one pass over a shuffle of the data. The centers are initialized from the
    first `init_size` rows of that shuffle, whose variance also scales `tol`. With `compute_labels`,
    one more pass gives the exact `inertia_`. The model has no `labels_`; use `predict`.
    """

    convergent = False
    is_rowwise = True

    def create_state(self, classes: Array | None, counts: Array | None) -> Any:
        self.estimator._validate_params()
        return _State(epochs.draw_seed(self.estimator))

    def update_state(self, state: Any, batch: Batch) -> Any:
        state.seen_rows += len(batch)
        state.weight += float(get_weights(batch).sum())
        if state.converged:
            return state
        order = epochs.draw_permutation(len(batch), state.seed, state.seen_rows)
        order = order if batch.weights is None else order[batch.weights[order] > 0]
        size = self.estimator.batch_size if state.model else self._init_size
        shuffled = replace(batch, y=None).take(order)
        ready, state.pending = epochs.split_minibatches(state.pending, shuffled, size)
        if len(ready):
            self._train(state, ready)
        return state

    def run_epochs(self, state: Any, row_count: int) -> FitGenerator[Any]:
        state.row_count = row_count
        for _ in range(self.estimator.max_iter):
            state.weight = 0.0
            state = yield EpochRequest(state, self.update_state, shuffled=True)
            self._finish_epoch(state)
            if state.converged:
                break
        model = state.model
        model.n_iter_ = min(-(-model.n_steps_ * model._batch_size // row_count), model.max_iter)
        if model.compute_labels:
            request = AggregateRequest(_compute_inertia, {"centers": model.cluster_centers_})
            model.inertia_ = (yield request).value
        return state

    def build_estimator(self, state: Any) -> Any:
        state = copy.deepcopy(state)
        if state.row_count is None:  # partial-transform regime: no epoch has finished
            self._finish_epoch(state)
        return state.model

    @property
    def _init_size(self) -> int:
        model = self.estimator
        size = model.init_size or 3 * model.batch_size
        return int(size if size >= model.n_clusters else 3 * model.n_clusters)

    def _finish_epoch(self, state: _State) -> None:
        if state.pending and not state.converged:
            self._train(state, state.pending)
        require_weight(state.weight)
        state.pending = None
        state.model.inertia_ = state.model._ewa_inertia * state.weight  # an estimate

    def _initialize_model(self, batch: Batch) -> Any:
        """Run scikit-learn's selection among `n_init` initializations, and its first step."""
        overrides = {"max_iter": 1, "batch_size": len(batch), "init_size": len(batch), "verbose": 0}
        model = clone(self.estimator).set_params(**overrides, compute_labels=True)
        model.fit(batch.native()[0], sample_weight=batch.weights)
        del model.labels_
        model.set_params(**self.estimator.get_params())
        model._batch_size = min(model.batch_size, len(batch))
        return model

    def _train(self, state: _State, batch: Batch) -> None:
        if state.model is None:
            first = batch.take(slice(self._init_size))
            state.model = self._initialize_model(first)
            state.mean_weight = float(get_weights(first).mean())
        model = state.model
        X, weights = _get_rows_and_weights(batch, model.cluster_centers_.dtype)
        weights /= state.mean_weight
        rng = np.random.RandomState([state.seed, model.n_steps_])
        for chunk in gen_batches(len(batch), model.batch_size):
            previous, model.cluster_centers_ = model.cluster_centers_, model.cluster_centers_.copy()
            clusters = previous, model.cluster_centers_, model._counts
            reassignment = model._random_reassign(), model.reassignment_ratio
            inertia = run_minibatch_step(X[chunk], weights[chunk], *clusters, rng, *reassignment)
            mean = inertia / weights[chunk].sum()
            shift = np.sum((model.cluster_centers_ - previous) ** 2)
            row_count = state.row_count or state.seen_rows
            max_steps = model.max_iter * row_count // model._batch_size
            should_stop = model._mini_batch_convergence(
                model.n_steps_, max_steps, row_count, shift, mean * model._batch_size
            )
            model.n_steps_ += 1
            if should_stop and state.row_count:
                state.converged = True
                return


def _get_rows_and_weights(batch: Batch, dtype: Any) -> tuple[Any, Array]:
    return epochs.to_finite_matrix(batch.X, dtype), get_weights(batch).astype(dtype)


def _compute_inertia(batch: Batch, centers: Array) -> Sum:
    X, weights = _get_rows_and_weights(batch, centers.dtype)
    return Sum(float(compute_labels_inertia(X, weights, centers)[1]))
