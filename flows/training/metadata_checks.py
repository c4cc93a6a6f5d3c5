"""Validation of a job's `sample_weight` and `groups` against its steps and scorers before it runs."""

import warnings
from collections.abc import Mapping
from typing import Any

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.data.dataset import ColumnRoles
from foldwise.flows.planning.plan import INP, PlannedEstimator, Step
from foldwise.monoids.common import metadata
from foldwise.monoids.common.masking import BatchField
from foldwise.monoids.common.metadata import GROUPS, WEIGHTS

#: Each estimator or scorer, with the name of its method that receives metadata.
type _Consumers = list[tuple[Any, str]]


def get_masked_fields(step: Step, roles: ColumnRoles) -> tuple[BatchField, ...]:
    """Return the fields of a batch that the step must not see in training."""
    fields: list[BatchField] = []
    if _is_trained(step):
        estimator = step.operator.estimator
        if roles.weights is not None and metadata.has_weights_disabled(estimator):
            fields.append("weights")
        if roles.extras and roles.groups is None and metadata.uses_groups(estimator):
            fields.append("extras")  # protected columns, which it would take for the groups
    return tuple(fields)


def validate_fit_metadata(pipeline: PlannedEstimator, roles: ColumnRoles) -> None:
    """Raise FoldwiseError if training would ignore the weights or a request is ambiguous."""
    if not metadata.is_routing_enabled():
        _require_weighted_model(pipeline, roles)
        return
    is_direct_call = pipeline.output.inputs == (INP,)
    _validate_requests(_get_fit_consumers(pipeline), roles, allow_unset=is_direct_call)


def validate_cv_metadata(
    candidate: Any, pipeline: PlannedEstimator, scorers: Mapping[str, Any], roles: ColumnRoles
) -> None:
    """Validate a candidate and the scorers. With routing, only the scorers may request weights."""
    if metadata.is_routing_enabled():
        consumers = [(scorer or candidate, "score") for scorer in scorers.values()]
        _validate_requests([*_get_fit_consumers(pipeline), *consumers], roles, allow_unset=False)
    elif _get_fit_consumers(pipeline):
        _require_weighted_model(pipeline, roles)
    warn_unweighted_scorers(candidate, scorers, roles)


def warn_unweighted_scorers(model: Any, scorers: Mapping[str, Any], roles: ColumnRoles) -> None:
    """Warn, as GridSearchCV does, of each scorer that has no way to take the weights."""
    for name, scorer in scorers.items() if roles.weights is not None else ():
        if metadata.is_routing_enabled():
            is_supported = bool(metadata.get_requests(scorer or model, "score", WEIGHTS))
        else:
            is_supported = bool(metadata.get_score_keywords(scorer, model, WEIGHTS))
        if not is_supported:
            warnings.warn(
                f"The metric {name!r} does not take sample_weight, so it ignores "
                f"sample_weight={roles.weights!r}. Use scoring=make_scorer(...) on a function "
                "that has that parameter.",
                stacklevel=1,
            )


def _is_trained(step: Step) -> bool:
    return step.operator.requires_fit and hasattr(step.operator.estimator, "fit")


def _get_fit_consumers(pipeline: PlannedEstimator) -> _Consumers:
    return [
        (step.operator.estimator, "fit" if step is pipeline.output else "fit_transform")
        for step in pipeline.output.upstream
        if _is_trained(step)
    ]


def _require_weighted_model(pipeline: PlannedEstimator, roles: ColumnRoles) -> None:
    output = pipeline.output
    is_predictor = hasattr(output.operator.estimator, "predict") and output.operator.requires_fit
    steps = [output] if is_predictor else output.upstream
    estimators = [step.operator.estimator for step in steps if _is_trained(step)]
    if roles.weights is None or any(map(metadata.supports_weights, estimators)):
        return
    raise FoldwiseError(
        f"{output} takes no weights; leave out sample_weight={roles.weights!r}, or use a step that "
        "does. To weight only some steps or metrics, enable scikit-learn's metadata routing."
    )


def _validate_requests(consumers: _Consumers, roles: ColumnRoles, allow_unset: bool) -> None:
    for name, column in ((WEIGHTS, roles.weights), (GROUPS, roles.groups)):
        if column is None:
            continue
        requests = [
            request
            for consumer, method in consumers
            for request in metadata.get_requests(consumer, method, name)
            if request.value is not False
        ]
        for request in requests:
            if request.value in (True, column) or (request.value is None and allow_unset):
                continue
            state = "is unset" if request.value is None else f"has the alias {request.value!r}"
            raise FoldwiseError(
                f"Metadata routing is enabled and {name}={column!r} is given, but the request of "
                f"{request.owner!r:.80} {state}. Call its set_{request.method}_request({name}=...) "
                "with True, False or the column's name."
            )
        if name == WEIGHTS and not requests:
            raise FoldwiseError(
                f"Metadata routing is enabled, and nothing requests sample_weight={column!r}. "
                "Leave it out, or call set_fit_request(sample_weight=True) on a step."
            )
