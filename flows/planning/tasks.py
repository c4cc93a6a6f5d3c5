"""Tasks, as in the paper's Figure 4: `operation step(batches)\\holdout`."""

from collections.abc import Sequence
from typing import NamedTuple

from foldwise.flows.planning.plan import INP, Step
from foldwise.monoids.requests import AggregateRequest, Request

RESPONSE_METHODS = ("predict", "predict_proba", "decision_function")
APPLY_METHODS = ("transform", *RESPONSE_METHODS)
BATCH_OPERATIONS = ("scan", "split", *APPLY_METHODS)
_MAX_LABELS = 3


class Task(NamedTuple):
    """One logical unit of work.

    `batch` is None for all batches, and `fold` None for all rows, or all training rows if there is
    a holdout. With `prefix`, the task covers the batches up to `batch`. `training` asks an apply
    task for what `fit_transform` would give. `request` is what a train task computes.
    """

    operation: str
    step: Step
    batch: int | None = None
    fold: int | None = None
    holdout: int | None = None
    prefix: bool = False
    training: bool = False
    request: Request | None = None

    @property
    def inputs(self) -> tuple[Step, ...]:
        """preds(S): the steps whose output the task reads."""
        return (INP,) if self.input_kind == "source" else self.step.inputs

    @property
    def input_kind(self) -> str:
        return self.request.view if isinstance(self.request, AggregateRequest) else "input"

    @property
    def is_source(self) -> bool:
        """Whether the task's input is the same whichever fold is held out."""
        return not any(step.depends_on_training for step in self.inputs)

    @property
    def name(self) -> str:
        return f"{self.operation} {self.step.label}{self.scope_label}"

    @property
    def scope_label(self) -> str:
        holdout = "" if self.holdout is None else f"\\{get_fold_symbol(self.holdout)}"
        if self.prefix:
            return f"({'d0..' if self.batch else ''}d{self.batch}){holdout}"
        if self.batch is None and self.fold is None:
            return f"(d{holdout or '*'}){holdout}"
        return f"({get_fold_symbol(self.fold)}{'*' if self.batch is None else self.batch}){holdout}"


def get_fold_symbol(fold: int | None) -> str:
    """Return the paper's symbol: d for all rows, and e, f, g, ... for the folds."""
    if fold is None:
        return "d"
    return chr(ord("e") + fold) if fold < 22 else f"f{fold}_"


def get_fused_name(tasks: Sequence[Task]) -> str:
    """Return a name such as `to_monoid SimpleImputer+OrdinalEncoder`, with the last operation."""
    labels = list(dict.fromkeys(task.step.label.partition("#")[0] for task in tasks))
    suffix = [f"{len(labels) - _MAX_LABELS} more"] if len(labels) > _MAX_LABELS else []
    return f"{tasks[-1].operation} {'+'.join(labels[:_MAX_LABELS] + suffix)}"
