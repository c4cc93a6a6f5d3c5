"""Maps scikit-learn scorers to the monoids that compute their values."""

import copy
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import get_tags

from foldwise.backends.columnar import batch as batches
from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.features import Features
from foldwise.backends.errors import DataError, FoldwiseError
from foldwise.monoids import requests
from foldwise.monoids.common import metadata
from foldwise.monoids.common.masking import mask_requests
from foldwise.monoids.compat.sklearn import Scorer
from foldwise.monoids.metrics import classification, losses, ranking
from foldwise.monoids.metrics.fairness import Fairness
from foldwise.monoids.operator import suppress_warnings
from foldwise.monoids.requests import AggregateRequest, FitGenerator, ResponseMethod
from foldwise.monoids.summaries.counts import LABEL_COUNTS, ListMonoid

_DEFAULT_SCORINGS = {ClassifierMixin.score: "accuracy", RegressorMixin.score: "r2"}
_RANKING_OPTIONS: dict[str, tuple[Any, ...]] = {
    "average": ("macro", "weighted"),
    "multi_class": ("ovr", "ovo"),
}


@dataclass(frozen=True)
class ScoringContext:
    """The fitted model that is scored, and the layout of the rows that it is scored on."""

    model: Any
    feature_names: tuple[Hashable, ...]
    target_count: int
    memory_limit: int
    weighted: bool = False
    #: Whether the rows are a single batch, which is scored even if it lacks a class.
    allow_missing_classes: bool = False
    grouped: bool = False
    #: Maps raw rows to the model's input, if that is not the raw rows themselves.
    transform_rows: Callable[[Batch], Features] | None = None


def resolve_scorers(scoring: Any) -> dict[str, Any]:
    """Return the scorer of each metric by name. None means the model's `score` method."""
    if isinstance(scoring, Mapping):
        scorers = dict(scoring)
    elif isinstance(scoring, list | tuple | set):
        scorers = {name: name for name in scoring}
    else:
        scorers = {"score": scoring}
    if not scorers or not all(isinstance(name, str) for name in scorers):
        message = f"scoring={scoring!r} must be a list of names, or a dict from names to scorers."
        raise FoldwiseError(message)
    for scorer in scorers.values():
        if isinstance(scorer, str) and scorer not in metrics.get_scorer_names():
            message = f"{scorer!r} is not a metric; sklearn.metrics.get_scorer_names() lists them."
            raise FoldwiseError(message)
        if inspect.isfunction(scorer) and _is_metric(scorer):
            raise FoldwiseError(
                f"{scorer.__name__} is a metric function, but a scorer takes (estimator, X, y). "
                f"Pass the metric's name, or sklearn.metrics.make_scorer({scorer.__name__})."
            )
    return {name: metrics.get_scorer(scorer) for name, scorer in scorers.items()}


def get_protected_columns(scorers: Mapping[str, Any]) -> list[Hashable]:
    fairness = (scorer for scorer in scorers.values() if isinstance(scorer, Fairness))
    return list(dict.fromkeys(name for scorer in fairness for name in scorer.protected))


def evaluate_scorer(scorer: Any, context: ScoringContext) -> FitGenerator[Any]:
    """Compute the score from a monoid if possible, else from collected predictions or rows."""
    keywords: dict[str, str] = {}
    for name in [metadata.WEIGHTS] * context.weighted + [metadata.GROUPS] * context.grouped:
        keywords |= dict.fromkeys(metadata.get_score_keywords(scorer, context.model, name), name)
    if context.weighted and metadata.WEIGHTS not in keywords.values():
        generator = _compute_score(scorer, replace(context, weighted=False), keywords)
        return mask_requests(generator, ("weights",))
    return _compute_score(scorer, context, keywords)


def _compute_score(
    scorer: Any, context: ScoringContext, keywords: Mapping[str, str]
) -> FitGenerator[Any]:
    """`keywords` maps each keyword argument of the scorer to the name of its metadata."""
    scorer = scorer or _get_default_scorer(context.model)
    options = {"keep_groups": metadata.GROUPS in keywords.values()}
    if isinstance(scorer, Fairness):
        return (yield from scorer.compute_score(context.model))
    if type(scorer) is Scorer and (response := _get_response_method(scorer, context.model)):
        _require_positive_class(scorer._get_pos_label(), context.model)
        if generator := _find_monoid_metric(scorer._score_func, scorer._kwargs, response, context):
            if response == "predict" or context.allow_missing_classes:
                return scorer._sign * (yield from generator)
            check = _require_defined(scorer, response, context)
            value, _ = yield from requests.gather_generators([generator, check])
            return scorer._sign * value
        request = AggregateRequest(_lift_batch, options, response, ordered=True)
        batch = batches.stack((yield request).items)
        model: Any = _PrecomputedModel(context.model, response, features.to_numpy(batch.X))
        X: Any = None
    else:
        request = AggregateRequest(_lift_batch, options, "source", True, context.feature_names)
        batch = batches.stack((yield request).items)
        inputs = context.transform_rows(batch) if context.transform_rows else batch.X
        model, X = context.model, features.to_native(inputs)
    y = batch.y and batch.y.to_native()
    scorer = scorer or metrics.check_scoring(model)
    rows = (X,) if y is None else (X, y)
    values = metadata.get_metadata(batch)
    return scorer(model, *rows, **{keyword: values[name] for keyword, name in keywords.items()})


def call_on_responses(scorer: Any, model: Any, response: ResponseMethod) -> FitGenerator[Any]:
    """Return the result of `scorer` on the collected `response` of `model`, with any weights."""
    request = AggregateRequest(_lift_batch, {"keep_groups": False}, response, ordered=True)
    batch = batches.stack((yield request).items)
    proxy = _PrecomputedModel(model, response, features.to_numpy(batch.X))
    return scorer(proxy, None, batch.target.to_native(), **metadata.get_metadata(batch))


def _is_metric(function: Any) -> bool:
    first = next(iter(inspect.signature(function).parameters), "")
    return first in ("y", "y_true") or function.__module__.startswith("sklearn.metrics.")


def _require_positive_class(label: Any, model: Any) -> None:
    classes = getattr(model, "classes_", None)
    labels = classes.tolist() if isinstance(classes, np.ndarray) else []
    if len(labels) == 2 and label not in (None, *labels):
        cause = f"pos_label={label!r} is not one of the classes, {labels}"
        raise DataError(f"{cause}; set it with make_scorer, or with --pos-label.")


def _require_defined(
    scorer: Any, response: ResponseMethod, context: ScoringContext
) -> FitGenerator[Any]:
    """Raise the errors that `scorer` would, by calling it on one row of each scored class."""
    y, _ = (yield LABEL_COUNTS).to_sorted()
    count = len(context.model.classes_)
    if response == "predict_proba":
        values = np.full((len(y), count), 1 / count)
    else:
        values = np.zeros((len(y), count) if count > 2 else len(y))
    weights = {"sample_weight": np.ones(len(y))} if context.weighted else {}
    with suppress_warnings():
        scorer(_PrecomputedModel(context.model, response, values), None, y, **weights)


def _get_default_scorer(model: Any) -> Any:
    """Return a scorer that equals `model.score`, or None if that method must be called."""
    last = metadata.get_final_estimator(model)
    method: Any = getattr(type(last), "score", None)
    # Methods are matched by name, because importing their classes would slow every job's start.
    match getattr(method, "__module__", "").startswith("sklearn.") and method.__qualname__:
        case "BaseSearchCV.score" if last.refit and last.scoring is None:
            return _get_default_scorer(last.best_estimator_)
        case "BaseSearchCV.score" if last.refit:
            scorer = (
                last.scorer_.get(last.refit) if isinstance(last.scorer_, dict) else last.scorer_
            )
            return scorer if type(scorer) is Scorer else None
        case "LogisticRegressionCV.score":
            return last._get_scorer()
        case "RFE.score":
            return _get_default_scorer(last.estimator_)
    return metrics.get_scorer(_DEFAULT_SCORINGS.get(method))


def get_default_metric(model: Any) -> str:
    """Return the name of the metric that `model.score` computes, or "score" if it is unknown."""
    return _DEFAULT_SCORINGS.get(
        getattr(type(metadata.get_final_estimator(model)), "score", None), "score"
    )


def set_positive_label(scorer: Any, label: Any) -> Any:
    """Return `scorer` for the positive class `label`, if its metric has one."""
    if (
        type(scorer) is not Scorer
        or "pos_label" not in inspect.signature(scorer._score_func).parameters
    ):
        return scorer
    if scorer._kwargs.get("average", "binary") != "binary":
        return scorer
    (scorer := copy.copy(scorer))._kwargs = scorer._kwargs | {"pos_label": label}
    return scorer


def _get_response_method(scorer: Any, model: Any) -> ResponseMethod | None:
    requested: Sequence[Any] = np.atleast_1d(scorer._response_method).tolist()
    available = [name for name in requested if hasattr(model, name)]
    if not available:
        methods = " or ".join(requested)
        raise FoldwiseError(f"the metric needs {methods}, which the model does not have.")
    is_multioutput = isinstance(getattr(model, "classes_", None), list)  # its responses are lists
    is_supported = available[0] != "predict_log_proba" and not is_multioutput
    return available[0] if available[0] == "predict" or is_supported else None


def _find_monoid_metric(
    function: Any, options: dict[str, Any], response: ResponseMethod, context: ScoringContext
) -> FitGenerator[float] | None:
    if response == "predict":
        if function in classification.FUNCTIONS and context.target_count == 1:
            return classification.compute_score(function, options)
        if function in losses.MEAN_LOSSES and "multioutput" not in options:
            return losses.compute_mean_loss(function, options)
        is_supported = function in losses.SQUARED_ERRORS and not options
        return losses.compute_squared_error(function) if is_supported else None
    if context.target_count != 1 or not is_classifier(context.model):
        return None
    classes = context.model.classes_
    is_probability_loss = function in losses.PROBABILITY_LOSSES and response == "predict_proba"
    if is_probability_loss and options.keys() <= {"pos_label"}:
        is_inferred = options.get("pos_label") is None and not context.allow_missing_classes
        return losses.compute_probability_loss(function, classes, is_inferred)
    names = options.keys() - {"pos_label"}
    has_supported_options = all(options[name] in _RANKING_OPTIONS.get(name, ()) for name in names)
    if function in ranking.FUNCTIONS and has_supported_options:
        return ranking.compute_score(function, options, classes, response, context.memory_limit)
    return None


def _lift_batch(batch: Batch, keep_groups: bool) -> ListMonoid:
    extras = batch.extras.take_columns([0]).compact() if keep_groups and batch.extras else None
    return ListMonoid((replace(batch, fold=None, extras=extras),))


class _PrecomputedModel(BaseEstimator):
    """A proxy for `model` that returns precomputed `values` from its `response` method."""

    def __init__(self, model: Any, response: str, values: Any) -> None:
        self.model, self.response, self.values = model, response, values

    def __sklearn_tags__(self) -> Any:
        return get_tags(self.model)

    def __getattr__(self, name: str) -> Any:
        if name == "classes_":
            return self.model.classes_
        if name != self.response:
            raise AttributeError(name)

        def get_values(X: Any) -> Any:
            return self.values

        get_values.__name__ = name  # scorers dispatch on the method name
        return get_values
