"""A fitted `HistGradientBoosting` whose predictions on many rows come from bitmaps."""

import copy
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.bitmap_trees import MAX_LEAVES, MIN_ROWS, BitmapEnsemble, NumericTree


def create_bitmap_model(fitted: Any) -> Any:
    """Return a copy of `fitted` with the same predictions."""
    model = copy.copy(fitted)
    model._predict_iterations = _BitmapPredictor(fitted)
    return model


class _BitmapPredictor:
    """Replaces the method `_predict_iterations` of `fitted`."""

    def __init__(self, fitted: Any) -> None:
        self._fitted = fitted

    def __call__(self, X: Array, predictors: Any, scores: Array, *options: Any) -> None:
        if len(X) >= MIN_ROWS and self._ensemble:
            self._ensemble.add_predictions(X, scores)
        else:
            self._fitted._predict_iterations(X, predictors, scores, *options)

    @cached_property
    def _ensemble(self) -> BitmapEnsemble | None:
        trees = [predictor.nodes for predictor in chain(*self._fitted._predictors)]
        if trees and all(len(t) < 2 * MAX_LEAVES and not t["is_categorical"].any() for t in trees):
            return BitmapEnsemble(list(map(_convert_tree, trees)), len(self._fitted._predictors[0]))
        return None


def _convert_tree(nodes: Any) -> NumericTree:
    is_leaf = nodes["is_leaf"] != 0
    splits, numbers = nodes[~is_leaf], np.where(is_leaf, -is_leaf.cumsum(), (~is_leaf).cumsum() - 1)
    return NumericTree(
        splits["feature_idx"],
        splits["num_threshold"],
        splits["missing_go_to_left"],
        numbers[np.column_stack([splits["left"], splits["right"]])],
        nodes["value"][is_leaf],
    )
