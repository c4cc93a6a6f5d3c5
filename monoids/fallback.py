"""Operators for estimators that have no registered operator, and for pretrained estimators."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import sklearn
from sklearn.base import clone, is_classifier
from sklearn.utils.multiclass import check_classification_targets

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, DictionaryColumn
from foldwise.backends.columnar.features import Features
from foldwise.backends.errors import BudgetError, MemoryLimitError
from foldwise.backends.runtime.isolation import run_isolated
from foldwise.backends.runtime.sizes import format_size
from foldwise.monoids.common.metadata import fit_with_metadata
from foldwise.monoids.common.remedies import get_remedy
from foldwise.monoids.operator import (
    Fidelity,
    FitContext,
    FitResult,
    Kernel,
    Operator,
    StatelessOperator,
)
from foldwise.monoids.requests import AggregateRequest, FitGenerator, FullDataRequest
from foldwise.monoids.summaries.counts import LABEL_COUNTS, ROW_COUNT, ValueCounts

# Copies of the data: the collected batches, their concatenation and the estimator's working copies.
_COPIES = 4
# Up to this many input values, starting a child process would take longer than the fit.
MAX_IN_PROCESS_SIZE = 50_000
# In MiB. scikit-learn's default lets chunks of pairwise distances take a gibibyte.
_MAX_WORKING_MEMORY = 16
_MAX_IN_PROCESS_MODEL_SIZE = 8_000_000


@dataclass(frozen=True, eq=False)
class IsolatedFitRequest(FullDataRequest):
    """Request a fit in a child process. The result is None if it exceeds the memory budget."""


def estimate_collected_size(example: Batch, row_count: int) -> int:
    """Estimate the bytes of an in-memory fit on `row_count` rows with the layout of `example`."""
    X = example.X
    element_count = features.count_row_elements(X) if features.is_sparse(X) else X.shape[1]
    parts = getattr(X, "columns", ())
    text_bytes = sum(part.values.nbytes for part in parts if isinstance(part, DictionaryColumn))
    return int(row_count * (_COPIES * 8 * (element_count + 3) + 2 * text_bytes / len(example)))


def make_memory_limit_error(estimator: Any, row_count: int) -> MemoryLimitError:
    return MemoryLimitError(
        f"fitting it in memory on {row_count:,} rows takes more than memory= leaves, so it was "
        f"stopped. Raise memory=, make the model smaller, or {get_remedy(estimator)}."
    )


def get_class_counts(labels: ValueCounts) -> tuple[Array, Array]:
    """Return the classes and their counts. Raise scikit-learn's error for a continuous target."""
    classes, counts = labels.to_sorted()
    check_classification_targets(classes.repeat(2))  # all-unique labels trigger a warning
    return classes, counts


class InMemoryOperator(Operator):
    """Collects all rows and calls the estimator's `fit`."""

    fidelity: Fidelity = "in-memory"
    uses_random_state = True
    is_rowwise = False
    prefetch_requests: tuple[AggregateRequest, ...] = (ROW_COUNT,)
    #: Whether a fit on a small input takes little memory and time for all parameter values.
    is_memory_bounded = False
    #: Whether `check_memory` may raise. A large job then calls it before it reads the data.
    can_refuse_rows = True

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        row_count = (yield ROW_COUNT).value
        self.check_memory(context, row_count)
        return (yield from self.fit_collected(context, row_count))

    def check_memory(self, context: FitContext, row_count: int) -> None:
        """Raise BudgetError if fitting on `row_count` rows exceeds `context.memory_limit` bytes."""
        self.check_collectable(context, row_count)

    def check_minimum_memory(self, context: FitContext, row_count: int) -> None:
        """Do `check_memory` before the job starts, where a doubtful estimate must not refuse it."""
        self.check_memory(context, row_count)

    def check_collectable(self, context: FitContext, row_count: int, reason: str = "") -> None:
        """Raise BudgetError unless `can_collect`. `reason` explains why all rows are required."""
        if self.can_collect(context, row_count):
            return
        required = format_size(estimate_collected_size(context.example, row_count))
        limit = format_size(context.memory_limit)
        cause = f"takes about {required} for {row_count:,} rows, and {limit} is left. Raise memory="
        if not context.allow_collect:
            cause = "collect=False forbids. Remove that option"
        remedy = get_remedy(self.estimator)
        raise BudgetError(f"it can only be fitted in memory{reason}, which {cause}, or {remedy}.")

    def can_collect(self, context: FitContext, row_count: int) -> bool:
        """Return whether `row_count` rows are collected in memory for the estimator's `fit`."""
        required = estimate_collected_size(context.example, row_count)
        return context.allow_collect and required <= context.memory_limit

    def fit_collected(
        self, context: FitContext, row_count: int, extra_bytes: int = 0
    ) -> FitGenerator[FitResult]:
        """Fit on the collected rows. `extra_bytes` is the memory needed beyond copies of them."""
        function = partial(fit_batches, self.estimator, context.has_consumers)
        memory = estimate_collected_size(context.example, row_count) + extra_bytes
        is_small = self.is_memory_bounded and row_count * context.width <= MAX_IN_PROCESS_SIZE
        request_type = FullDataRequest if is_small else IsolatedFitRequest
        if (result := (yield request_type(function, memory, collected=True))) is None:
            raise make_memory_limit_error(self.estimator, row_count)
        return FitResult(result[0], "in-memory", result[1])

    def apply_estimator(self, fitted: Any, method: str, *inputs: Batch) -> Features:
        # A method may copy the stored training rows several times, however short its input is.
        size = sum(value.nbytes for value in vars(fitted).values() if type(value) is np.ndarray)
        apply = partial(Operator.apply_estimator, self)
        with _limit_chunk_size():
            if self.is_rowwise or size <= _MAX_IN_PROCESS_MODEL_SIZE:
                return apply(fitted, method, *inputs)
            return run_isolated(apply, fitted, method, *inputs)

    def estimate_working_width(self, fitted: Any) -> int | None:
        return super().estimate_working_width(fitted) if self.is_rowwise else None


class IterativeOperator(InMemoryOperator):
    """Makes several passes over the rows if they do not fit in memory."""

    fidelity: Fidelity = "converged"
    max_passes: int | None = None
    is_memory_bounded = True
    can_refuse_rows = False

    def check_memory(self, context: FitContext, row_count: int) -> None:
        """Accept any `row_count`, because the passes use bounded memory."""


class SequentialOperator(IterativeOperator):
    """Runs epochs of `partial_fit` on shuffled batches if the rows do not fit in memory.

    `create_state`, `update_state` and `build_estimator` can also be called directly, batch by
    batch. A subclass implements its estimator's stopping rule in `run_epochs`.
    """

    fidelity = "sequential"
    convergent = True

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        if is_classifier(estimator):
            self.prefetch_requests = ROW_COUNT, LABEL_COUNTS

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return hasattr(estimator, "partial_fit")

    def can_collect(self, context: FitContext, row_count: int) -> bool:
        return self.prefers_memory and super().can_collect(context, row_count)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        count, *labels = yield self.prefetch_requests
        if self.can_collect(context, count.value):
            return (yield from self.fit_collected(context, count.value))
        self.check_memory(context, count.value)
        state = self.create_state(*(get_class_counts(labels[0]) if labels else (None, None)))
        return self.build_estimator((yield from self.run_epochs(state, count.value)))

    @property
    def prefers_memory(self) -> bool:
        """Whether the estimator's `fit` would give a different result than the epochs."""
        return True

    def create_state(self, classes: Array | None, counts: Array | None) -> Any:
        """Return the state before the first batch."""
        return clone(self.estimator, safe=False), classes

    def update_state(self, state: Any, batch: Batch) -> Any:
        model, classes = state
        options: dict[str, Any] = {} if classes is None else {"classes": classes}
        fit_with_metadata(model, "partial_fit", batch, **options)
        return state

    def run_epochs(self, state: Any, row_count: int) -> FitGenerator[Any]:
        raise NotImplementedError

    def build_estimator(self, state: Any) -> Any:
        """Return the fitted estimator for `state`, which must remain valid for more updates."""
        return copy.deepcopy(state[0])


class PretrainedOperator(StatelessOperator):
    """A step that was fitted before the job. It delegates to the operator of its class."""

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator.estimator)
        self._operator = operator
        self.is_rowwise = operator.is_rowwise

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        yield from ()
        return self.estimator

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        return self._operator.make_kernel(fitted, method, example)

    def apply_estimator(self, fitted: Any, method: str, *inputs: Batch) -> Features:
        return self._operator.apply_estimator(fitted, method, *inputs)

    def estimate_working_width(self, fitted: Any) -> int | None:
        return self._operator.estimate_working_width(fitted)

    def get_fingerprint_state(self, fitted: Any) -> Any:
        return self._operator.get_fingerprint_state(fitted)


@dataclass(frozen=True)
class CachedTransform:
    """The output of `fit_transform` for the training rows, indexed by row ID."""

    row_ids: Array
    output: Features
    #: The index in `output` of each of the sorted `row_ids`.
    indices: Array

    def __call__(self, batch: Batch) -> Features:
        positions = np.searchsorted(self.row_ids, batch.row_ids)
        return features.take(self.output, self.indices[positions])


def _limit_chunk_size() -> Any:
    """Return a context in which scikit-learn computes pairwise distances in small chunks."""
    working_memory = min(sklearn.get_config()["working_memory"], _MAX_WORKING_MEMORY)
    return sklearn.config_context(working_memory=working_memory)


def fit_batches(estimator: Any, has_consumers: bool, batches: Iterable[Batch]) -> tuple[Any, Any]:
    [batch] = batches
    fitted = clone(estimator, safe=False)
    with _limit_chunk_size():
        if not (has_consumers and hasattr(fitted, "fit_transform")):
            fit_with_metadata(fitted, "fit", batch)
            return fitted, None
        output = features.wrap(fit_with_metadata(fitted, "fit_transform", batch))
    order = np.argsort(batch.row_ids, kind="stable")
    return fitted, CachedTransform(batch.row_ids[order], output, order)
