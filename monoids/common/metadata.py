"""Passing `sample_weight` and `groups` to estimators and scorers, as scikit-learn does.

With metadata routing enabled, each consumer's request decides. Otherwise every estimator and
scorer that accepts weights gets them, and every inner splitter that uses groups gets those.
A batch holds the groups in the first column of its `extras`.
"""

import inspect
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import sklearn
from sklearn.frozen import FrozenEstimator
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.batch import Batch
from foldwise.monoids.compat.sklearn import COMPOSITE_METHODS, WARN

WEIGHTS, GROUPS = "sample_weight", "groups"
# These classes forward a `sample_weight` argument of `fit` only if routing is enabled.
_ROUTING_ONLY_CLASSES = {
    "BaseThresholdClassifier",
    "ClassifierChain",
    "ColumnTransformer",
    "FeatureUnion",
    "OneVsOneClassifier",
    "OneVsRestClassifier",
    "OutputCodeClassifier",
    "Pipeline",
    "RFECV",
    "SequentialFeatureSelector",
}
# These take `**params` for a splitter, or pass them on unsliced with a subset of the rows.
_UNWEIGHTED_CLASSES = frozenset(
    {"IterativeImputer", "LarsCV", "OrthogonalMatchingPursuitCV", "SelfTrainingClassifier"}
)


class MetadataRequest(NamedTuple):
    """The `value` that `owner` has in `set_<method>_request`: True, False, None or an alias.

    `keyword` is the argument through which the outermost object takes the metadata for `owner`.
    """

    owner: Any
    method: str
    value: bool | str | None
    keyword: str


def is_routing_enabled() -> bool:
    return bool(sklearn.get_config()["enable_metadata_routing"])


def fit_with_metadata(estimator: Any, method: str, batch: Batch, **options: Any) -> Any:
    """Call `fit`, `fit_transform` or `partial_fit` with the batch's rows, weights and groups.

    `estimator` must be a clone: this may set the requests of the estimators inside it.
    """
    function, metadata = getattr(estimator, method), get_metadata(batch)
    if is_routing_enabled():
        caller = "fit" if method == "partial_fit" else method
        for name, values in metadata.items():
            options |= dict.fromkeys(_get_routed_keywords(estimator, caller, name), values)
        return function(*batch.native(), **options)
    if WEIGHTS in metadata and supports_weights(estimator):
        options[WEIGHTS] = metadata[WEIGHTS]
    if GROUPS in metadata and uses_groups(estimator) and _has_keyword(function, GROUPS):
        options[GROUPS] = metadata[GROUPS]
    routes_weights = WEIGHTS in options and needs_routing_for_weights(estimator)
    if not (routes_weights or (GROUPS in options and _needs_routing_for_groups(estimator))):
        return function(*batch.native(), **options)
    with sklearn.config_context(enable_metadata_routing=True, enable_metadata_auto_requests=True):
        if WEIGHTS in options:
            _request_weights(estimator)
        return function(*batch.native(), **options)


def get_score_keywords(scorer: Any, model: Any, name: str) -> set[str]:
    """Return the keywords by which `scorer`, or else `model.score`, takes the metadata `name`."""
    if is_routing_enabled():
        return _get_routed_keywords(scorer or model, "score", name)
    if name != WEIGHTS:
        return set()
    if hasattr(scorer, "_accept_sample_weight"):
        is_accepted = scorer._accept_sample_weight()
    else:
        function = scorer or getattr(get_final_estimator(model), "score", None)
        is_accepted = callable(function) and WEIGHTS in inspect.signature(function).parameters
    return {WEIGHTS} if is_accepted else set()


def get_metadata(batch: Batch) -> dict[str, Any]:
    """Return the batch's weights and groups under scikit-learn's names, as 1-D arrays."""
    groups = batch.extras and columns.to_numpy(batch.extras.columns[0])
    metadata = {WEIGHTS: batch.weights, GROUPS: groups}
    return {name: values for name, values in metadata.items() if values is not None}


def get_final_estimator(model: Any) -> Any:
    while hasattr(model, "steps"):
        model = model.steps[-1][1]
    return model


def get_requests(consumer: Any, method: str, name: str) -> list[MetadataRequest]:
    """Return the requests for the metadata `name` that a call of `consumer`'s `method` meets."""
    return list(_find_requests(get_routing_for_object(consumer), method, name, is_nested=False))


def has_weights_disabled(estimator: Any) -> bool:
    """Return whether routing is enabled and all of the estimator's requests for weights are False."""
    requests = get_requests(estimator, "fit", WEIGHTS) if is_routing_enabled() else []
    return {request.value for request in requests} == {False}


def supports_weights(estimator: Any) -> bool:
    """Return whether weights affect `fit` without routing: in a meta-estimator, every predictor's."""
    if has_fit_parameter(estimator, WEIGHTS):
        return True
    if not _has_keyword(estimator.fit, WEIGHTS) or _is_instance(estimator, _UNWEIGHTED_CLASSES):
        return False
    children = _get_children(estimator)
    if not hasattr(estimator, "predict"):
        return any(map(supports_weights, children))
    if hasattr(estimator, "steps"):
        return supports_weights(get_final_estimator(estimator))
    return all(supports_weights(child) for child in children if hasattr(child, "predict"))


def uses_groups(estimator: Any) -> bool:
    """Return whether the estimator, or one inside it, takes groups or has a splitter that may."""
    splitter = getattr(estimator, "cv", None)
    is_custom = hasattr(splitter, "get_n_splits") and _is_search(estimator)
    return (
        has_fit_parameter(estimator, GROUPS)
        or (is_custom and not type(splitter).__module__.startswith("sklearn."))
        or bool(get_routing_for_object(splitter).consumes("split", [GROUPS]))
        or any(map(uses_groups, _get_children(estimator)))
    )


def _get_routed_keywords(consumer: Any, method: str, name: str) -> set[str]:
    """An unset request counts as True, as in a direct call; a router raises its own error for one."""
    requests = get_requests(consumer, method, name)
    return {request.keyword for request in requests if request.value is not False}


def _find_requests(
    routing: Any, method: str, name: str, is_nested: bool
) -> Iterator[MetadataRequest]:
    if isinstance(routing, MetadataRouter):
        callers = (method, *COMPOSITE_METHODS.get(method, ()))
        for child_name, (mapping, child) in routing:
            is_child_nested = is_nested or child_name != "$self_request"
            for callee in dict.fromkeys(callee for caller, callee in mapping if caller in callers):
                yield from _find_requests(child, callee, name, is_child_nested)
    elif name in (requests := getattr(routing, method).requests):
        value = False if requests[name] == WARN else requests[name]
        keyword = value if is_nested and isinstance(value, str) else name
        callee = COMPOSITE_METHODS.get(method, [method])[0]
        yield MetadataRequest(routing.owner, callee, value, keyword)


def needs_routing_for_weights(estimator: Any) -> bool:
    """Return whether only routing takes `fit`'s weights to the estimators inside this one."""
    return not has_fit_parameter(estimator, WEIGHTS) and (
        _is_instance(estimator, _ROUTING_ONLY_CLASSES)
        or any(map(needs_routing_for_weights, _get_children(estimator)))
    )


def _needs_routing_for_groups(estimator: Any) -> bool:
    """Without routing, a search gives groups to its own splitter and to nothing inside it."""
    if _is_search(estimator):
        return any(map(uses_groups, _get_children(estimator)))
    return not has_fit_parameter(estimator, GROUPS)


def _request_weights(estimator: Any) -> None:
    for method in ("fit", "partial_fit", "score"):
        set_request = getattr(estimator, f"set_{method}_request", None)
        if set_request and WEIGHTS in inspect.signature(set_request).parameters:
            set_request(sample_weight=True)
    for child in _get_children(estimator):
        _request_weights(child)


def get_parameters(estimator: Any, deep: bool = True) -> dict[str, Any]:
    """Return `get_params()`, which a step of a pipeline need not have."""
    return estimator.get_params(deep=deep) if hasattr(estimator, "get_params") else {}


def _get_children(estimator: Any) -> list[Any]:
    """Return the estimators among the parameters that `fit` trains, a search's grid included."""
    if isinstance(estimator, FrozenEstimator):
        return []
    return list(_find_estimators(get_parameters(estimator, deep=False)))


def _find_estimators(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_estimators(item)
    elif hasattr(value, "fit") and hasattr(value, "get_params") and not isinstance(value, type):
        yield value


def _has_keyword(function: Any, name: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(item.name == name or item.kind is item.VAR_KEYWORD for item in parameters)


def _is_search(estimator: Any) -> bool:
    return _is_instance(estimator, {"BaseSearchCV"})


def _is_instance(estimator: Any, class_names: Collection[str]) -> bool:
    """Classes are matched by name, because importing all of them would slow every job's start."""
    return any(base.__name__ in class_names for base in type(estimator).__mro__)
