"""The operator for MultiOutputRegressor and MultiOutputClassifier."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.errors import DataError
from foldwise.monoids.meta import MetaOperator, copy_input_attributes, replace_target
from foldwise.monoids.nested import StepInput
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import register


@register(MultiOutputClassifier, MultiOutputRegressor)
class MultiOutputOperator(MetaOperator):
    """The target columns are trained one after another."""

    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        fitted, target = clone(self.estimator), context.example.target
        if target.form == "series":
            raise DataError("it takes several target columns; pass a list as target=.")
        inputs = (rows.map_metadata(partial(_select_target, i)) for i in range(target.shape[1]))
        fitted.estimators_ = [item.fit(fitted.estimator)[0].estimator for item in inputs]
        if is_classifier(fitted):
            fitted.classes_ = [estimator.classes_ for estimator in fitted.estimators_]
        copy_input_attributes(fitted.estimators_[0], fitted)
        return fitted


def _select_target(index: int, batch: Batch) -> Batch:
    """Numeric columns get one dtype, as in scikit-learn's array of all targets."""
    arrays = [column for column in batch.target.columns if isinstance(column, np.ndarray)]
    if len(arrays) == batch.target.shape[1]:
        return replace_target(batch, arrays[index].astype(np.result_type(*arrays), copy=False))
    return replace(batch, y=replace(batch.target.take_columns([index]), form="series"))
