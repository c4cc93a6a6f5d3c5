"""The interface through which a meta-estimator trains its parts on its own input.

A part may be a pipeline or another meta-estimator. It is planned and trained like a job's pipeline,
so a meta-estimator's operator repeats none of the logic of its parts.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.features import Features
from foldwise.monoids.operator import Fidelity, Kernel
from foldwise.monoids.requests import AggregateRequest, FitGenerator, request_summary


class FittedPart(ABC):
    """A fitted `estimator` with the kernels of its steps. It can be pickled and hashed."""

    estimator: Any

    @abstractmethod
    def apply(self, method: str, batch: Batch) -> Features:
        """Return the output of `method` for a batch of the input on which the part was fitted."""


class StepInput(ABC):
    """The training rows of a step, after the fitted steps before it. Methods block until done."""

    @property
    @abstractmethod
    def example(self) -> Batch:
        """A few of the rows."""

    @property
    @abstractmethod
    def fidelities(self) -> set[Fidelity]:
        """The fidelities of the steps fitted so far, on this input or on one derived from it."""

    @abstractmethod
    def fit(self, *estimators: Any) -> list[FittedPart]:
        """Fit a copy of each of `estimators`. They share passes and equal steps."""

    @abstractmethod
    def run_together[T](self, pairs: Iterable[tuple[StepInput, FitGenerator[T]]]) -> list[T]:
        """Run each generator on its input, in shared passes, and return their results.

        The inputs may differ only by `transform` and `append_model`, and as folds of one `split`.
        """

    def run[T](self, generator: FitGenerator[T]) -> T:
        """Return the result of `generator`, whose requests read these rows."""
        return self.run_together([(self, generator)])[0]

    def aggregate(self, request: AggregateRequest) -> Any:
        """Return the summary of these rows that `request` describes."""
        return self.run(request_summary(request))

    @abstractmethod
    def map_metadata(self, function: Callable[[Batch], Batch]) -> StepInput:
        """Return the input with the targets and weights that `function` gives each batch."""

    @abstractmethod
    def transform(self, kernel: Kernel, training_kernel: Kernel | None = None) -> StepInput:
        """Return the input after the row-wise `kernel`.

        `training_kernel` replaces it for these rows, but not for separate validation data.
        """

    @abstractmethod
    def append_model(self, model: Any) -> StepInput:
        """Return an input on which requests can read the responses of the fitted `model`."""

    @abstractmethod
    def split(self, cv: Any, is_classifier: bool) -> InputFolds:
        """Return the folds that scikit-learn makes of these rows for the parameter `cv`."""


class InputFolds(ABC):
    """The splits of a `StepInput`.

    `training` and `test` have an input per split. They and `all_rows` are only for `run_together`.
    """

    all_rows: StepInput
    training: Sequence[StepInput]
    test: Sequence[StepInput]

    @abstractmethod
    def fit(self, *estimators: Any) -> list[list[FittedPart]]:
        """Return, for each split, a copy of each of `estimators` fitted on its training rows."""

    @abstractmethod
    def cross_validate(self, estimators: Sequence[Any], **options: Any) -> list[dict[str, Any]]:
        """Return the result of `foldwise.cross_validate` with `options` for each estimator."""

    @abstractmethod
    def combine_kernels(self, kernels: Sequence[Kernel]) -> Kernel:
        """Return a training kernel that applies `kernels[h]` to the test rows of split `h`."""
