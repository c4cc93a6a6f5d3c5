"""The operator for GridSearchCV and RandomizedSearchCV."""

import time
from collections.abc import Sequence
from typing import Any

from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV

from foldwise.monoids.common.candidates import build_cv_results, create_candidates
from foldwise.monoids.meta import MetaOperator, copy_input_attributes
from foldwise.monoids.nested import StepInput
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import register


@register(GridSearchCV, RandomizedSearchCV)
class SearchOperator(MetaOperator):
    """The candidates are evaluated as in `foldwise.search`. With callbacks, it is fitted in memory."""

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return not getattr(estimator, "_skl_callbacks", None) and super().accepts(estimator)

    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        return fit_search(clone(self.estimator), rows)


def fit_search(search: Any, rows: StepInput) -> Any:
    """Set the attributes that the `fit` method of the unfitted `search` would, and return it."""
    scorers, metric = search._get_scorers()
    params, candidates = _list_candidates(search)
    folds = rows.split(search.cv, is_classifier(search.estimator))
    options = {name: getattr(search, name) for name in ("error_score", "return_train_score")}
    scores = folds.cross_validate(candidates, scoring=search.scoring, **options)
    search.cv_results_ = results = build_cv_results(params, scores)
    search.scorer_, search.n_splits_ = getattr(scorers, "_scorers", scorers), len(folds.test)
    names = [name.removeprefix("test_") for name in scores[0] if name.startswith("test_")]
    search.multimetric_ = isinstance(search.scorer_, dict) or names != ["score"]
    if search.multimetric_:
        search._check_refit_for_multimetric(names)
        metric = search.refit
    if search.refit or not search.multimetric_:
        search.best_index_ = search._select_best_index(search.refit, metric, results)
        search.best_params_ = params[search.best_index_]
        if not callable(search.refit):
            search.best_score_ = results[f"mean_test_{metric}"][search.best_index_]
    if search.refit:
        start_time = time.perf_counter()
        search.best_estimator_ = rows.fit(candidates[search.best_index_])[0].estimator
        search.refit_time_ = time.perf_counter() - start_time
        copy_input_attributes(search.best_estimator_, search)
    return search


def _list_candidates(search: Any) -> tuple[list[dict[str, Any]], Sequence[Any]]:
    if isinstance(search, GridSearchCV):
        return create_candidates(search.estimator, search.param_grid, None, None)
    distributions = search.param_distributions
    return create_candidates(search.estimator, distributions, search.n_iter, search.random_state)
