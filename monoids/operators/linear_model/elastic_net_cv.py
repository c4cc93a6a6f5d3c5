"""The operator for LassoCV and ElasticNetCV."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import ElasticNet, ElasticNetCV, LassoCV

from foldwise.backends.columnar.batch import Batch, stack
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.gram_fallback import estimate_gram_memory
from foldwise.monoids.common.synthetic_rows import request_regression_gram, synthesize_rows
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.meta import MetaOperator
from foldwise.monoids.nested import StepInput
from foldwise.monoids.operator import FitContext
from foldwise.monoids.operators.linear_model.linear import LinearModelOperator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import request_summary

_SOLVER_PARAMETERS = ("fit_intercept", "max_iter", "positive", "random_state", "selection", "tol")


@register(LassoCV, ElasticNetCV)
class ElasticNetCVOperator(LinearModelOperator, MetaOperator):
    """One pass computes a Gram matrix per fold, from which scikit-learn's solver computes the paths.
    If those matrices exceed the budget, it is fitted in memory.
    """

    is_rowwise = True
    convergent = False
    min_passes = max_passes = 2

    def list_parts(self) -> Sequence[Any]:
        return ()

    def find_obstacle(self, context: FitContext) -> str:
        if estimate_gram_memory(context.width, 3) > context.memory_limit:
            return f"the Gram matrices of {context.width:,} columns exceed the budget"
        return super().find_obstacle(context)

    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        everything = np.arange(len(context.example))
        fitted = self.fit_witness(
            context.example, cv=[(everything, everything)], max_iter=1, verbose=0
        )
        folds, request = rows.split(fitted.cv, False), request_regression_gram(context)
        inputs = [*folds.training, *folds.test, folds.all_rows]
        *grams, total = rows.run_together((item, request_summary(request)) for item in inputs)
        all_rows = synthesize_rows(total, context)
        ratios = np.atleast_1d(getattr(fitted, "l1_ratio", 1.0))
        grids = np.array([_list_alphas(fitted, all_rows, ratio) for ratio in ratios])
        errors = np.empty((*grids.shape, len(folds.test)))
        for holdout in range(len(folds.test)):
            training, test = (
                synthesize_rows(g, context) for g in grams[holdout :: len(folds.test)]
            )
            for index, ratio in enumerate(ratios):
                errors[index, :, holdout] = _compute_errors(
                    fitted, training, test, ratio, grids[index]
                )
        best = np.unravel_index(errors.mean(axis=2).argmin(), grids.shape)
        fitted.mse_path_, fitted.alpha_ = np.squeeze(errors), grids[best]
        has_grid_per_ratio = isinstance(fitted.alphas, Integral) and len(ratios) > 1
        fitted.alphas_ = grids if has_grid_per_ratio else grids[0]
        if hasattr(fitted, "l1_ratio"):
            fitted.l1_ratio_ = ratios[best[0]]
        model = ElasticNet(fitted.alpha_, l1_ratio=ratios[best[0]], **_get_solver_options(fitted))
        model.fit(*all_rows.native(), sample_weight=all_rows.weights)
        for name in ("coef_", "intercept_", "dual_gap_", "n_iter_"):
            setattr(fitted, name, getattr(model, name))
        return fitted


def _get_solver_options(fitted: Any) -> dict[str, Any]:
    return {name: getattr(clone(fitted), name) for name in _SOLVER_PARAMETERS}


def _list_alphas(fitted: Any, rows: Batch, l1_ratio: float) -> Array:
    if not isinstance(fitted.alphas, Integral):
        return np.flip(np.sort(np.asarray(fitted.alphas)))
    options = {name: getattr(fitted, name) for name in ("eps", "fit_intercept", "positive")}
    X, y = map(np.asarray, rows.native())
    options |= {"l1_ratio": l1_ratio, "n_alphas": fitted.alphas, "sample_weight": rows.weights}
    return np.asarray(compat.compute_alpha_grid(X, y, **options))


def _compute_errors(
    fitted: Any, training: Batch, test: Batch, l1_ratio: float, alphas: Array
) -> Array:
    """Return the mean squared error on `test` for each of `alphas`."""
    rows = stack([training, test])
    split = np.split(np.arange(len(rows)), [len(training)])
    model = ElasticNetCV(
        l1_ratio=l1_ratio, alphas=alphas, cv=[split], **_get_solver_options(fitted)
    )
    return np.asarray(model.fit(*rows.native(), sample_weight=rows.weights).mse_path_)
