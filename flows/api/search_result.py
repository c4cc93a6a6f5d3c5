"""The result of a search, which also stands for its best model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.reporting.report import format_html_table
from foldwise.flows.reporting.sections import tabulate_ranking
from foldwise.monoids.common.candidates import Params


@dataclass
class SearchResult:
    """Result of `foldwise.search`, with the attributes of a fitted `GridSearchCV`.

    Its methods apply the best model to rows in memory. For files, pass the result as the model of
    `foldwise.predict`, `foldwise.score` or `foldwise.evaluate`.

    Attributes
    ----------
    best_params_ : dict
        Parameters of the best candidate.
    best_score_ : float
        Its mean test score.
    best_index_ : int
        Its index in the arrays of `cv_results_`.
    n_splits_ : int
        Number of cross-validation splits.
    cv_results_ : dict of arrays
        Parameters, scores and times of every candidate.
    best_estimator_ : estimator or None
        The best candidate fitted on all rows, or None if `refit=False`.
    metric_ : str
        The key of the scores that selected it, such as "test_score".
    scorer_ : callable or None
        The scorer of that metric, or None for the estimator's `score` method.
    """

    best_params_: Params
    best_score_: float
    best_index_: int
    n_splits_: int
    cv_results_: dict[str, Any] = field(repr=False)
    best_estimator_: Any = field(default=None, repr=False)
    metric_: str = field(default="test_score", repr=False)
    scorer_: Any = field(default=None, repr=False)

    def predict(self, X: Any) -> Any:
        """Return the predictions of `best_estimator_`."""
        return get_estimator(self).predict(X)

    def predict_proba(self, X: Any) -> Any:
        """Return the class probabilities of `best_estimator_`."""
        return get_estimator(self).predict_proba(X)

    def decision_function(self, X: Any) -> Any:
        """Return the decision function of `best_estimator_`."""
        return get_estimator(self).decision_function(X)

    def transform(self, X: Any) -> Any:
        """Return `X` transformed by `best_estimator_`."""
        return get_estimator(self).transform(X)

    def score(self, X: Any, y: Any = None) -> Any:
        """Return the score of `best_estimator_` by the metric that selected it."""
        model = get_estimator(self)
        return check_scoring(model, self.scorer_)(model, X, y)

    def _repr_html_(self) -> str:
        results = self.cv_results_
        order = sort_best_first(results[f"mean_{self.metric_}"], results.get("iter", 0))
        return format_html_table(*tabulate_ranking(results, self.metric_, order))


def get_estimator(model: Any) -> Any:
    """Return the best model of a search result, or else `model` itself."""
    if not isinstance(model, SearchResult):
        return model
    if model.best_estimator_ is None:
        raise FoldwiseError("The search has no model to apply, because it ran with refit=False.")
    return model.best_estimator_


def get_scoring(model: Any) -> Any:
    """Return the metric by which a search result scores, or None for `model.score`."""
    return model.scorer_ if isinstance(model, SearchResult) else None


def sort_best_first(means: Any, rounds: Any = 0) -> Any:
    """Return indices sorted by descending round, then by descending mean score with NaN last."""
    return np.lexsort((-np.nan_to_num(means, nan=-np.inf), -np.broadcast_to(rounds, len(means))))
