"""Fit one preprocessor on one split, then any number of classifiers. Times are CPU seconds."""

from time import process_time
from typing import Any, NamedTuple

import numpy as np

from foldwise.backends.columnar.columns import Array


class Split(NamedTuple):
    X: Array
    y: Array
    X_test: Array
    y_test: Array


class Trial:
    """A preprocessed split. `fit_seconds` and `test_seconds` cover only the preprocessor."""

    def __init__(self, preprocessor: Any, split: Split) -> None:
        self.fit_seconds = self.test_seconds = 0.0
        if preprocessor is not None:
            started = process_time()
            X = preprocessor.fit_transform(split.X, split.y)
            fitted = process_time()
            split = split._replace(X=X, X_test=preprocessor.transform(split.X_test))
            self.fit_seconds, self.test_seconds = fitted - started, process_time() - fitted
        self._split = split

    def fit_and_score_rows(self, classifier: Any) -> Array:
        """Fit `classifier`, and return whether it predicts each test row correctly."""
        X, y, X_test, y_test = self._split
        return np.asarray(classifier.fit(X, y).predict(X_test) == y_test)

    def compute_training_accuracy(self, fitted: Any) -> float:
        return float(np.mean(fitted.predict(self._split.X) == self._split.y))

    def measure_pipeline(self, classifier: Any) -> dict[str, float]:
        """Fit `classifier`, and return the accuracies and times of the whole pipeline."""
        X, y, X_test, y_test = self._split
        started = process_time()
        classifier.fit(X, y)
        fitted = process_time()
        predictions = classifier.predict(X_test)
        tested = process_time()
        return {
            "train_accuracy": self.compute_training_accuracy(classifier),
            "test_accuracy": float(np.mean(predictions == y_test)),
            "train_seconds": self.fit_seconds + fitted - started,
            "test_seconds": self.test_seconds + tested - fitted,
        }
