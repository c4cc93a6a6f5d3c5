"""`OutOfCore`, the scikit-learn meta-estimator that trains through `foldwise.fit`."""

from collections.abc import Callable
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, MetaEstimatorMixin
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api.fit import fit
from foldwise.flows.api.predict import predict
from foldwise.flows.api.score import score
from foldwise.flows.runtime.options import PredictMethod

_DELEGATED_TAGS = ("classifier_tags", "regressor_tags", "transformer_tags", "target_tags")


def _require_delegate[Method: Callable[..., Any]](method: Method) -> Method:
    """Make `method` available only if the wrapped estimator has a method of that name."""

    def has_method(self: Any) -> bool:
        return hasattr(getattr(self, "estimator_", self.estimator), method.__name__)

    return cast(Method, available_if(has_method)(method))


class OutOfCore(MetaEstimatorMixin, BaseEstimator):
    """Meta-estimator that trains `estimator` with `foldwise.fit`.

    Use it with tools that expect `fit(X, y)`, `clone` and `set_params`. `X` is anything that
    `foldwise.fit` accepts. With a DataFrame or an array, `y` holds the targets.

    Parameters
    ----------
    estimator : estimator
        The estimator or pipeline to train. It is not modified.
    target : str, int or list, default=None
        Name of the target column of `X`, used if `y` is not passed.
    validation : float or data, default=None
        See `foldwise.fit`.
    memory : str, default=None
        See `foldwise.fit`.
    store : str, default=None
        See `foldwise.fit`.
    orchestrate : bool, default=False
        See `foldwise.fit`. It is off by default, because a meta-estimator is often fitted in a loop.

    Attributes
    ----------
    estimator_ : estimator
        The fitted copy of `estimator`. Its `classes_`, `feature_names_in_` and `n_features_in_` are
        also set on this object.

    Examples
    --------
    >>> import foldwise as fw
    >>> from sklearn.linear_model import Ridge
    >>> model = fw.OutOfCore(Ridge(alpha=0)).fit([[1], [2], [3]], [2, 4, 6])
    >>> model.predict([[4]]).round(6)
    array([8.])
    """

    validation: Any = None  # for an instance that an earlier version pickled

    def __init__(
        self,
        estimator: Any,
        *,
        target: Any = None,
        validation: Any = None,
        memory: str | None = None,
        store: str | None = None,
        orchestrate: bool = False,
    ) -> None:
        self.estimator, self.target, self.validation = estimator, target, validation
        self.memory, self.store, self.orchestrate = memory, store, orchestrate

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit a copy of `estimator` on `X` and `y`, store it as `estimator_`, and return self."""
        if _is_in_memory(X):
            X, y = self._validate_input(X, y)
        elif y is not None:
            raise FoldwiseError(f"y requires in-memory X, got {type(X).__name__}; use target=.")
        data, target = (X, self.target) if y is None else ((X, y), None)
        self.estimator_ = fit(
            self.estimator, data, target=target, validation=self.validation, **self._job_options
        )
        for name in ("classes_", "feature_names_in_", "n_features_in_"):
            if hasattr(self.estimator_, name):
                setattr(self, name, getattr(self.estimator_, name))
        return self

    @_require_delegate
    def predict(self, X: Any) -> Any:
        """Return the prediction of `estimator_` for each row of `X`."""
        return self._apply_method("predict", X)

    @_require_delegate
    def predict_proba(self, X: Any) -> Any:
        """Return the class probabilities of `estimator_` for each row of `X`."""
        return self._apply_method("predict_proba", X)

    @_require_delegate
    def decision_function(self, X: Any) -> Any:
        """Return the decision function of `estimator_` for each row of `X`."""
        return self._apply_method("decision_function", X)

    @_require_delegate
    def transform(self, X: Any) -> Any:
        """Return `X` transformed by `estimator_`."""
        return self._apply_method("transform", X)

    @_require_delegate
    def score(self, X: Any, y: Any = None) -> Any:
        """Return the score of `estimator_` on `X`, against `y` or the column `target`."""
        check_is_fitted(self)
        if y is not None:
            return self.estimator_.score(X, y)
        return score(self.estimator_, X, target=self.target, **self._job_options)

    def __sklearn_tags__(self) -> Any:
        tags, inner_tags = super().__sklearn_tags__(), get_tags(self.estimator)
        for name in ("estimator_type", *_DELEGATED_TAGS):
            setattr(tags, name, getattr(inner_tags, name))
        tags.input_tags.allow_nan = inner_tags.input_tags.allow_nan
        return tags

    @property
    def _job_options(self) -> dict[str, Any]:
        return {"memory": self.memory, "store": self.store, "orchestrate": self.orchestrate}

    def _validate_input(self, X: Any, y: Any) -> tuple[Any, Any]:
        """Validate array-like `X` and `y` and convert them to arrays, as scikit-learn does."""
        tags = get_tags(self.estimator)
        if not isinstance(X, pd.DataFrame):
            accepts_text = hasattr(self.estimator, "steps") or tags.input_tags.categorical
            X = check_array(X, dtype=None if accepts_text else "numeric", ensure_all_finite=False)
        if y is None and self.target is None and tags.target_tags.required:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        if y is not None and not isinstance(y, pd.Series | pd.DataFrame):
            y = check_array(y, ensure_2d=False, dtype=None, input_name="y")
            if y.shape[1:] == (1,) and not tags.target_tags.multi_output:
                y = column_or_1d(y, warn=True)
        return X, y

    def _apply_method(self, method: PredictMethod, X: Any) -> Any:
        check_is_fitted(self)
        if isinstance(X, pd.DataFrame) and self.target is not None:
            X = X.drop(columns=self.target, errors="ignore")
        if _is_in_memory(X):
            return getattr(self.estimator_, method)(X)
        return predict(self.estimator_, X, method=method, **self._job_options)


def _is_in_memory(X: Any) -> bool:
    """Return whether `X` is an in-memory table, as opposed to paths, a stream or a source."""
    if isinstance(X, list | tuple):
        return bool(X) and isinstance(X[0], list | tuple | np.ndarray)
    return hasattr(X, "__array__") or hasattr(X, "tocsr")
