"""Transformers whose output is a matrix product."""

from functools import partial
from typing import Any

import numpy as np

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.operator import Kernel, Operator


class ProjectionOperator(Operator):
    """A step that computes `X @ matrix - shift` without concatenating the blocks of `X`."""

    def get_projection(self, fitted: Any) -> tuple[Array, Array | float] | None:
        """Return the matrix and the shift, or None if `fitted` is not such a projection."""
        raise NotImplementedError

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        projection = self.get_projection(fitted) if method == "transform" else None
        return projection and partial(self._project, fitted, *projection)

    def _project(self, fitted: Any, matrix: Array, shift: Array | float, batch: Batch) -> Array:
        with np.errstate(invalid="ignore"):
            output = features.multiply(batch.X, matrix)
            output -= shift
            if not np.isfinite(output.sum()):  # raise scikit-learn's error
                self.apply_estimator(fitted, "transform", batch)
        return output
