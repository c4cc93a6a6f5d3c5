"""Classifiers that predict from each class's log-likelihood."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, DictionaryColumn
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.monoids.operator import Kernel, Operator

type LikelihoodFunction = Callable[[Features], Array]


class GenerativeOperator(Operator):
    convergent = True

    def make_likelihood_function(self, fitted: Any) -> LikelihoodFunction | None:
        """Return a function that computes one log-likelihood column per class, or None.

        A batch with a non-finite result is passed to the estimator's method instead.
        """
        raise NotImplementedError

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        is_supported = method in ("predict", "predict_proba")
        function = self.make_likelihood_function(fitted) if is_supported else None
        return function and partial(self._predict, fitted, method, function)

    def _predict(
        self, fitted: Any, method: str, likelihoods: LikelihoodFunction, batch: Batch
    ) -> Features:
        with np.errstate(all="ignore"):
            scores = likelihoods(batch.X)
        if not np.isfinite(scores).all():
            return self.apply_estimator(fitted, method, batch)
        if method == "predict_proba":
            return np.asarray(special.softmax(scores, axis=1))
        codes = features.compute_row_argmax(scores)
        labels = DictionaryColumn(codes, pa.array(fitted.classes_), "object")
        return Table((labels,), (None,), len(batch))
