"""Dummy batches and input checks for fits that a few real rows would not satisfy."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.table import Table
from foldwise.monoids.common.targets import require_one_target
from foldwise.monoids.operator import FitContext, suppress_warnings


def infer_float_dtype(context: FitContext, accept_sparse: bool = True) -> Any:
    """Return the dtype in which scikit-learn would compute. Raise if the input is not numeric."""
    if isinstance(X := context.example.X, Table):
        features.check_numeric(X)
    options = {"accept_sparse": accept_sparse, "ensure_all_finite": False}
    return check_array(features.to_native(X), dtype=[np.float64, np.float32], **options).dtype


def make_dummy_batch(context: FitContext, matrix: Array) -> Batch:
    """Return a batch of the rows of `matrix`, with the column names of the step's input."""
    X, table = context.example.X, Table.from_array(matrix)
    if isinstance(X, Table) and X.form == "frame":
        table = replace(table, names=X.names, form="frame")
    return Batch(table, np.arange(len(matrix)))


def require_classes(context: FitContext) -> None:
    """Raise unless the target is one column of classes, before each value gets a summary."""
    require_one_target(context.example)
    with suppress_warnings():
        check_classification_targets(context.example.target.to_native())
