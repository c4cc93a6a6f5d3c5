"""A fitted LightGBM estimator whose predictions on many rows come from bitmaps."""

import copy
import re
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.bitmap_trees import MAX_LEAVES, MIN_ROWS, BitmapEnsemble, NumericTree
from foldwise.monoids.compat import lightgbm as compat

_OBJECTIVE = re.compile(r"(?m)^objective=(regression|binary sigmoid:1|multiclass num_class:\d+)$")
# The flags of a split's `decision_type`.
_CATEGORICAL, _DEFAULT_LEFT, _ZERO_IS_MISSING, _NAN_IS_MISSING = 1, 2, 4, 8
# LightGBM reads a value up to this magnitude as 0.
_MAX_ZERO = float(np.float32(1e-35))


def create_bitmap_model(fitted: Any) -> Any:
    """Return a copy of `fitted` with the same predictions."""
    model = copy.copy(fitted)
    model._Booster = _BitmapBooster(fitted.booster_)
    return model


class _BitmapBooster:
    """Replaces `booster` for the prediction methods of its estimator, at their defaults."""

    def __init__(self, booster: Any) -> None:
        self._booster = booster

    def predict(self, X: Any, raw_score: bool, **options: Any) -> Any:
        booster, matrix = self._booster, X
        is_eligible = X.shape[0] >= MIN_ROWS and X.shape[1] == booster.num_feature()
        if not (is_eligible and "pred_early_stop" not in options and self._parsed_model):
            return booster.predict(X, raw_score=raw_score, **options)
        if isinstance(X, pd.DataFrame):
            matrix = compat.data_from_pandas(X, "auto", "auto", booster.pandas_categorical)[0]
        if not isinstance(matrix, np.ndarray):
            return booster.predict(X, raw_score=raw_score, **options)
        objective, ensemble = self._parsed_model
        scores = np.zeros((len(matrix), booster.num_model_per_iteration()), order="F")
        dtype = float if matrix.dtype == float else np.float32
        ensemble.add_predictions(matrix.astype(dtype, copy=False), scores)
        if scores.shape[1] > 1:
            return np.ascontiguousarray(scores if raw_score else _compute_softmax(scores))
        return (
            scores[:, 0] if raw_score or objective == "regression" else special.expit(scores[:, 0])
        )

    @cached_property
    def _parsed_model(self) -> tuple[str, BitmapEnsemble] | None:
        """The objective and the trees, unless the model has a feature that only LightGBM handles."""
        header, *texts = self._booster.model_to_string().split("\nend of trees")[0].split("\nTree=")
        objective, trees = _OBJECTIVE.search(header), []
        if not (objective and texts) or "\naverage_output" in header:
            return None
        for text in texts:
            if (tree := _parse_tree(text)) is None:
                return None
            trees.append(tree)
        return objective[1], BitmapEnsemble(trees, self._booster.num_model_per_iteration())


def _parse_tree(text: str) -> NumericTree | None:
    fields = {name: values.split() for name, values in re.findall(r"(?m)^(\w+)=(.*)$", text)}
    features, flags, left, right = (
        np.array(fields[name], np.intp)
        for name in ("split_feature", "decision_type", "left_child", "right_child")
    )
    is_numeric = not (flags & (_CATEGORICAL | _ZERO_IS_MISSING)).any()
    if len(features) >= MAX_LEAVES or not is_numeric or fields["is_linear"] != ["0"]:
        return None
    thresholds, values = (np.array(fields[name], float) for name in ("threshold", "leaf_value"))
    is_missing_left = np.where(flags & _NAN_IS_MISSING, flags & _DEFAULT_LEFT > 0, thresholds >= 0)
    zero_bounds = np.where(thresholds < 0, np.nextafter(-_MAX_ZERO, -1), _MAX_ZERO)
    thresholds = np.where(abs(thresholds) <= _MAX_ZERO, zero_bounds, thresholds)
    return NumericTree(
        features, thresholds, is_missing_left, np.column_stack([left, right]), values
    )


def _compute_softmax(scores: Array) -> Array:
    # This calls the C library's `exp`, as LightGBM does. NumPy's own may round differently.
    powers: Array = special.inv_boxcox(scores - scores.max(axis=1, keepdims=True), 0)
    powers /= powers.sum(axis=1, keepdims=True)
    return powers
