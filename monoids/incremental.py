"""The operator for an estimator that has `partial_fit` but no registered operator."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone, is_classifier, is_regressor

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.runtime.isolation import run_isolated
from foldwise.monoids.common.metadata import get_parameters
from foldwise.monoids.fallback import SequentialOperator
from foldwise.monoids.operator import FitContext, suppress_warnings
from foldwise.monoids.requests import EpochRequest, FitGenerator
from foldwise.storage.hashing.keys import compute_fingerprint

_EPOCH_PARAMETERS = {"epochs", "max_epochs", "max_iter", "n_epochs", "n_iter", "num_epochs"}
_OUTPUT_METHODS = ("predict_proba", "decision_function", "transform", "predict")


class PartialFitOperator(SequentialOperator):
    """Runs as many epochs of `partial_fit` as `fit` would, or raises if that is unknown."""

    is_memory_bounded = False
    can_refuse_rows = True

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        parameters = get_parameters(estimator)
        names = (name for name in parameters if _get_leaf_name(name) in _EPOCH_PARAMETERS)
        self._epoch_counts = {name: parameters[name] for name in names}

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        has_partial_fit = super().accepts(estimator)
        return has_partial_fit and not any(map(_has_stale_partial_fit, _list_estimators(estimator)))

    def check_memory(self, context: FitContext, row_count: int) -> None:
        if self.can_collect(context, row_count):
            return
        if reason := self._find_incompatibility(context.example):
            self.check_collectable(context, row_count, f" ({reason})")

    def update_state(self, state: Any, batch: Batch) -> Any:
        return run_isolated(partial(SequentialOperator.update_state, self), state, batch)

    def run_epochs(self, state: Any, row_count: int) -> FitGenerator[Any]:
        predicts = is_classifier(self.estimator) or is_regressor(self.estimator)
        shuffle = getattr(self.estimator, "shuffle", predicts)
        for _ in range(max(self._epoch_counts.values(), default=1)):
            state = yield EpochRequest(state, self.update_state, shuffle)
        return state

    def _find_incompatibility(self, example: Batch) -> str | None:
        """Return why epochs of `partial_fit` cannot replace `fit`, or None if they can."""
        counts = set(self._epoch_counts.values())
        is_valid = all(isinstance(count, int | np.integer) and count > 0 for count in counts)
        if len(counts) > 1 or not is_valid:
            return f"{self._epoch_counts} is not one number of epochs for partial_fit"
        if counts - {1}:
            for name, value in self.estimator.get_params().items():
                if _is_stopping_rule(_get_leaf_name(name), value):
                    return f"partial_fit does not apply its stopping rule {name}={value!r}"
            return None
        estimators = _list_estimators(self.estimator)
        is_sklearn = all(item.fit.__module__.startswith("sklearn.") for item in estimators)
        if is_sklearn or self._is_equivalent_to_fit(example):
            return None
        return "one call of its partial_fit does not give what its fit gives"

    def _is_equivalent_to_fit(self, example: Batch) -> bool:
        X, y = example.native()
        with suppress(Exception), suppress_warnings():  # an exception counts as a mismatch
            classes = np.unique(y) if is_classifier(self.estimator) else None
            batch = Batch(example.X, example.row_ids, example.y)
            incremental, _ = super().update_state(self.create_state(classes, None), batch)
            (fitted := clone(self.estimator, safe=False)).fit(X, y)
            if compute_fingerprint(fitted) == compute_fingerprint(incremental):
                return True
            method = next(name for name in _OUTPUT_METHODS if hasattr(fitted, name))
            outputs = (self.apply_estimator(fit, method, example) for fit in (fitted, incremental))
            expected, actual = (features.to_table(output).to_pandas() for output in outputs)
            return bool(expected.equals(actual) or np.allclose(expected, actual, equal_nan=True))
        return False


def _get_leaf_name(parameter_name: str) -> str:
    return parameter_name.rpartition("__")[2]


def _is_stopping_rule(name: str, value: Any) -> bool:
    return value is not None if name.endswith("tol") else name == "early_stopping" and bool(value)


def _list_estimators(estimator: Any) -> list[Any]:
    """Return the estimator and those among its parameters, at any depth."""
    values = get_parameters(estimator).values()
    return [estimator, *(value for value in values if hasattr(type(value), "fit"))]


def _has_stale_partial_fit(estimator: Any) -> bool:
    """Return whether a subclass redefines `fit` and inherits a `partial_fit` that ignores it."""
    for attributes in map(vars, type(estimator).__mro__):
        if "fit" in attributes or "partial_fit" in attributes:
            return "partial_fit" not in attributes and hasattr(estimator, "partial_fit")
    return False
