"""Operators for SelectFromModel and RFE, which select columns by a model's importances."""

import warnings
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.utils.validation import validate_data

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.features import Features
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.meta import MetaOperator
from foldwise.monoids.nested import StepInput
from foldwise.monoids.operator import FitContext, Kernel
from foldwise.monoids.operators.feature_selection.univariate import SelectorOperator
from foldwise.monoids.registry import register
from foldwise.monoids.rowwise import has_custom_code


@register(SelectFromModel)
class SelectFromModelOperator(SelectorOperator, MetaOperator):
    """With `prefit` or a function for `max_features`, it is fitted in memory."""

    is_rowwise = True

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        is_supported = not (estimator.prefit or callable(estimator.max_features))
        return is_supported and super().accepts(estimator)

    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        fitted = clone(self.estimator)
        fitted._check_max_features(None)
        fitted.estimator_ = rows.fit(fitted.estimator)[0].estimator
        compat.check_feature_names(fitted, features.to_native(context.example.X), reset=True)
        return fitted


@register(RFE)
class RFEOperator(SelectorOperator, MetaOperator):
    """Each round of elimination is one fit of the estimator."""

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.is_rowwise = not has_custom_code(estimator)

    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        fitted, width = clone(self.estimator), context.width
        if width < 2:
            raise DataError(f"it needs at least 2 columns to select from, and has {width}.")
        validate_data(fitted, features.to_native(context.example.X), skip_check_array=True)
        count, step = _count_selected(fitted.n_features_to_select, width), fitted.step
        step = int(max(step * width, 1) if step < 1 else step)
        fitted.ranking_ = np.ones(width, int)
        while True:
            fitted.support_ = fitted.ranking_ == 1
            indices = np.flatnonzero(fitted.support_)
            [part] = rows.transform(partial(_take_columns, indices)).fit(fitted.estimator)
            if len(indices) <= count:
                fitted.estimator_, fitted.n_features_ = part.estimator, fitted.support_.sum()
                return fitted
            scores = compat.get_feature_importances(
                part.estimator, fitted.importance_getter, "square"
            )
            weakest = np.ravel(np.argsort(scores, kind="stable"))[: min(step, len(indices) - count)]
            fitted.support_[indices[weakest]] = False
            fitted.ranking_ += ~fitted.support_

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        return super().make_kernel(fitted, method, example) if method == "transform" else None


def _count_selected(requested: Any, width: int) -> int:
    if not isinstance(requested, Integral):
        return int(width * (requested or 0.5))
    if int(requested) > width:
        message = f"n_features_to_select={requested} exceeds the {width} columns, so all are kept."
        warnings.warn(message, stacklevel=1)
    return int(requested)


def _take_columns(indices: Array, batch: Batch) -> Features:
    X = features.take_columns(batch.X, indices)
    if isinstance(X, Table) and X.form == "array":
        return replace(X, names=tuple(range(len(indices))))
    return X
