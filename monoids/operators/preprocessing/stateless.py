"""Operators for FunctionTransformer, Normalizer, Binarizer and PolynomialFeatures."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.preprocessing import Binarizer, FunctionTransformer, Normalizer, PolynomialFeatures

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.monoids.operator import Kernel, StatelessOperator
from foldwise.monoids.registry import register


@register(FunctionTransformer)
class FunctionTransformerOperator(StatelessOperator):
    """A row-wise function is applied batch by batch, and any other to all rows at once."""

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        function = estimator.func
        is_elementwise = isinstance(function, np.ufunc) and function.signature is None
        self.is_rowwise = function is None or (is_elementwise and not estimator.kw_args)

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        return (lambda batch: batch.X) if fitted.func is None and not fitted.validate else None


class _DenseOperator(StatelessOperator):
    """Base class with a kernel for dense float64 output that avoids scikit-learn's input copies."""

    def write_output(self, fitted: Any, inputs: list[Array], output: Array) -> None:
        """Write the transform of the columns `inputs` to `output`."""
        raise NotImplementedError

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        template = self.apply_estimator(fitted, method, example)
        is_dense = not features.is_sparse(template)
        if not (is_dense and features.to_table(template).columns[0].dtype == np.float64):
            return None
        return partial(self._transform, fitted, template.shape[1])

    def _transform(self, fitted: Any, width: int, batch: Batch) -> Features:
        inputs = list(features.iter_numeric_columns(batch.X))
        if not all(np.isfinite(values).all() for values in inputs):
            return self.apply_estimator(fitted, "transform", batch)  # raises scikit-learn's error
        output = np.empty((len(batch), width), order="F")
        self.write_output(fitted, inputs, output)
        return output


@register(Binarizer)
class BinarizerOperator(_DenseOperator):
    def write_output(self, fitted: Any, inputs: list[Array], output: Array) -> None:
        for values, column in zip(inputs, output.T, strict=True):
            np.greater(values, fitted.threshold, out=column)


@register(Normalizer)
class NormalizerOperator(_DenseOperator):
    def write_output(self, fitted: Any, inputs: list[Array], output: Array) -> None:
        magnitude = np.square if fitted.norm == "l2" else np.abs
        reduce = np.maximum if fitted.norm == "max" else np.add
        norms = np.zeros(len(output))
        for values in inputs:
            reduce(norms, magnitude(values), out=norms)
        norms = np.sqrt(norms) if fitted.norm == "l2" else norms
        norms[norms < 10 * np.finfo(np.float64).eps] = 1
        for values, column in zip(inputs, output.T, strict=True):
            np.divide(values, norms, out=column)


@register(PolynomialFeatures)
class PolynomialFeaturesOperator(_DenseOperator):
    def write_output(self, fitted: Any, inputs: list[Array], output: Array) -> None:
        # `powers_` would be a dense matrix with a row per output and a column per input.
        degrees = fitted._min_degree, fitted._max_degree
        flags = fitted.interaction_only, fitted.include_bias
        terms = fitted._combinations(len(inputs), *degrees, *flags)
        for term, column in zip(terms, output.T, strict=True):
            product: Any = inputs[term[-1]] if term else 1.0
            for index in term[-2::-1]:
                product = np.multiply(product, inputs[index], out=column)
            if product is not column:
                column[:] = product
