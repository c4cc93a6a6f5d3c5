"""The options of every job.

Signatures, docstrings, command-line flags and deployment parameters are derived from `Options`.
`foldwise --help` imports this module, so it must not import a numerical library.
"""

# `_create_field` returns a `dataclasses.field`, so it is a valid default.
# ruff: noqa: RUF009

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, Literal, TypedDict, get_args

from foldwise.backends.errors import FoldwiseError
from foldwise.backends.runtime.sizes import parse_size

Backend = Literal["pandas", "spark"]
Fuse = Literal["auto"] | bool
Priority = Literal["resource-aware", "step", "batch"]
# Choices of the parameters that only some jobs have.
TaskType = Literal["classification", "regression"]
ModelType = Literal["linear", "boosting", "forest"]
FitRegime = Literal["full-transform", "partial-transform"]
CrossValidationRegime = Literal["in-fold", "out-of-fold"]
PredictMethod = Literal["predict", "predict_proba", "decision_function", "transform"]


def _create_field(default: Any, text: str, metavar: str | None = None, choices: Any = None) -> Any:
    metadata = {"help": text, "metavar": metavar, "choices": get_args(choices) or None}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    """Validated job options. A field's metadata holds its `help`, `metavar` and `choices`."""

    memory: int | str | None = _create_field(
        None,
        "Limit on the peak resident memory of the whole process, in bytes or as a size such as "
        "'2GB'. By default, the current size of the process plus half of the free memory.",
        "SIZE",
    )
    store: str | PathLike[str] | None = _create_field(
        None,
        "Directory or fsspec URL for cached results and spilled batches. By default, a private "
        "directory in the user's cache.",
        "URL",
    )
    backend: Backend | None = _create_field(
        None,
        "Where batches are computed. By default, Spark for Spark data and pandas otherwise.",
        choices=Backend,
    )
    orchestrate: bool = _create_field(True, "Whether to run the job as a Prefect flow.")
    fuse: Fuse = _create_field(
        "auto",
        "Whether to merge the tasks on one batch into one Prefect task. By default, they are "
        "merged in graphs of more than 200 tasks and in jobs that run without Prefect.",
    )
    priority: Priority = _create_field(
        "resource-aware",
        "Order in which ready tasks run. It does not affect the result.",
        choices=Priority,
    )
    sample_weight: Hashable | None = _create_field(
        None, "Name of the column of sample weights. It is not used as a feature."
    )
    groups: Hashable | None = _create_field(
        None,
        "Name of the column of group labels, which keep rows in the same cross-validation fold. "
        "It is not used as a feature.",
    )
    progress: bool | None = _create_field(
        None, "Whether to show progress bars. By default, they are shown on a terminal."
    )
    collect: bool = _create_field(
        True, "Whether a step may be fitted in memory if its input is within the memory limit."
    )
    algebra: bool = _create_field(
        True,
        "Whether to train linear pipelines in one pass from a Gram matrix. It affects only "
        "rounding and the number of passes.",
    )

    def __post_init__(self) -> None:
        require_choice("backend", self.backend, (None, *get_args(Backend)))
        require_choice("fuse", self.fuse, ("auto", True, False))
        require_choice("priority", self.priority, get_args(Priority))
        if self.memory is not None:
            parse_size(self.memory)
        for name in ("sample_weight", "groups"):
            if not isinstance(value := getattr(self, name), str | int | None):
                raise FoldwiseError(
                    f"{name}= takes the name of a column of the data, got {type(value).__name__}."
                )

    @classmethod
    def from_kwargs(cls, kwargs: Mapping[str, Any]) -> Options:
        """Create options from keyword arguments. Raise TypeError for an unknown name."""
        valid_names = [option.name for option in fields(cls)]
        for name in kwargs.keys() - valid_names:
            raise TypeError(
                f"{name!r} is not a keyword of this job. Every job takes {', '.join(valid_names)}; "
                "pass read options to foldwise.read."
            )
        return cls(**{name: _unbox_scalar(value) for name, value in kwargs.items()})


# Type checkers cannot derive keyword arguments from a dataclass. A test compares the two classes.
class JobOptions(TypedDict, total=False):
    """Type of the keyword options of every job. `help(foldwise.fit)` describes each of them."""

    memory: int | str | None
    store: str | PathLike[str] | None
    backend: Backend | None
    orchestrate: bool
    fuse: Fuse
    priority: Priority
    sample_weight: Hashable | None
    groups: Hashable | None
    progress: bool | None
    collect: bool
    algebra: bool


def _unbox_scalar(value: Any) -> Any:
    """Convert a NumPy scalar to a Python scalar, without importing NumPy."""
    return value.item() if getattr(value, "shape", None) == () else value


def require_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Raise FoldwiseError unless `value`, the argument for parameter `name`, is in `choices`."""
    if value not in choices:
        raise FoldwiseError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")
