"""The flows that deployments run. Their entry points are `<this module>.fit`, `.cv` and so on."""

from functools import cache, partial
from inspect import Parameter, Signature
from typing import Annotated, Any

from prefect import Flow
from pydantic.fields import FieldInfo

from foldwise.flows.deployment.parameters import PARAMETER_MODELS, Parameters
from foldwise.flows.orchestration import run_in_current_flow
from foldwise.flows.orchestration.importing import import_modules
from foldwise.flows.runtime.tracker import Tracker
lazy from foldwise.flows.deployment.runs import run_deployed_job


def __getattr__(name: str) -> Flow[..., None]:
    """Create flows on demand: a parameter schema is slow to build, and a process needs only one."""
    if name not in PARAMETER_MODELS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return get_flow(name)


@cache
def get_flow(kind: str) -> Flow[..., None]:
    """Return the flow `foldwise-<kind>`, whose parameters are those of that kind of job."""
    model = PARAMETER_MODELS[kind]
    name, summary = f"foldwise-{kind}", model.__doc__

    def run_job(**settings: Any) -> None:
        run_in_current_flow(partial(_run_job, model.from_settings(settings)))

    # Prefect builds the UI's form from the function's signature and docstring.
    arguments = (f"    {key}: {field.description}\n" for key, field in model.model_fields.items())
    run_job.__doc__ = f"{summary}\n\nArgs:\n{''.join(arguments)}"
    run_job.__name__ = run_job.__qualname__ = kind
    vars(run_job)["__signature__"] = _build_signature(model)
    # Prefect's validation would log rejected parameters, which may contain credentials.
    return Flow(
        run_job, name=name, description=summary, validate_parameters=False, persist_result=False
    )


def _run_job(parameters: Parameters, tracker: Tracker) -> None:
    # Deferred until here, so that deploying a flow does not import scikit-learn.
    import_modules("foldwise.flows.deployment.runs")
    run_deployed_job(parameters, tracker)


def _build_signature(model: type[Parameters]) -> Signature:
    """Return a signature with the required fields first, and those common to all jobs last."""
    fields, common_fields = model.model_fields, Parameters.model_fields
    names = sorted(fields, key=lambda name: (not fields[name].is_required(), name in common_fields))
    return Signature([_create_parameter(name, fields[name]) for name in names])


def _create_parameter(name: str, field: FieldInfo) -> Parameter:
    default = Parameter.empty if field.is_required() else field.default
    annotation: Any = Annotated[field.annotation, field]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
