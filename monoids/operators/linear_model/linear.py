"""The base operator for linear models, which predicts without concatenating the input blocks."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special
from sklearn.base import is_classifier

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, DictionaryColumn
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.monoids.operator import Kernel, Operator


class LinearModelOperator(Operator):
    """Base class for models that predict from `X @ coef_.T + intercept_`."""

    convergent = True
    #: Whether `predict_proba` is the logistic function, or the softmax, of the scores.
    has_logistic_link = False

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        if method == "predict_proba" and self.has_logistic_link:
            scores = self.make_kernel(fitted, "decision_function", example)
            return scores and partial(_compute_probabilities, scores)
        is_linear = method in ("predict", "decision_function")
        if not (is_linear and isinstance(fitted.coef_, np.ndarray)):
            return None
        if fitted.coef_.dtype != np.float64:  # scikit-learn's rounding depends on the input dtype
            return None
        if method == "decision_function" or not is_classifier(fitted):
            return partial(self._compute_scores, fitted)
        if self.apply_estimator(fitted, method, example).shape[1] > 1:
            return None
        return partial(self._predict_labels, fitted, pa.array(fitted.classes_))

    def _compute_scores(self, fitted: Any, batch: Batch) -> Array:
        with np.errstate(invalid="ignore"):
            scores = features.multiply(batch.X, np.atleast_2d(fitted.coef_).T)
            scores += fitted.intercept_
            if not np.isfinite(scores.sum()):  # let scikit-learn raise its error
                self.apply_estimator(fitted, "predict", batch)
        return scores

    def _predict_labels(self, fitted: Any, classes: pa.Array, batch: Batch) -> Features:
        scores = self._compute_scores(fitted, batch)
        codes = scores[:, 0] > 0 if scores.shape[1] == 1 else features.compute_row_argmax(scores)
        labels = DictionaryColumn(codes.astype(np.int32), classes, "object")
        return Table((labels,), (None,), len(batch))


def _compute_probabilities(compute_scores: Kernel, batch: Batch) -> Array:
    if (scores := compute_scores(batch)).shape[1] > 1:
        return np.asarray(special.softmax(scores, axis=1))
    positive = special.expit(scores)
    return np.hstack([1 - positive, positive])
