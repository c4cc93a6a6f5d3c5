"""The requests that `Operator.learn` yields to access its input.

Requests are an operator's only access to the data: it has none to files, folds, threads or
backends. Equal requests on equal inputs are computed once for all steps and candidates. The cache
key of a request is a hash of its function and arguments, so they must determine the result.
"""

from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, Literal

import numpy as np

from foldwise.backends.columnar.batch import Batch, LazyBatch
from foldwise.monoids.blocks import Blocks
from foldwise.monoids.checkpoints import Checkpoints
from foldwise.monoids.monoid import combine_all
from foldwise.storage.hashing.keys import CodeFingerprint, compute_code_fingerprint
from foldwise.storage.store.store import StoreNamespace

type ResponseMethod = Literal["predict", "predict_proba", "decision_function"]


class _BaseRequest:
    @cached_property
    def fingerprint(self) -> CodeFingerprint:
        values = (value for _, value in sorted(vars(self).items()))
        return compute_code_fingerprint(type(self).__name__, *values)

    @property
    def key(self) -> str:
        return self.fingerprint.key


@dataclass(frozen=True, eq=False)
class AggregateRequest(_BaseRequest):
    """Request one summary of all rows: `lift(batch, **options)`, combined over all batches.

    Requests that are yielded together as a tuple share a pass, and their result is a tuple.

    Parameters
    ----------
    lift : callable
        Maps a non-empty batch to a `Monoid` or a tuple of them.
    options : mapping, optional
        Keyword arguments for `lift`.
    view : {"input", "source", "predict", "predict_proba", "decision_function"}, default="input"
        The content of `batch.X`: the step's input; the raw `columns`, for a summary that is
        independent of earlier steps; or the output of that method of the model, for a metric.
    ordered : bool, default=False
        Combine the batches in data set order and provide row IDs in `batch.row_ids`. Holdouts then
        cannot share one summary per fold.
    columns : tuple, default=()
        The raw columns to read if `view` is "source".
    shuffled : bool, default=False
        Read the batches of a shuffled `EpochRequest`. An earlier request must have read all rows.
    positional : bool, default=False
        Provide row IDs as `ordered` does, but combine the batches in any order.

    Examples
    --------
    >>> import foldwise as fw
    >>> from foldwise.monoids.summaries.counts import Sum
    >>> class RowCountOperator(fw.Operator):
    ...     def learn(self, context):
    ...         total = yield AggregateRequest(lambda batch: Sum(len(batch)))
    ...         fitted = self.fit_witness(context.example)
    ...         fitted.n_samples_seen_ = total.value
    ...         return fitted
    """

    lift: Callable[..., Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    view: Literal["input", "source"] | ResponseMethod = "input"
    ordered: bool = False
    columns: tuple[Hashable, ...] = ()
    shuffled: bool = False
    positional: bool = False

    @property
    def uses_row_ids(self) -> bool:
        """Whether the summary of a batch may depend on its position in the data set."""
        return self.ordered or self.positional

    def to_monoid(self, batch: Batch | LazyBatch) -> Any:
        """Return the summary of `batch`, or None if it is empty."""
        parts = batch.iter_slices() if len(batch) else ()
        if not self.uses_row_ids:
            # The cached summary is reused if the batch moves, so it must not depend on row IDs.
            parts = (replace(part, row_ids=np.broadcast_to(0, len(part))) for part in parts)
        return combine_all(self.lift(part, **self.options) for part in parts)


@dataclass(frozen=True, eq=False)
class EpochRequest(_BaseRequest):
    """Request one epoch: the final state after `state = update(state, batch)` on each batch.

    Parameters
    ----------
    state : object
        The initial state. It is copied, so `update` may modify its argument in place.
    update : callable
        Maps the state and a batch to the next state.
    shuffled : bool, default=False
        Make each batch a random sample of the entire data set. All epochs get the same batches.

    Examples
    --------
    >>> from sklearn.linear_model import SGDRegressor
    >>> def update(model, batch):
    ...     return model.partial_fit(*batch.native())
    >>> request = EpochRequest(SGDRegressor(), update, shuffled=True)
    """

    state: Any
    update: Callable[[Any, Batch], Any]
    shuffled: bool = False


@dataclass(frozen=True, eq=False)
class FullDataRequest(_BaseRequest):
    """Request the result of `function(batches)` on all batches.

    Parameters
    ----------
    function : callable
        Receives an iterable of batches, which it may iterate any number of times.
    memory : int
        The maximum number of bytes that `function` uses.
    collected : bool, default=False
        Pass a single batch with all rows, in the order that scikit-learn's splitter gives them.

    Examples
    --------
    >>> request = FullDataRequest(lambda batches: max(map(len, batches)), memory=0)
    """

    function: Callable[[Iterable[Batch]], Any]
    memory: int
    collected: bool = False


@dataclass(frozen=True)
class FitRuntime:
    """The job resources that are available to a `ResumableFitRequest`."""

    checkpoints: Checkpoints
    scratch: StoreNamespace
    #: Raises a `BudgetError` unless the process may grow by this many bytes.
    check_memory: Callable[[int], None]
    measure_headroom: Callable[[], int]
    worker_count: int
    #: Takes the completed and the total number of trees or rounds.
    report_progress: Callable[[int, int], None]
    #: Returns the value for a key, which it creates only for the first of the fits on this input.
    share: Callable[[Hashable, Callable[[], Any]], Any]
    #: Returns the shared blocks of the input, or of `batches` if that is a second argument.
    create_blocks: Callable[..., Blocks]
    #: The output of the earlier steps on separate validation data.
    validation_batches: Iterable[Batch] = ()

    def get_scope(self, name: str) -> FitRuntime:
        """Return a runtime whose checkpoints are those of one part of the fit, such as a tree."""
        return replace(self, checkpoints=self.checkpoints.get_scope(name))


@dataclass(frozen=True, eq=False)
class ResumableFitRequest(FullDataRequest):
    """Request `function(batches, runtime)`, which runs in a worker thread with a `FitRuntime`."""

    function: Callable[..., Any]
    #: If not 0, the fit has all workers to itself, and each of its threads takes this many bytes.
    thread_memory: int = 0
    #: Fits on one input with equal keys run consecutively, so that a shared value is freed early.
    sharing_key: str = ""


@dataclass(frozen=True, eq=False)
class NestedFitRequest(_BaseRequest):
    """Request `function(step_input)`, which trains other estimators on a `nested.StepInput`."""

    function: Callable[[Any], Any]


type Request = AggregateRequest | EpochRequest | FullDataRequest | NestedFitRequest
# The return type of `Operator.learn`: a generator that yields requests and returns a `T`.
type FitGenerator[T] = Generator[Request | tuple[AggregateRequest, ...], Any, T]


class GeneratorDriver[T]:
    """Iterates over a generator's requests. Set `response` for each; then read `result`."""

    result: T

    def __init__(self, generator: FitGenerator[T]) -> None:
        self._generator = generator
        self.response: Any = None

    def __iter__(self) -> Iterator[Any]:
        try:
            while True:
                yield self._generator.send(self.response)
        except StopIteration as stop:
            self.result, self.response = stop.value, None


def request_summary(request: AggregateRequest) -> FitGenerator[Any]:
    """Yield only `request`, and return its result."""
    return (yield request)


def map_requests(function: Callable[[Any], Any], yielded: Any) -> Any:
    """Apply `function` to the `yielded` request, or to each request if it is a tuple."""
    return tuple(map(function, yielded)) if isinstance(yielded, tuple) else function(yielded)


def run_generator[T](generator: FitGenerator[T], resolve: Callable[[Any], Any]) -> T:
    """Run `generator` synchronously, calling `resolve` on each request, and return its result."""
    for requests in (driver := GeneratorDriver(generator)):
        driver.response = map_requests(resolve, requests)
    return driver.result


def gather_generators[T](generators: Sequence[FitGenerator[T]]) -> FitGenerator[list[T]]:
    """Run `generators` in lockstep so that they share passes, and return their results.

    They may yield only `AggregateRequest`s.
    """
    drivers = {driver: iter(driver) for driver in map(GeneratorDriver[T], generators)}
    # `pending` has the next yielded value of each generator that has not returned.
    while pending := {driver: item for driver in drivers for item in islice(drivers[driver], 1)}:
        groups = [item if isinstance(item, tuple) else (item,) for item in pending.values()]
        responses = iter((yield tuple(chain.from_iterable(groups))))
        for driver, item in pending.items():
            is_tuple = isinstance(item, tuple)
            driver.response = tuple(islice(responses, len(item))) if is_tuple else next(responses)
    return [driver.result for driver in drivers]
