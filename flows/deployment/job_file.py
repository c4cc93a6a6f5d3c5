"""The YAML job file of `foldwise serve`: a job, its parameters and its schedule."""

import re
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import available_timezones

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.deployment.object_loader import load_object
from foldwise.flows.deployment.parameters import PARAMETER_MODELS, StrictModel
from foldwise.monoids.metrics.scorers import resolve_scorers
from foldwise.storage.output import writers

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def _parse_interval(value: object) -> timedelta:
    if not (match := re.fullmatch(r"([1-9]\d{0,7}) ?([smhd]?)", str(value))):
        raise ValueError("write it like 90s, 15m, 6h or 1d")
    return timedelta(seconds=int(match[1]) * _SECONDS_PER_UNIT[match[2]])


def _validate_timezone(name: str) -> str:
    if name not in available_timezones():
        raise ValueError("there is no such zone; write it like Europe/Paris")
    return name


class DeploymentConfig(StrictModel):
    """The job type, name and schedule. Without a schedule, the job runs only on request."""

    job: Literal["fit", "cv", "search", "predict"]
    name: str = Field(pattern=r"^[^/%&<>]+$")
    cron: str | None = None
    interval: Annotated[timedelta, BeforeValidator(_parse_interval)] | None = None
    timezone: Annotated[str, AfterValidator(_validate_timezone)] = "UTC"

    @model_validator(mode="after")
    def _require_one_schedule(self) -> Self:
        if self.cron is not None and self.interval is not None:
            raise ValueError("interval: give either this or cron")
        return self


@dataclass(frozen=True)
class JobFile:
    """A validated job file. Relative paths in `parameters` start from the directory of `path`."""

    path: Path
    config: DeploymentConfig
    parameters: dict[str, Any]


def read_job_file(path: Path) -> JobFile:
    """Parse and validate the job file at `path`, without opening data that may not exist yet."""
    try:
        settings = {"name": path.stem} | _load_settings(path)
        keys = [key for key in DeploymentConfig.model_fields if key in settings]
        config = DeploymentConfig.from_settings({key: settings.pop(key) for key in keys})
        parameters = PARAMETER_MODELS[config.job].from_settings(settings).to_settings()
        with chdir(path.parent):
            _validate_references(parameters)
    except FoldwiseError as error:
        raise FoldwiseError(f"{path}: {error}") from error.__cause__
    return JobFile(path, config, parameters)


def _load_settings(path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise FoldwiseError(f"{error.strerror}; check the path.") from None
    except yaml.MarkedYAMLError as error:
        # str(error) quotes the line, which may contain a credential.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise FoldwiseError(f"line {line} is not YAML ({error.problem}).") from None
    except yaml.YAMLError:
        settings = None
    if not isinstance(settings, dict):
        raise FoldwiseError("expected lines of `key: value`, such as `job: fit`.")
    return settings


def _validate_references(parameters: dict[str, Any]) -> None:
    """Check that the import paths, metric names and output format in `parameters` are valid."""
    validators: dict[str, Callable[[Any], object]] = {
        "pipeline": load_object,
        "cv": lambda cv: (cv.isdigit() and int(cv) > 1) or load_object(cv),
        "grid": lambda grid: isinstance(grid, str) and load_object(grid),
        "scoring": resolve_scorers,
        "output": writers.check_output_format,
    }
    for key in validators.keys() & parameters.keys():
        try:
            validators[key](parameters[key])
        except Exception as error:  # the user's module may raise anything
            raise FoldwiseError(f"{key}: {error}") from error
