"""Attribution of exceptions to pipeline steps, and the policy that decides whether they end a job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from foldwise.backends.errors import BudgetError, ClusterError, FoldwiseError, StoreError
from foldwise.flows.planning.plan import Step
from foldwise.monoids.rowwise import RowDependenceError
from foldwise.storage.sources.source import SchemaChangedError

# No step is responsible for these, so they are never wrapped.
_IO_ERRORS = (ClusterError, OSError, SchemaChangedError, StoreError)
# Resource and restart exceptions. They propagate regardless of `error_score`.
_FATAL_ERRORS = (BudgetError, MemoryError, RowDependenceError, *_IO_ERRORS)


class StepError(Exception):
    """Carries a step's `error` from `attribute_errors` to the enclosing `handle_step_errors`.

    Users never see this class: they get `error`, which keeps its type and names the step.
    """

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


@contextmanager
def attribute_errors(step: Step, clarify: Callable[[Exception], Exception]) -> Iterator[None]:
    """Add the name of `step` to `clarify(error)`, and raise that as a `StepError`."""
    try:
        yield
    except (StepError, *_IO_ERRORS):
        raise
    except Exception as original:
        if (error := clarify(original)) is not original:
            error.__cause__ = original
        # One exception object may be raised once per holdout, and must name the step only once.
        note = f"Raised by {step}.".replace("Step", "step", 1)
        if isinstance(error, FoldwiseError):
            error.args = (f"{step}: {str(error).removeprefix(f'{step}: ')}",)
        elif note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise StepError(error) from None


@contextmanager
def handle_step_errors(
    strict: bool = True, on_failure: Callable[[Exception], None] = lambda error: None
) -> Iterator[None]:
    """Unwrap a `StepError`. Raise its error if `strict` or fatal, and otherwise call `on_failure`."""
    try:
        yield
    except StepError as wrapper:
        error, context = wrapper.error, wrapper.error.__context__
        if strict or isinstance(error, _FATAL_ERRORS):
            try:
                raise error
            finally:
                error.__context__ = context  # `raise` has replaced it with the wrapper
        on_failure(error.with_traceback(None))  # the frames would keep entire batches alive
