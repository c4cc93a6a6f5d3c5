"""The operator for TransformedTargetRegressor."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyRegressor

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.masking import mask_batch
from foldwise.monoids.meta import MetaOperator, copy_input_attributes, replace_target
from foldwise.monoids.nested import FittedPart, StepInput
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import register


@register(TransformedTargetRegressor)
class TransformedTargetOperator(MetaOperator):
    """The transformer is trained on the target as a step is on its input."""

    def list_parts(self) -> Sequence[Any]:
        return [self.estimator._get_regressor()]

    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        fitted = self.fit_witness(context.example, regressor=DummyRegressor())
        unweighted = rows.map_metadata(partial(mask_batch, fields=("weights",)))
        [transformer] = unweighted.transform(_get_target_matrix).fit(fitted.transformer_)
        fitted.transformer_ = transformer.estimator
        if fitted.check_inverse:
            _check_inverse(fitted.transformer_, _get_target_matrix(context.example))
        transformed = rows.map_metadata(partial(_transform_target, transformer))
        fitted.regressor_ = transformed.fit(*self.list_parts())[0].estimator
        vars(fitted).pop("feature_names_in_", None)
        copy_input_attributes(fitted.regressor_, fitted)
        return fitted


def _get_target_matrix(batch: Batch) -> Array:
    features.check_numeric(batch.target)
    values = np.asarray(batch.target.to_native()).reshape(batch.target.shape)
    return values.astype(np.float64) if values.dtype == object else values


def _transform_target(transformer: FittedPart, batch: Batch) -> Batch:
    output = transformer.apply("transform", replace(batch, X=_get_target_matrix(batch)))
    values = features.to_numeric_matrix(output)
    is_single = batch.target.form == "series" and values.shape[1] == 1
    return replace_target(batch, values[:, 0] if is_single else values)


def _check_inverse(transformer: Any, values: Array) -> None:
    if not np.allclose(values, transformer.inverse_transform(transformer.transform(values))):
        warnings.warn(
            "The target's transformation and its inverse are not strictly inverse of each other. "
            "Correct them, or set check_inverse=False.",
            stacklevel=1,
        )
