"""The operator for OneVsRestClassifier."""

import warnings
from functools import partial
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier
from sklearn.multiclass import OneVsRestClassifier

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.targets import encode_labels, get_indicators
from foldwise.monoids.meta import MetaOperator, copy_input_attributes, learn_classes, replace_target
from foldwise.monoids.nested import StepInput
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest
from foldwise.monoids.summaries.min_max import MinMax


@register(OneVsRestClassifier)
class OneVsRestOperator(MetaOperator):
    """The classes, or the columns of a multilabel target, are trained one after another."""

    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        if context.example.target.shape[1] > 1:
            bounds = rows.aggregate(AggregateRequest(_compute_label_bounds, view="source"))
            y, classes = np.array([bounds.low, bounds.high], np.int64), None
        else:
            y = classes = learn_classes(rows, context)[0]
        # scikit-learn gives a label that never varies its constant predictor.
        fitted = self.fit_witness(context.repeat_example(len(y)), y, estimator=DummyClassifier())
        for index, dummy in enumerate(fitted.estimators_):
            if isinstance(dummy, DummyClassifier):
                binary = rows.map_metadata(partial(_binarize_target, classes, index))
                fitted.estimators_[index] = binary.fit(fitted.estimator)[0].estimator
            else:
                label = fitted.classes_[index]
                warnings.warn(f"The label {label} is equal in all training rows.", stacklevel=1)
        copy_input_attributes(fitted.estimators_[0], fitted)
        return fitted


def _compute_label_bounds(batch: Batch) -> MinMax:
    return MinMax.from_features(get_indicators(batch))


def _binarize_target(classes: Array | None, index: int, batch: Batch) -> Batch:
    if classes is None:
        [values] = features.iter_numeric_columns(batch.target.take_columns([index]))
    else:
        values = encode_labels(batch, classes) == index + (len(classes) == 2)
    return replace_target(batch, values.astype(np.int64))
