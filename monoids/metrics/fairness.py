"""The paper's three fairness metrics, which are also ordinary scikit-learn scorers."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.utils.metadata_routing import MetadataRequest

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, Column
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import FoldwiseError
from foldwise.monoids.common.targets import get_weights
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import Sum

#: Values, and inclusive ranges as (low, high).
type Group = Sequence[Any]


@dataclass(frozen=True)
class Fairness:
    """A fairness scorer.

    A row is privileged if it is in the reference group of every protected column, and unprivileged
    if it is in none. Other rows count only toward accuracy.
    """

    kind: Literal["plain", "symmetric", "with accuracy"]
    favorable: Group
    protected: Mapping[Hashable, Group]
    weight: float = 0.5

    def __post_init__(self) -> None:
        groups = (self.favorable, *self.protected.values())
        if not self.protected or not all(isinstance(group, list) and group for group in groups):
            raise FoldwiseError(
                f"favorable={self.favorable!r} and protected={self.protected!r} must hold non-empty "
                'lists of values or ranges, as in ["yes"] and {"age": [(26, 120)]}.'
            )
        if not 0 <= self.weight <= 1:
            raise FoldwiseError(f"weight must be between 0 and 1, not {self.weight}.")

    def __call__(self, estimator: Any, X: pd.DataFrame, y: Any, sample_weight: Any = None) -> float:
        self._require_classes(estimator)
        arrays = np.asarray(estimator.predict(X)), np.asarray(y)
        predicted, true = (features.to_table(features.wrap(array)) for array in arrays)
        extras = Table.from_pandas(X[list(self.protected)])
        weights = None if sample_weight is None else np.asarray(sample_weight, np.float64)
        batch = Batch(predicted, np.arange(len(X)), true, weights, extras=extras)
        return self._compute_metric(_sum_groups(batch, self.favorable, self.protected))

    def get_metadata_routing(self) -> MetadataRequest:
        """Request `sample_weight`, as scikit-learn's scorers do by default."""
        request = MetadataRequest(owner=self)
        request.score.add_request(param="sample_weight", alias=True)
        return request

    def compute_score(self, model: Any) -> FitGenerator[float]:
        self._require_classes(model)
        options = {"favorable": self.favorable, "protected": self.protected}
        return self._compute_metric((yield AggregateRequest(_sum_groups, options, "predict")))

    def require_members(self, head: Batch, read: Callable[[AggregateRequest], Sum]) -> None:
        """Raise if a protected value matches no row. Call `read` only if `head` lacks one."""
        members = [(name, member) for name, group in self.protected.items() for member in group]
        request = AggregateRequest(_count_members, {"members": members}, "source")
        if request.to_monoid(head).value.all():
            return
        for (name, member), count in zip(members, read(request).value, strict=True):
            if not count:
                raise FoldwiseError(f"No row has {member!r} in the protected column {name!r}.")

    def _require_classes(self, model: Any) -> None:
        if not is_classifier(model):
            return
        classes = columns.from_pandas(pd.Series(model.classes_))
        for member in self.favorable:
            if not _match_group(classes, [member]).any():
                message = f"the favorable label {member!r} is not one of the model's classes"
                raise FoldwiseError(f"{message}, {model.classes_.tolist()}.")

    def _compute_metric(self, totals: Sum) -> float:
        with np.errstate(divide="ignore", invalid="ignore"):
            unprivileged, privileged, accuracy = totals.value[0] / totals.value[1]
            impact = unprivileged / privileged if privileged else np.nan
            symmetric = min(impact, 1 / np.float64(impact))
        if self.kind == "with accuracy":
            return float((1 - self.weight) * accuracy + self.weight * np.nan_to_num(symmetric))
        return float(impact if self.kind == "plain" else symmetric)


def disparate_impact(favorable: Group, protected: Mapping[Hashable, Group]) -> Fairness:
    """Create a scorer for disparate impact.

    The score is the rate of favorable predictions among unprivileged rows divided by that among
    privileged rows. It is NaN if a group is empty or no privileged row has a favorable prediction.

    Parameters
    ----------
    favorable : list
        The favorable labels: values, or inclusive ranges as `(low, high)`.
    protected : dict of column name to list
        The reference group of each protected column, as values or ranges. A row is privileged if
        it is in all reference groups, and unprivileged if it is in none.

    Returns
    -------
    callable
        A scorer with the signature `(estimator, X, y)`, for foldwise and scikit-learn.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> import foldwise as fw
    >>> X, y = pd.DataFrame({"age": [20, 22, 40, 50]}), [0, 1, 1, 1]
    >>> scorer = fw.disparate_impact([1], {"age": [(26, 120)]})
    >>> scorer(DecisionTreeClassifier().fit(X, y), X, y)
    0.5
    """
    return Fairness("plain", favorable, protected)


def symmetric_disparate_impact(favorable: Group, protected: Mapping[Hashable, Group]) -> Fairness:
    """Create a scorer for the minimum of the disparate impact and its inverse; 1 is best.

    Parameters
    ----------
    favorable : list
        The favorable labels: values, or inclusive ranges as `(low, high)`.
    protected : dict of column name to list
        The reference group of each protected column; see `disparate_impact`.

    Returns
    -------
    callable
        A scorer with the signature `(estimator, X, y)`, for foldwise and scikit-learn.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> import foldwise as fw
    >>> X, y = pd.DataFrame({"age": [20, 22, 40, 50]}), [1, 1, 1, 0]
    >>> scorer = fw.symmetric_disparate_impact([1], {"age": [(26, 120)]})
    >>> scorer(DecisionTreeClassifier().fit(X, y), X, y)
    0.5
    """
    return Fairness("symmetric", favorable, protected)


def accuracy_and_disparate_impact(
    favorable: Group, protected: Mapping[Hashable, Group], weight: float = 0.5
) -> Fairness:
    """Create a scorer for a weighted mean of accuracy and symmetric disparate impact.

    Parameters
    ----------
    favorable : list
        The favorable labels: values, or inclusive ranges as `(low, high)`.
    protected : dict of column name to list
        The reference group of each protected column; see `disparate_impact`.
    weight : float, default=0.5
        The weight, from 0 to 1, of the symmetric disparate impact, which counts as 0 if it is
        undefined. Accuracy has the weight `1 - weight`.

    Returns
    -------
    callable
        A scorer with the signature `(estimator, X, y)`, for foldwise and scikit-learn.

    Examples
    --------
    >>> import pandas as pd
    >>> from sklearn.tree import DecisionTreeClassifier
    >>> import foldwise as fw
    >>> X, y = pd.DataFrame({"age": [20, 22, 40, 50]}), [0, 1, 1, 1]
    >>> scorer = fw.accuracy_and_disparate_impact([1], {"age": [(26, 120)]})
    >>> scorer(DecisionTreeClassifier().fit(X, y), X, y)
    0.75
    """
    return Fairness("with accuracy", favorable, protected, weight)


def _sum_groups(batch: Batch, favorable: Group, protected: Mapping[Hashable, Group]) -> Sum:
    """Return the numerators and denominators of both groups' favorable rates and of accuracy."""
    assert batch.extras is not None
    [predicted], [true] = features.to_table(batch.X).columns, batch.target.columns
    masks = [_match_group(batch.extras[name], group) for name, group in protected.items()]
    membership = np.array(masks)
    groups = np.array([~membership.any(axis=0), membership.all(axis=0), np.ones(len(batch), bool)])
    is_favorable = _match_group(predicted, favorable)
    is_correct = columns.to_numpy(predicted) == columns.to_numpy(true)
    weights = get_weights(batch)
    numerators = (groups & [is_favorable, is_favorable, is_correct]) @ weights
    return Sum(np.array([numerators, groups @ weights]))


def _count_members(batch: Batch, members: Sequence[tuple[Hashable, Any]]) -> Sum:
    assert batch.extras is not None
    masks = (_match_group(batch.extras[name], [member]) for name, member in members)
    return Sum(np.array(list(map(np.count_nonzero, masks))))


def _match_group(column: Column, group: Group) -> Array:
    encoded = columns.dictionary_encode(column)
    values = encoded.values.to_numpy(zero_copy_only=False)
    matches = np.zeros(len(values) + 2, bool)
    for member in group:
        low, high = member if isinstance(member, tuple | list) else (member, member)
        matches[:-2] |= values == low if low is high else (low <= values) & (values <= high)
    return np.asarray(matches[encoded.codes])
