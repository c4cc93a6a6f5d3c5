"""The operator for batched bagging: each batch is lifted to a model, and ensembles are merged."""

import copy
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.utils import column_or_1d

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.runtime.isolation import run_isolated
from foldwise.monoids.common.targets import encode_labels
from foldwise.monoids.estimators import bagging
from foldwise.monoids.estimators.bagging import Ensemble
from foldwise.monoids.fallback import MAX_IN_PROCESS_SIZE, SequentialOperator, get_class_counts
from foldwise.monoids.monoid import combine
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator


@register(bagging.BatchedBaggingClassifier, bagging.BatchedBaggingRegressor)
class BatchedBaggingOperator(SequentialOperator):
    """One pass shuffles the data, and another fits one model per batch, so the ensemble depends on
    the batch size. `max_size` limits the number of models, however many batches there are.
    """

    max_passes = 2
    is_rowwise = True

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return True

    def can_collect(self, context: FitContext, rows: int) -> bool:
        """Return False, because the estimator's `fit` would only split the rows into batches again."""
        return False

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        """Fit the models of the batches in parallel, since they are independent."""
        _, *labels = yield self.prefetch_requests
        classes = get_class_counts(labels[0])[0] if labels else None
        template = self._make_template(classes, context.example)
        # `ordered` gives a holdout's models full batches, like those of the final ensemble.
        options = {"template": template}
        [ensemble] = yield AggregateRequest(_fit_batch, options, ordered=True, shuffled=True)
        return self.build_estimator((None, template, ensemble))

    def create_state(self, classes: Array | None, counts: Array | None) -> Any:
        return classes, None, None

    def update_state(self, state: Any, batch: Batch) -> Any:
        classes, template, ensemble = state
        template = template or self._make_template(classes, batch)
        return classes, template, combine(ensemble, *_fit_batch(batch, template))

    def build_estimator(self, state: Any) -> Any:
        _, template, ensemble = state
        return copy.deepcopy(template).set_ensemble(ensemble)

    def _make_template(self, classes: Array | None, example: Batch) -> Any:
        y = np.zeros(1) if classes is None else classes.repeat(2)
        template = clone(self.estimator)
        X = features.take(example.X, np.zeros(len(y), np.intp))
        template.prepare_fit(features.to_native(X), y)
        return template


def _fit_batch(batch: Batch, template: Any) -> tuple[Ensemble | None]:
    """Return a 1-tuple, which distinguishes a batch of zero weight (no model) from no rows."""
    fit = partial(_fit_member, template)
    is_small = len(batch) * batch.X.shape[1] <= MAX_IN_PROCESS_SIZE
    return (fit(batch) if is_small else run_isolated(fit, batch),)


def _fit_member(template: Any, batch: Batch) -> Ensemble | None:
    if is_classifier(template) and len(batch.target.columns) == 1:
        y = encode_labels(batch, template.classes_)
    else:
        y = column_or_1d(batch.target.to_native())
    X = template.validate_input(features.to_native(batch.X))
    ensemble: Ensemble | None = template.fit_ensemble(X, y, batch.weights)
    return ensemble
