"""Ensembles whose first trees or rounds are the ensemble that a smaller count would give."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from foldwise.monoids.common.boosting import BoostingOperator
from foldwise.monoids.operator import Operator

_AVERAGING = ("estimators_", "estimators_features_", "_seeds")
_ADABOOST = ("estimators_", "estimator_errors_", "estimator_weights_")
_GRADIENT_BOOSTING = ("estimators_", "oob_improvement_", "oob_scores_", "train_score_")


@dataclass(frozen=True)
class PrefixRule:
    """`parameter` is the count. `truncate(fitted, count)` returns None if it cannot be exact."""

    parameter: str
    truncate: Callable[[Any, int], Any]


def get_prefix_rule(operator: Operator) -> PrefixRule | None:
    """Return the rule for the estimator of `operator`, or None if no prefix is such a model."""
    estimator, cls = operator.estimator, type(operator.estimator)
    if not (operator.requires_fit and type(operator).__module__.startswith("foldwise.")):
        return None
    if isinstance(operator, BoostingOperator):
        return PrefixRule("n_estimators", operator.truncate) if operator.has_prefixes else None
    # An out-of-bag score depends on all trees, and a callback may depend on their number.
    exclusions = ("oob_score", "warm_start", "_skl_callbacks")
    if not cls.__module__.startswith("sklearn.") or any(map(vars(estimator).get, exclusions)):
        return None
    # By name, so that other jobs do not import `sklearn.ensemble`.
    return _RULES.get(cls.__name__.removesuffix("Classifier").removesuffix("Regressor"))


def _slice_attributes(fitted: Any, names: tuple[str, ...], count: int) -> Any:
    model = copy.copy(fitted)
    vars(model).update({name: vars(fitted)[name][:count] for name in vars(fitted).keys() & names})
    return model


def _truncate_averaging(fitted: Any, count: int) -> Any:
    return _slice_attributes(fitted, _AVERAGING, count).set_params(n_estimators=count)


def _truncate_adaboost(fitted: Any, count: int) -> Any:
    return _slice_attributes(fitted, _ADABOOST, count).set_params(n_estimators=count)


def _truncate_gradient_boosting(fitted: Any, count: int) -> Any:
    model = _slice_attributes(fitted, _GRADIENT_BOOSTING, count)
    model.n_estimators_ = len(model.estimators_)
    if hasattr(model, "oob_scores_"):
        model.oob_score_ = model.oob_scores_[-1]
    return model.set_params(n_estimators=count)


def _truncate_histogram_boosting(fitted: Any, count: int) -> Any:
    # The scores start with that of the baseline prediction.
    model = _slice_attributes(fitted, ("train_score_", "validation_score_"), count + 1)
    return _slice_attributes(model, ("_predictors",), count).set_params(max_iter=count)


_RULES = {
    "AdaBoost": PrefixRule("n_estimators", _truncate_adaboost),
    "Bagging": PrefixRule("n_estimators", _truncate_averaging),
    "ExtraTrees": PrefixRule("n_estimators", _truncate_averaging),
    "GradientBoosting": PrefixRule("n_estimators", _truncate_gradient_boosting),
    "HistGradientBoosting": PrefixRule("max_iter", _truncate_histogram_boosting),
    "RandomForest": PrefixRule("n_estimators", _truncate_averaging),
}
