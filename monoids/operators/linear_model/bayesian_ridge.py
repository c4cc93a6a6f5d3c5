"""The operator for BayesianRidge."""

from typing import Any

from sklearn.base import clone
from sklearn.linear_model import BayesianRidge

from foldwise.monoids.common.gram_fallback import estimate_gram_memory, fit_in_memory_or_raise
from foldwise.monoids.common.synthetic_rows import request_regression_gram, synthesize_rows
from foldwise.monoids.operator import AlgebraRole, FitContext
from foldwise.monoids.operators.linear_model.linear import LinearModelOperator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitGenerator


@register(BayesianRidge)
class BayesianRidgeOperator(LinearModelOperator):
    """scikit-learn's iteration runs on a few rows that have the Gram matrix of the data."""

    algebra: AlgebraRole = "gram"

    def estimate_summary_memory(self, width: int, classes: int = 1) -> int:
        return estimate_gram_memory(width, 2)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        self.fit_witness(context.example, max_iter=1, verbose=False)  # validates the input
        if (size := self.estimate_summary_memory(context.width)) > context.memory_limit:
            return (yield from fit_in_memory_or_raise(self.estimator, context, size))
        rows = synthesize_rows((yield request_regression_gram(context)), context)
        return clone(self.estimator).fit(*rows.native(), sample_weight=rows.weights)
