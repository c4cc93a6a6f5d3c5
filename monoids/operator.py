"""The operator base class, which defines how an estimator is trained from summaries and applied."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from sklearn.base import clone

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.features import Features
from foldwise.backends.errors import BudgetError
from foldwise.backends.runtime.sizes import format_size
from foldwise.backends.runtime.warning_filters import ignore_warnings
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.validation import Validation

type Fidelity = Literal["exact", "converged", "equivalent", "in-memory", "sequential"]
type AlgebraRole = Literal["affine", "categorical", "gram"] | None
type Kernel = Callable[..., Features]


@dataclass(frozen=True)
class FitContext:
    """The information that an operator has before it reads any data.

    Attributes
    ----------
    example : Batch
        A few rows of the step's input. Use only their layout, because they may be test rows.
    memory_limit : int
        The bytes that the step may use.
    allow_collect : bool
        Whether the step may load all rows into memory.
    has_consumers : bool
        Whether a later step reads this step's output.
    extra_memory : int
        The additional bytes that the step may use while no batch is being read.
    column_names : sequence
        The user's names for the input columns, for error messages.
    model_count : int
        The number of fitted copies of the step that the job retains, one per holdout.
    sample : Batch or None
        The first rows of the step's input, for estimates before the job starts, or None.
    validation : Validation or None
        The rows on which a boosted model decides when to stop, if the job has `validation`.

    Examples
    --------
    >>> import foldwise as fw
    >>> class LayoutOperator(fw.Operator):
    ...     def from_monoid(self, summary, context):
    ...         return self.fit_witness(context.example)
    """

    example: Batch
    memory_limit: int
    allow_collect: bool = True
    has_consumers: bool = True
    extra_memory: int = 0
    column_names: Sequence[Hashable] = ()
    model_count: int = 1
    sample: Batch | None = None
    validation: Validation | None = None

    @property
    def width(self) -> int:
        """The number of input columns."""
        return int(self.example.X.shape[1])

    @property
    def is_sparse(self) -> bool:
        return features.is_sparse(self.example.X)

    @property
    def is_weighted(self) -> bool:
        return self.example.weights is not None

    def repeat_example(self, row_count: int) -> Batch:
        """Return a batch of `row_count` rows that cycles through the rows of `example`."""
        return self.example.take(np.arange(row_count) % len(self.example))


@dataclass(frozen=True)
class FitResult:
    """The return value of `Operator.learn` if it must report more than the fitted estimator.

    Parameters
    ----------
    estimator : estimator
        The fitted estimator.
    fidelity : {"exact", "converged", "equivalent", "in-memory", "sequential"}
        The fidelity of this fit, which overrides `Operator.fidelity`.
    training_kernel : callable, optional
        Maps a batch of training rows to its output, if `fit_transform` differs from `transform`.
        Later steps then receive those rows in data set order.

    Examples
    --------
    >>> from sklearn.preprocessing import StandardScaler
    >>> FitResult(StandardScaler().fit([[0], [2]]), "in-memory").fidelity
    'in-memory'
    """

    estimator: Any
    fidelity: Fidelity
    training_kernel: Kernel | None = None


class Operator:
    """Base class for training one class of estimator out of core.

    Define `to_monoid` (the paper's lift) and `from_monoid` (lower). To share summaries with other
    steps or to make several passes, override `learn` instead. Then apply `register`.

    Parameters
    ----------
    estimator : estimator
        The unfitted estimator, which the operator must not modify.

    Attributes
    ----------
    convergent : bool, default=False
        Whether fits on different batches give similar outputs with the same columns. This allows
        the step in the partial-transform and out-of-fold regimes.

    Examples
    --------
    >>> import foldwise as fw
    >>> class RowCount(fw.Monoid):
    ...     value: int
    ...
    ...     def combine(self, other):
    ...         return RowCount(self.value + other.value)
    >>> class RowCountOperator(fw.Operator):
    ...     def to_monoid(self, batch):
    ...         return RowCount(len(batch))
    ...
    ...     def from_monoid(self, summary, context):
    ...         fitted = self.fit_witness(context.example)
    ...         fitted.n_samples_seen_ = summary.value
    ...         return fitted
    """

    fidelity: Fidelity = "exact"
    #: The range of passes over the step's input, not counting `prefetch_requests`. `max_passes` is
    #: None if the step iterates. The class covers all parameters, and an instance may narrow the
    #: range. Fallbacks for very wide or ill-conditioned input may take more passes.
    min_passes: int = 1
    max_passes: int | None = 1
    #: Whether fits on different batches give similar outputs with the same columns.
    convergent: bool = False
    #: Whether the estimator draws random numbers. A job then seeds it if `random_state` is None.
    uses_random_state: bool = False
    #: Requests on the target that `learn` will yield. They are added to the job's first pass.
    prefetch_requests: tuple[AggregateRequest, ...] = ()
    #: The role in `common.algebra`: each output column is an "affine" map of one input column, or
    #: any function of one "categorical" column; or the step is trained from a "gram" summary.
    algebra: AlgebraRole = None
    #: Whether the step has a training task. Stateless and pretrained steps have none.
    requires_fit = True
    #: Whether `transform` is known to process each row independently. If False, jobs test that.
    is_rowwise = True
    #: Whether another order of the rows only changes the random draws, so the result is equivalent.
    allows_reordering = False
    #: Whether `learn` reads `FitContext.validation`, for early stopping.
    uses_validation = False
    #: Whether the rule of `get_stopping_rule` has no rows to evaluate without `validation`.
    requires_validation = False

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        """Return whether the operator supports the parameters of `estimator`.

        Parameters
        ----------
        estimator : estimator
            An unfitted instance of a registered class.

        Returns
        -------
        bool
            If False, the step falls back to another operator or is fitted in memory.
        """
        return True

    def to_monoid(self, batch: Batch) -> Any:
        """Summarize one batch. This method may run on several threads at once.

        Parameters
        ----------
        batch : Batch
            At least one row. `batch.native()` returns X and y as scikit-learn would receive
            them, and `batch.weights` is the sample weights or None.

        Returns
        -------
        Monoid or tuple of Monoid
            The summary of the batch.
        """
        raise NotImplementedError

    def from_monoid(self, summary: Any, context: FitContext) -> Any:
        """Build the fitted estimator from the summary of all batches.

        Parameters
        ----------
        summary : Monoid or tuple of Monoid
            The results of `to_monoid`, combined in row order.
        context : FitContext
            The input layout and memory limit of the step.

        Returns
        -------
        estimator
            A fitted copy of `self.estimator`.
        """
        raise NotImplementedError

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        """Train the estimator by yielding requests and receiving their results.

        Parameters
        ----------
        context : FitContext
            The input layout and memory limit of the step.

        Returns
        -------
        FitGenerator
            A generator that returns the fitted estimator or a `FitResult`. Each `yield` costs at
            most one pass, which all folds, candidates and steps share.
        """
        summary = yield AggregateRequest(self.to_monoid, ordered=True)
        return self.from_monoid(summary, context)

    def get_stopping_rule(self) -> str | None:
        """Return the parameter that enables early stopping, as "name=value", if it is set."""
        return None

    def estimate_summary_memory(self, width: int, classes: int = 1) -> int:
        """Return the bytes needed to train on `width` columns, or 0 if they are negligible."""
        return 0

    def apply_estimator(self, fitted: Any, method: str, *inputs: Batch) -> Features:
        """Return the output of the estimator's `method` for the batch."""
        return features.wrap(getattr(fitted, method)(features.to_native(inputs[0].X)))

    def get_fingerprint_state(self, fitted: Any) -> Any:
        """Return all state that the step's output depends on, other than its input."""
        return fitted

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        """Return a faster function with the same values as `fitted`'s `method`, or None.

        The caller converts its output to the estimator's column names, dtypes and sparsity.
        """
        return None

    def estimate_working_width(self, fitted: Any) -> int | None:
        """Return the temporary values per row that `fitted` allocates, or None to measure them."""
        classes = getattr(fitted, "classes_", None)
        return 0 if classes is None else len(classes)

    def get_required_columns(self, names: Sequence[Hashable]) -> Sequence[Hashable]:
        """Return the subset of the training columns `names` that new data must contain."""
        return names

    def get_nnz_bounds(self, fitted: Any) -> tuple[int, int] | None:
        """Return the minimum and maximum stored values per row of sparse output, or None."""
        return None

    def fit_witness(self, dummy_batch: Batch, y: Any = None, **parameters: Any) -> Any:
        """Fit a clone of the estimator on a few rows with its `fit` method.

        This validates the parameters and sets the feature names and private attributes. The caller
        then overwrites the statistics.

        Parameters
        ----------
        dummy_batch : Batch
            The rows to fit on, usually `context.example`.
        y : array-like, optional
            A target that replaces the one in `dummy_batch`.
        **parameters
            Estimator parameters that apply only during this fit.

        Returns
        -------
        estimator
            The fitted clone.
        """
        X, batch_y = dummy_batch.native()
        fitted = clone(self.estimator).set_params(**parameters)
        with suppress_warnings():
            fitted.fit(X, batch_y if y is None else y)
        return fitted.set_params(**{name: getattr(self.estimator, name) for name in parameters})


class StatelessOperator(Operator):
    """An operator whose fitted state depends only on the layout of its input."""

    min_passes = max_passes = 0
    convergent = True
    requires_fit = False

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        yield from ()
        return self.fit_witness(context.example)


def format_passes(operator: Operator | type[Operator]) -> str:
    """Return the operator's range of passes as text: "1", "1 to 3" or "1 or more"."""
    low, high = operator.min_passes, operator.max_passes
    if high is None:
        return f"{low} or more"
    return str(low) if low == high else f"{low} to {high}"


def make_budget_error(cause: str, required: int, limit: int, remedy: str) -> BudgetError:
    """Return the error for `required` bytes above `limit`. `cause` ends with "take" or "takes"."""
    sizes = f"about {format_size(required)}, and {format_size(limit)} is left"
    return BudgetError(f"{cause} {sizes}. Raise memory=, {remedy}.")


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppress warnings about dummy data, which do not apply to the user's data."""
    with ignore_warnings(), np.errstate(all="ignore"):
        yield
