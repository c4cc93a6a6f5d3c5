"""Access to a batch's target and weights for operators and metrics."""

from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_class_weight

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.lookup import CategoryLookup
from foldwise.backends.errors import DataError


def encode_labels(batch: Batch, classes: Array) -> Array:
    """Return the index of each row's label in `classes`, or `UNKNOWN`."""
    return CategoryLookup(classes)(batch.labels).take(batch.labels.codes)


def get_weights(batch: Batch) -> Array:
    return np.ones(len(batch)) if batch.weights is None else batch.weights


def compute_class_weights(
    class_weight: Any, classes: Array, counts: Array
) -> dict[Any, float] | None:
    """Return the weight of each class for the `class_weight` parameter and the class `counts`."""
    if not class_weight:
        return None
    weights = compute_class_weight(class_weight, classes=classes, y=classes, sample_weight=counts)
    return dict(zip(classes.tolist(), weights.tolist(), strict=True))


def require_one_target(batch: Batch) -> None:
    if (count := batch.target.shape[1]) > 1:
        raise DataError(f"it takes one target column, but target= has {count}.")


def require_weight(totals: Array | float) -> None:
    """Raise DataError if `totals`, the weight of all rows, is zero. One batch's may be zero."""
    if not np.any(totals):
        raise DataError("all its rows have a weight of zero; it needs a non-zero one.")


def get_indicators(batch: Batch) -> Array:
    """Return a multilabel target, or raise `DataError` if it has values other than 0 and 1."""
    values: Array = features.to_numeric_matrix(batch.target)
    if not ((values == 0) | (values == 1)).all():
        raise DataError("with several target columns, each must hold only 0 and 1.")
    return values
