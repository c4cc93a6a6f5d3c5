"""Pydantic models of each job's parameters: the keys of a job file and the form in Prefect's UI."""

import difflib
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from foldwise.backends.errors import FoldwiseError
from foldwise.backends.runtime.sizes import parse_size
from foldwise.flows.deployment.credentials import reject_credentials
from foldwise.flows.deployment.descriptions import DESCRIPTIONS
from foldwise.flows.reporting.masking import SECRET_NAME_PATTERN, SECRET_URL_PATTERN
from foldwise.flows.runtime import options
from foldwise.storage.sources.options import ReadOptions


def _validate_size(text: str) -> str:
    parse_size(text)
    return text


def _create_field(name: str, default: Any = ..., **constraints: Any) -> Any:
    return Field(default, description=DESCRIPTIONS[name], **constraints)


_NoCredentials = AfterValidator(reject_credentials)
_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value)
# With these in a deployment's JSON schema, the server rejects a credential before storing it.
_NO_SECRET_URL: dict[str, Any] = {"not": {"type": "string", "pattern": SECRET_URL_PATTERN}}
_NO_SECRET_NAME: dict[str, Any] = {
    "propertyNames": {"not": {"pattern": SECRET_NAME_PATTERN}},
    "additionalProperties": _NO_SECRET_URL,
}

Url = Annotated[str, _NoCredentials, Field(min_length=1, json_schema_extra=_NO_SECRET_URL)]
Urls = Annotated[list[Url], _OneOrMore]
Fraction = Annotated[float, Field(gt=0, lt=1)]
ImportPath = Annotated[Url, Field(pattern=r":\w+$")]
Names = Annotated[list[str], _OneOrMore]
Settings = Annotated[dict[str, Any], _NoCredentials, Field(json_schema_extra=_NO_SECRET_NAME)]


class StrictModel(pydantic.BaseModel):
    """A model whose one-line errors name the invalid key and omit its value, which may be secret."""

    model_config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Validate `settings`. Raise FoldwiseError for the most informative validation error."""
        try:
            return cls.model_validate(settings)
        except pydantic.ValidationError as error:
            # A misspelled key is also reported as missing, and validators say more than type checks.
            rank = {"extra_forbidden": 0, "value_error": 1}
            detail = min(error.errors(), key=lambda item: rank.get(item["type"], 2))
        key = ".".join(part for part in detail["loc"] if isinstance(part, str) and "[" not in part)
        reason = detail["msg"].removeprefix("Value error, ").rstrip(".")
        if detail["type"] == "missing":
            reason = "this key is required"
        elif detail["type"] == "extra_forbidden":
            valid_keys = [*cls.model_fields, *(f"reading.{name}" for name in _READ_FIELDS)]
            matches = difflib.get_close_matches(key, valid_keys, n=1, cutoff=0.55)
            reason = f"there is no such key; use {' or '.join(matches or cls.model_fields)}"
        raise FoldwiseError(f"{key}: {reason}." if key else f"{reason}.")

    def to_settings(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as JSON values."""
        return self.model_dump(mode="json", exclude_defaults=True)


class _ReadParametersBase(StrictModel):
    @model_validator(mode="after")
    def _validate_read_options(self) -> Self:
        ReadOptions.from_mapping(self.to_settings())
        return self


def _create_read_field(metadata: Mapping[str, Any]) -> tuple[Any, Any]:
    annotation: Any = {list: Names, dict: dict[str, str]}.get(metadata["kind"], metadata["kind"])
    if metadata["secret"]:
        annotation = Settings
    elif metadata["choices"] and annotation is str:
        annotation = Literal[metadata["choices"]]
    return annotation | None, Field(None, description=metadata["help"])


_READ_FIELDS: dict[str, Any] = {
    option.name: _create_read_field(option.metadata) for option in fields(ReadOptions)
}
ReadParameters = pydantic.create_model(
    "Reading", __base__=_ReadParametersBase, __module__=__name__, **_READ_FIELDS
)


class Parameters(StrictModel):
    data: Urls = _create_field("data", min_length=1)
    memory: Annotated[str, AfterValidator(_validate_size)] | None = _create_field("memory", None)
    store: Url | None = _create_field("store", None)
    backend: options.Backend = _create_field("backend", "pandas")
    fuse: options.Fuse = _create_field("fuse", options.Options.fuse)
    priority: options.Priority = _create_field("priority", options.Options.priority)
    reading: ReadParameters | None = _create_field("reading", None)  # type: ignore[valid-type]


class Training(Parameters):
    target: str | None = _create_field("target", None)
    pipeline: ImportPath | None = _create_field("pipeline", None)
    task: options.TaskType | None = _create_field("task", None)
    model: options.ModelType | None = _create_field("model_type", None)
    sample_weight: str | None = _create_field("sample_weight", None)
    groups: str | None = _create_field("groups", None)
    early_stopping: Fraction | Urls | None = _create_field("early_stopping", None)
    scoring: Names = _create_field("scoring", [])
    pos_label: str | None = _create_field("pos_label", None)

    @model_validator(mode="after")
    def _require_target_or_pipeline(self) -> Self:
        if self.target is None and self.pipeline is None:
            raise ValueError("target: name the column to predict, or set pipeline")
        return self


class Fit(Training):
    """Train a pipeline, and publish the model as a new version."""

    models: Url = _create_field("models")
    validation: Urls = _create_field("validation", [])
    regime: options.FitRegime = _create_field("fit_regime", "full-transform")

    @model_validator(mode="after")
    def _require_validation_for_scoring(self) -> Self:
        if self.scoring and not self.validation:
            raise ValueError("scoring: name held-out data to score on, under validation")
        return self


class CrossValidate(Training):
    """Cross-validate a pipeline."""

    cv: str = _create_field("cv", "5")
    shuffle: bool = _create_field("shuffle", False)
    regime: options.CrossValidationRegime = _create_field("cv_regime", "in-fold")


class Search(CrossValidate):
    """Find the best parameters, and publish the best model as a new version."""

    grid: Settings | list[Settings] | ImportPath | None = _create_field("grid", None)
    n_iter: int | None = _create_field("n_iter", None, gt=0)
    halving: bool = _create_field("halving", False)
    models: Url | None = _create_field("models", None)


class Predict(Parameters):
    """Apply a saved model to every row."""

    model: Url = _create_field("model")
    output: Url = _create_field("output")
    method: options.PredictMethod = _create_field("method", "predict")
    keep: Names = _create_field("keep", [])


PARAMETER_MODELS: dict[str, type[Parameters]] = {
    "fit": Fit,
    "cv": CrossValidate,
    "search": Search,
    "predict": Predict,
}
