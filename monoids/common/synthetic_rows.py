"""A few weighted rows with the same Gram summary as the data, for a least-squares model's own `fit`."""

from dataclasses import replace

import numpy as np

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.table import Table
from foldwise.monoids.common.dummy_data import infer_float_dtype, make_dummy_batch
from foldwise.monoids.common.targets import require_weight
from foldwise.monoids.operator import FitContext
from foldwise.monoids.requests import AggregateRequest
from foldwise.monoids.summaries.gram import REGRESSION_GRAM, Gram, compute_regression_gram
from foldwise.monoids.summaries.spectrum import compute_square_root

_WEIGHTED_GRAM = AggregateRequest(compute_regression_gram, {"weighted": True})


def request_regression_gram(context: FitContext) -> AggregateRequest:
    return _WEIGHTED_GRAM if context.is_weighted else REGRESSION_GRAM


def synthesize_rows(gram: Gram, context: FitContext) -> Batch:
    """Return two rows per column of `gram`, whose last column is the target."""
    require_weight(gram.weight)
    size, root = len(gram.mean), compute_square_root(gram.scatter)
    offsets = np.pad(root, ((0, size - len(root)), (0, 0))) * np.sqrt(size / gram.weight)
    matrix = (gram.mean + np.vstack([offsets, -offsets])).astype(infer_float_dtype(context))
    y = Table((matrix[:, -1],), (None,), 2 * size, "series")
    weights = np.full(2 * size, gram.weight / (2 * size))
    return replace(make_dummy_batch(context, matrix[:, :-1]), y=y, weights=weights)
