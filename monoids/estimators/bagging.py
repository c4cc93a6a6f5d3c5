"""BatchedBagging: one model per batch, the paper's method for training any model out of core."""

import pickle
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, RegressorMixin, clone
from sklearn.dummy import DummyClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils import check_random_state, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from foldwise.backends.columnar.columns import Array, RowIndexer
from foldwise.backends.runtime.sizes import parse_size
from foldwise.monoids.compat.sklearn import HasMethods, Interval, StrOptions, check_sample_weight
from foldwise.monoids.monoid import Monoid, combine_all

# Input validation is left to the base estimator.
_VALIDATION_OPTIONS = {"accept_sparse": "csr", "dtype": None, "ensure_all_finite": False}


@dataclass(frozen=True)
class Member:
    model: Any
    nbytes: int


class Ensemble(Monoid):
    """The models of the first of `batch_count` batches, up to `limit` bytes but at least one."""

    members: tuple[Member, ...]
    batch_count: int
    limit: int

    @classmethod
    def from_model(cls, model: Any, limit: int) -> Self:
        return cls((Member(model, len(pickle.dumps(model))),), 1, limit)

    def combine(self, other: Self) -> Self:
        is_full = len(self.members) < self.batch_count
        members = self.members if is_full else self.members + other.members
        is_within_limit = np.cumsum([member.nbytes for member in members]) <= self.limit
        retained = members[: max(is_within_limit.sum(), 1)]
        return type(self)(retained, self.batch_count + other.batch_count, self.limit)


class BatchedBagging(MetaEstimatorMixin, BaseEstimator):
    """Base class. Its operator calls `prepare_fit`, `fit_ensemble` and `set_ensemble` too."""

    _default: ClassVar[type]
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "estimator": [HasMethods(["fit", "predict"]), None],
        "batch_size": [Interval(Integral, 1, None, closed="left")],
        "max_size": [Interval(Integral, 1, None, closed="left"), str],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        estimator: Any = None,
        *,
        batch_size: int = 200_000,
        max_size: int | str = "64MB",
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.batch_size = batch_size
        self.max_size = max_size
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Split the rows into random batches and fit one model on each.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The training data.
        y : array-like of shape (n_samples,)
            The target.
        sample_weight : array-like of shape (n_samples,), optional
            Weights, which are passed to the base estimator.

        Returns
        -------
        self
            The fitted estimator.
        """
        X, y = self.prepare_fit(X, y)
        if sample_weight is not None:
            sample_weight = check_sample_weight(sample_weight, X)
        return self.set_ensemble(self.fit_ensemble(X, y, sample_weight))

    def prepare_fit(self, X: Any, y: Any) -> tuple[Any, Array]:
        """Set the input layout and classes, and return `X` and `y` for the base estimators."""
        self._validate_params()
        parse_size(self.max_size)
        self._seed = check_random_state(self.random_state).randint(2**31)
        self.estimator_ = clone(self._base)
        for name, value in self.estimator_.get_params().items():
            if value is None and name.rpartition("__")[2] == "random_state":
                self.estimator_.set_params(**{name: self._seed})
        X, y = validate_data(self, X, y, **_VALIDATION_OPTIONS)
        return X, y

    def fit_ensemble(self, X: Any, y: Array, weights: Array | None) -> Ensemble | None:
        """Fit one model per batch of `X`. For a classifier, `y` holds indices into `classes_`."""
        limit = parse_size(self.max_size)
        models = (
            self._fit_member(X[rows], y[rows], None if weights is None else weights[rows])
            for rows in self._split_rows(len(y))
            if weights is None or weights[rows].any()
        )
        return combine_all(Ensemble.from_model(model, limit) for model in models)  # type: ignore[no-any-return]

    def set_ensemble(self, ensemble: Ensemble | None) -> Self:
        if ensemble is None:
            raise ValueError("sample_weight must contain at least one non-zero number.")
        self.estimators_ = [member.model for member in ensemble.members]
        self.n_batches_ = ensemble.batch_count
        if len(self.estimators_) < self.n_batches_:
            warnings.warn(
                f"max_size={self.max_size!r} holds the models of {len(self.estimators_)} of "
                f"{self.n_batches_} batches. Raise it, or use a smaller base model, to keep them all.",
                stacklevel=2,
            )
        return self

    def validate_input(self, X: Any) -> Any:
        """Check that the estimator is fitted, and return `X` for the base estimators."""
        check_is_fitted(self, "estimator_")
        return validate_data(self, X, reset=False, **_VALIDATION_OPTIONS)

    @property
    def _base(self) -> Any:
        return self._default() if self.estimator is None else self.estimator

    def _split_rows(self, row_count: int) -> Iterable[RowIndexer]:
        if row_count <= self.batch_size:
            return [slice(None)]
        order = np.random.default_rng(self._seed).permutation(row_count)
        return (np.sort(rows) for rows in np.array_split(order, -(-row_count // self.batch_size)))

    def _fit_member(self, X: Any, y: Array, weights: Array | None) -> Any:
        options = {} if weights is None else {"sample_weight": weights}
        # Many classifiers raise an error on a batch that has only one class.
        is_single_class = isinstance(self, ClassifierMixin) and y.min() == y.max()
        model = DummyClassifier() if is_single_class else clone(self.estimator_)
        return model.fit(X, y, **options)

    def __sklearn_tags__(self) -> Any:
        tags, base = super().__sklearn_tags__(), get_tags(self._base).input_tags
        tags.input_tags.sparse, tags.input_tags.allow_nan = base.sparse, base.allow_nan
        return tags


class BatchedBaggingClassifier(ClassifierMixin, BatchedBagging):
    """An ensemble that fits one classifier per random batch of rows and predicts by voting.

    Parameters
    ----------
    estimator : classifier, default=DecisionTreeClassifier()
        The base estimator. It is trained on indices into `classes_`.
    voting : {"hard", "soft"}, default="hard"
        With "hard", the probability of a class is its fraction of the votes. With "soft", it is
        the mean of the models' probabilities.
    batch_size : int, default=200_000
        The maximum number of training rows per model.
    max_size : int or str, default="64MB"
        The maximum total size of the models, in bytes or with a unit. The models of further
        batches are dropped with a warning.
    random_state : int, RandomState or None, default=None
        Seeds the batches, and the base estimator if its `random_state` is None.

    Attributes
    ----------
    estimators_ : list of estimators
        The retained models.
    n_batches_ : int
        The number of batches, including those whose models were dropped.
    classes_ : ndarray
        The class labels.

    Examples
    --------
    >>> import foldwise as fw
    >>> X, y = [[0], [1], [2], [3], [10], [11], [12], [13]], list("aaaabbbb")
    >>> model = fw.BatchedBaggingClassifier(batch_size=4, random_state=0).fit(X, y)
    >>> len(model.estimators_), model.predict([[0], [20]]).tolist()
    (2, ['a', 'b'])
    """

    _default = DecisionTreeClassifier
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **BatchedBagging._parameter_constraints,
        "voting": [StrOptions({"hard", "soft"})],
    }

    def __init__(
        self,
        estimator: Any = None,
        *,
        voting: str = "hard",
        batch_size: int = 200_000,
        max_size: int | str = "64MB",
        random_state: Any = None,
    ) -> None:
        super().__init__(
            estimator, batch_size=batch_size, max_size=max_size, random_state=random_state
        )
        self.voting = voting

    def prepare_fit(self, X: Any, y: Any) -> tuple[Any, Array]:
        X, y = super().prepare_fit(X, y)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if self.voting == "soft" and not hasattr(self.estimator_, "predict_proba"):
            raise ValueError(f'voting="soft" needs probabilities, which {self._base} lacks.')
        if isinstance(weights := getattr(self.estimator_, "class_weight", None), dict):
            class_weights = (weights.get(label, 1) for label in self.classes_.tolist())
            self.estimator_.set_params(class_weight=dict(enumerate(class_weights)))
        return X, codes

    def predict_proba(self, X: Any) -> Array:
        """Return the class probabilities of `X`, with shape (n_samples, n_classes)."""
        X = self.validate_input(X)
        votes, rows = np.zeros((X.shape[0], len(self.classes_))), np.arange(X.shape[0])
        for model in self.estimators_:
            if self.voting == "soft":
                votes[:, model.classes_] += model.predict_proba(X)
            else:
                votes[rows, model.predict(X)] += 1
        return votes / len(self.estimators_)

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each row of `X`."""
        indices = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[indices])


class BatchedBaggingRegressor(RegressorMixin, BatchedBagging):
    """An ensemble that fits one regressor per random batch of rows and averages the predictions.

    Parameters
    ----------
    estimator : regressor, default=DecisionTreeRegressor()
        The base estimator.
    batch_size : int, default=200_000
        The maximum number of training rows per model.
    max_size : int or str, default="64MB"
        The maximum total size of the models, in bytes or with a unit. The models of further
        batches are dropped with a warning.
    random_state : int, RandomState or None, default=None
        Seeds the batches, and the base estimator if its `random_state` is None.

    Attributes
    ----------
    estimators_ : list of estimators
        The retained models.
    n_batches_ : int
        The number of batches, including those whose models were dropped.

    Examples
    --------
    >>> import foldwise as fw
    >>> X, y = [[0], [1], [2], [3]], [5, 5, 5, 5]
    >>> fw.BatchedBaggingRegressor(batch_size=2).fit(X, y).predict([[9]]).tolist()
    [5.0]
    """

    _default = DecisionTreeRegressor

    def predict(self, X: Any) -> Array:
        """Return the mean of the models' predictions for each row of `X`."""
        X = self.validate_input(X)
        total = sum(model.predict(X) for model in self.estimators_)
        return np.asarray(total / len(self.estimators_))
