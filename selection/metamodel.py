"""Random forests that predict each preprocessor's effect on one classifier from a study."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import Ridge

from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import DataError
from foldwise.selection.candidates import CLASSIFIERS, PREPROCESSORS
from foldwise.selection.posterior import Posterior
from foldwise.selection.study_results import Study, compute_regrets

_FOREST_PARAMS = {"min_samples_leaf": 5, "max_features": 0.3, "random_state": 0}
# Weight shared uniformly by all data sets, in case the forest finds the wrong neighbors.
_UNIFORM_WEIGHT = 0.05
# Regrets are clipped here, so that the forest's splits separate the competitive choices.
_MAX_REGRET = 0.15
_RIDGE_ALPHA = 33
# An unfinished pipeline counts as this many times slower than the slowest finished one.
_UNFINISHED_FACTOR = 3
# Differences of landmarker errors show if scaling or rotation helps; a tree cannot subtract.
_CONTRASTS = {
    "scaled_neighbour": ("neighbour", "bayes"),
    "discriminant": ("bayes", "scaled_neighbour"),
    "rotated_bayes": ("bayes", "discriminant"),
    "whitened_neighbour": ("neighbour", "scaled_neighbour"),
    "selected_bayes": ("bayes", "discriminant", "rotated_bayes"),
    "stump": ("bayes", "neighbour", "discriminant"),
}
_AGAINST_MAJORITY = ("bayes", "neighbour", "discriminant")


class Prior(NamedTuple):
    """The prediction before any trial.

    `seconds` is each choice's time on a sample of the study's size. `is_informed` is whether the
    study includes the classifier.
    """

    distribution: Posterior
    seconds: Array
    is_informed: bool


class Metamodel:
    """The metamodel of one studied `classifier`, or of all six pooled if that is None."""

    def __init__(self, study: Study, classifier: str | None) -> None:
        self._is_informed, self._study = classifier is not None, study
        self._names = study.metafeatures.columns
        is_selected = np.array([classifier in (None, name) for name in CLASSIFIERS])
        accuracy = study.get_accuracy()
        self._tasks = np.nonzero(is_selected & ~np.isnan(accuracy[..., 0]))
        self.accuracy = accuracy[self._tasks]
        if not len(self.accuracy):
            name = classifier or "any classifier"
            raise DataError(f"No baseline of {name} finished in the study; raise its limits.")
        self._inputs = self._build_inputs(study.metafeatures)[self._tasks[0]]

    def predict_prior(self, metafeatures: Mapping[str, float]) -> Prior:
        inputs = self._build_inputs(pd.DataFrame([metafeatures]))
        [weights] = self._compute_weights(inputs)
        [seconds] = np.exp(self._time_forest.predict(inputs))
        [gains] = self._compute_gains(inputs, weights)
        distribution = Posterior.from_study(gains, self.accuracy, weights)
        return Prior(distribution, seconds, self._is_informed)

    def predict_gains(self, metafeatures: pd.DataFrame) -> Array:
        """Return each choice's expected accuracy above the baseline, with a row per data set."""
        inputs = self._build_inputs(metafeatures)
        return self._compute_gains(inputs, self._compute_weights(inputs))

    def predict_no_worse(self, measure: str, sign: int, test: Study) -> tuple[Array, bool]:
        """Predict whether each preprocessor is no worse than none on `test`, as in the paper.

        Also return the majority class of the training labels.
        """
        truth = self._study.compare_to_baseline(measure, sign)[self._tasks].ravel()
        forest = RandomForestClassifier(random_state=0)
        forest.fit(_add_preprocessor_codes(self._inputs), truth)
        predictions = forest.predict(_add_preprocessor_codes(self._build_inputs(test.metafeatures)))
        return predictions.reshape(len(test.datasets), -1), bool(truth.mean() > 0.5)

    def _compute_gains(self, inputs: Array, weights: Array) -> Array:
        """Average the forest with a ridge regression, which reduces variance on few data sets."""
        accuracy = (weights @ self.accuracy + self._ridge.predict(self._rank_inputs(inputs))) / 2
        return np.asarray(accuracy - accuracy[:, :1])

    @cached_property
    def _ridge(self) -> Any:
        return Ridge(_RIDGE_ALPHA).fit(self._rank_inputs(self._inputs), self.accuracy)

    def _rank_inputs(self, inputs: Array) -> Array:
        """Return each value's rank among the study's values, scaled to the range 0 to 1."""
        ranks = [
            np.searchsorted(studied, column, "left") + np.searchsorted(studied, column, "right")
            for studied, column in zip(np.sort(self._inputs.T), inputs.T, strict=True)
        ]
        return np.asarray(np.transpose(ranks) / (2 * len(self._inputs)))

    def _compute_weights(self, inputs: Array) -> Array:
        """Weight each studied task, for each row of `inputs`, by how often they share a leaf."""
        forest, leaves = self._accuracy_forest
        shared = forest.apply(inputs)[:, None] == leaves
        weights = (shared / shared.sum(axis=1, keepdims=True)).mean(axis=2)
        return np.asarray((1 - _UNIFORM_WEIGHT) * weights + _UNIFORM_WEIGHT / len(leaves))

    @cached_property
    def _accuracy_forest(self) -> tuple[Any, Array]:
        forest = RandomForestRegressor(60, **_FOREST_PARAMS)
        forest.fit(self._inputs, np.minimum(compute_regrets(self.accuracy), _MAX_REGRET))
        return forest, forest.apply(self._inputs)

    @cached_property
    def _time_forest(self) -> Any:
        train, test = map(self._study.get_measure, ("train_seconds", "test_seconds"))
        seconds = (train + test)[self._tasks]
        seconds = np.nan_to_num(seconds, nan=_UNFINISHED_FACTOR * np.nanmax(seconds))
        return RandomForestRegressor(20, **_FOREST_PARAMS).fit(self._inputs, np.log(seconds + 1e-6))

    def _build_inputs(self, metafeatures: pd.DataFrame) -> Array:
        values = dict(zip(self._names, metafeatures[self._names].to_numpy(float).T, strict=True))
        pairs = ((name, other) for name, others in _CONTRASTS.items() for other in others)
        diffs = [values[f"{other}_error"] - values[f"{name}_error"] for name, other in pairs]
        majority_error = 1 - values["greatest_class_share"]
        diffs += [majority_error - values[f"{name}_error"] for name in _AGAINST_MAJORITY]
        return np.column_stack([*values.values(), *diffs])


def _add_preprocessor_codes(inputs: Array) -> Array:
    """Repeat each row once per preprocessor, and append that preprocessor's one-hot code."""
    codes = np.tile(np.eye(len(PREPROCESSORS)), (len(inputs), 1))
    return np.hstack([inputs.repeat(len(PREPROCESSORS), axis=0), codes])
