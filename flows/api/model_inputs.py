"""Inference of a fitted model's input column types from the state of its steps."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import get_tags

from foldwise.monoids.estimators.project import Project
from foldwise.storage.sources.inference.column_spec import UNKNOWN_DTYPE, ColumnSpec

# For each column at some step: the model's input column whose values it still holds, or None.
type Origins = Sequence[str | None]

UNKNOWN = ColumnSpec(UNKNOWN_DTYPE, "other")
_NUMBER = ColumnSpec("int64", "number")  # widened to float64 by the values
# Attributes that hold the estimator to which a model passes its input unchanged.
_DELEGATES = ("best_estimator_", "regressor_")


def infer_input_specs(model: Any, names: Sequence[str]) -> dict[str, ColumnSpec]:
    """Return the specification of each column in `names` that a step of `model` consumes."""
    tracer = _InputTracer()
    tracer.trace(model, names)
    return tracer.specs


def infer_label_spec(values: Iterable[Any]) -> ColumnSpec:
    """Return the specification of a column whose distinct values are `values`."""
    objects = np.array(list(values), dtype=object)
    missing_mask = pd.isna(objects)
    is_none = {value is None for value in objects[missing_mask]}
    null: Any = "" if len(is_none) > 1 else "None" if True in is_none else "NaN"
    match pd.api.types.infer_dtype(objects[~missing_mask]):
        case "string":
            labels = tuple(map(str, objects[~missing_mask]))
            return ColumnSpec("object", "text", labels=labels, null=null)
        case "boolean":
            return ColumnSpec("object", "bool", null=null)
        case "integer" | "floating" | "mixed-integer-float":
            return _NUMBER
    return UNKNOWN


class _InputTracer:
    """Follows each input column to the first steps that interpret its values."""

    def __init__(self) -> None:
        self.specs: dict[str, ColumnSpec] = {}

    def trace(self, step: Any, origins: Origins) -> Origins:
        """Record the input types of `step`. Return the origins of its outputs, or () if there are none."""
        if step == "drop" or not any(origin is not None for origin in origins):
            return ()
        if step in (None, "passthrough") or (type(step) is FunctionTransformer and not step.func):
            return origins
        if isinstance(step, Pipeline):
            for _, inner in step.steps:
                origins = self.trace(inner, origins)
            return origins
        if getattr(step, "n_features_in_", len(origins)) != len(origins):
            return self._record(origins, UNKNOWN)
        if isinstance(step, ColumnTransformer):
            return self._trace_branches(step, origins)
        if isinstance(step, FeatureUnion):
            for _, inner in step.transformer_list:
                self._record(self.trace(inner, origins), UNKNOWN)
            return ()
        for attribute in _DELEGATES:
            if (delegate := getattr(step, attribute, None)) is not None:
                return self.trace(delegate, origins)
        return self._trace_estimator(step, origins)

    def _trace_branches(self, step: ColumnTransformer, origins: Origins) -> Origins:
        width = max((span.stop for span in step.output_indices_.values()), default=0)
        outputs: list[str | None] = [None] * width
        for name, inner, _ in step.transformers_:
            indices = step._transformer_to_input_indices[name]
            if branch_origins := self.trace(inner, [origins[index] for index in indices]):
                outputs[step.output_indices_[name]] = branch_origins
        return outputs

    def _trace_estimator(self, step: Any, origins: Origins) -> Origins:
        library = _get_library(step)
        if library == "sklearn" and hasattr(step, "categories_"):
            for origin, categories in zip(origins, step.categories_, strict=True):
                self._record([origin], infer_label_spec(categories))
            return ()
        if library == "category_encoders":
            return self._trace_category_encoder(step, origins)
        if _requires_numbers(step):
            self._record(origins, _NUMBER)
            # Trees with categorical features encode them in an internal ColumnTransformer.
            self.trace(getattr(step, "_preprocessor", None), origins)
            return ()
        is_nan_imputer = isinstance(step, SimpleImputer) and isinstance(step.missing_values, float)
        if is_nan_imputer or isinstance(step, Project):
            return _match_outputs(step, origins)
        return self._record(origins, UNKNOWN)

    def _trace_category_encoder(self, step: Any, origins: Origins) -> Origins:
        ordinal = getattr(step, "ordinal_encoder", None) or step
        entries = getattr(ordinal, "category_mapping", None) or ()
        mappings = {entry["col"]: pd.Series(entry["mapping"]) for entry in entries}
        if type(step).__name__ in ("CatBoostEncoder", "LeaveOneOutEncoder"):
            mappings = step.mapping
        remaining = list(origins)
        for index, name in enumerate(step.feature_names_in_):
            if name in step.cols:
                values = mappings[name].index if name in mappings else ()
                self._record([origins[index]], infer_label_spec(values))
                remaining[index] = None
        return _match_outputs(step, remaining)

    def _record(self, origins: Origins, spec: ColumnSpec) -> Origins:
        for origin in origins:
            if origin is not None and (spec is not UNKNOWN or origin not in self.specs):
                self.specs[origin] = spec
        return ()


def _match_outputs(step: Any, origins: Origins) -> Origins:
    """Return the origins of the outputs of a step that keeps the names of its inputs."""
    default_names = (f"x{index}" for index in range(len(origins)))
    names = map(str, getattr(step, "feature_names_in_", default_names))
    by_name = dict(zip(names, origins, strict=True))
    return [by_name.get(str(name)) for name in step.get_feature_names_out()]


def _requires_numbers(step: Any) -> bool:
    """Return whether `step` converts its input to numbers, or fails if it cannot."""
    if isinstance(step, SimpleImputer):
        return bool(step.statistics_.dtype != object)
    library = _get_library(step)
    if library == "lightgbm":
        return not step.booster_.pandas_categorical
    if library == "xgboost":
        return "c" not in (step.get_booster().feature_types or ())
    if library != "sklearn":
        return False
    tags = get_tags(step)
    has_inner_estimator = any(hasattr(value, "fit") for value in step.get_params().values())
    accepts_text = tags.no_validation or tags.input_tags.string or tags.input_tags.dict
    return not (accepts_text or has_inner_estimator)


def _get_library(step: Any) -> str:
    return type(step).__module__.partition(".")[0]
