"""A fitted step whose methods can be applied to batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from foldwise.backends.columnar import batch as batches
from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch, LazyBatch
from foldwise.backends.columnar.features import Features
from foldwise.backends.errors import FoldwiseError
from foldwise.monoids import rowwise
from foldwise.monoids.common.slicing import limit_working_memory
from foldwise.monoids.fallback import estimate_collected_size
from foldwise.monoids.operator import FitResult, Kernel, Operator, suppress_warnings
from foldwise.monoids.requests import AggregateRequest
from foldwise.monoids.rowwise import has_same_columns
from foldwise.monoids.summaries.counts import Sum
from foldwise.storage.hashing.keys import CodeFingerprint, compute_code_fingerprint

#: An exception attribute that is True if the step may succeed when it gets all rows in one batch.
RAISED_ON_BATCH = "foldwise_raised_on_batch"


@dataclass(frozen=True)
class _PreparedMethod:
    """A `kernel`, its `output` for `example`, and the estimator's output for it as `template`."""

    kernel: Kernel
    #: `kernel` applied to slices that bound its working memory. Valid only if it is row-wise.
    sliced_kernel: Kernel
    example: Batch
    template: Features
    output: Features

    @cached_property
    def is_probe_invariant(self) -> bool:
        is_aligned = self.output.shape[0] == len(self.example)
        return is_aligned and rowwise.check_probes(self.kernel, self.example, self.output)


@dataclass(eq=False)
class FittedStep:
    """A fitted estimator, with its methods as kernels that reproduce its output layout.

    `examples` holds a few rows of each input. With `is_single_batch`, one batch holds all rows.
    """

    operator: Operator
    fit_result: FitResult
    examples: Sequence[Batch]
    is_single_batch: bool = False
    _methods: dict[str, _PreparedMethod] = field(default_factory=dict)
    #: The first rows of the output of `transform`, if `infer_layout` received `all_rows`.
    _output_example: Features | None = None

    @classmethod
    def from_result(
        cls,
        operator: Operator,
        result: Any,
        examples: Sequence[Batch],
        is_single_batch: bool = False,
    ) -> FittedStep:
        """Create the step from `result`, the return value of `operator.learn`."""
        if not isinstance(result, FitResult):
            result = FitResult(result, operator.fidelity)
        return cls(operator, result, examples, is_single_batch)

    def copy(self) -> FittedStep:
        """Return the step without its kernels, which may not be picklable and are built again."""
        return replace(self, _methods={})

    @property
    def estimator(self) -> Any:
        return self.fit_result.estimator

    @cached_property
    def fingerprint(self) -> CodeFingerprint:
        """A hash of the fitted state. Later steps stay cached if new rows do not change it."""
        state = self.operator.get_fingerprint_state(self.estimator)
        return compute_code_fingerprint(state, self.fit_result.training_kernel)

    @cached_property
    def example(self) -> Batch:
        """A few rows of the output, as the example input of the next step."""
        return replace(self.examples[0], X=self._get_method("transform").template)

    def infer_layout(self, all_rows: Batch | None = None) -> None:
        """Run `transform` now, so that its error is not attributed to the next step.

        The columns of a row-dependent step, such as `pandas.get_dummies`, follow from `all_rows`.
        """
        if all_rows is not None:
            with suppress_warnings():
                output = self.operator.apply_estimator(self.estimator, "transform", all_rows)
            if (row_count := output.shape[0]) != len(all_rows):
                cause = f"it returned {row_count} rows for {len(all_rows)}"
                raise FoldwiseError(f"{cause}; a step must keep its rows.")
            indices = np.arange(len(self.examples[0])) % row_count
            self._output_example = features.take(output, indices)
        self._get_method("transform")

    def apply(
        self,
        inputs: Sequence[Batch | LazyBatch],
        method: str = "transform",
        training: bool = False,
        verify: bool = False,
    ) -> Batch | LazyBatch:
        """Apply `method` to `inputs`. With `training`, return the output of `fit_transform`.

        With `verify`, and if `needs_check` is true, test every row for dependence on other rows.
        """
        prepared = self._get_method(method)
        kernel: Kernel
        if not len(inputs[0]):
            empty = features.take(prepared.output, slice(0))
            return replace(self.examples[0].take(slice(0)), X=empty)
        if training and self.fit_result.training_kernel:
            kernel = partial(_apply_with_layout, self.fit_result.training_kernel, prepared.template)
        elif self.needs_check(method):
            if not prepared.is_probe_invariant:
                raise _make_error(prepared.example, prepared.template)
            kernel = partial(self._apply_batch, method, verify)
            return batches.apply_kernel(kernel, inputs, prepared.output)
        elif self.is_unverified(method):
            kernel = partial(self._apply_single_batch, method)
        else:
            return batches.apply_kernel(prepared.sliced_kernel, inputs, prepared.output)
        # The output of these kernels depends on the other rows, so the batch must not be sliced.
        return LazyBatch(kernel, tuple(inputs), 0).take(None)

    def needs_check(self, method: str, training: bool = False) -> bool:
        """Whether `method` is applied batch by batch without being known to be row-wise."""
        is_replayed = training and self.fit_result.training_kernel
        return not (self.is_single_batch or is_replayed) and self.is_unverified(method)

    def request_check(self, method: str) -> AggregateRequest:
        """Return a request that raises RowDependenceError unless `method` is row-wise."""
        model = FittedStep.from_result(self.operator, self.estimator, self.examples)
        return AggregateRequest(_verify_batch, {"model": model, "method": method})

    def is_unverified(self, method: str) -> bool:
        """Return whether `method` may depend on other rows. A library's predictions do not."""
        if self.operator.is_rowwise or rowwise.is_declared_rowwise(self.operator.estimator):
            return False
        return method == "transform" or self._has_custom_code

    @cached_property
    def _has_custom_code(self) -> bool:
        return rowwise.has_custom_code(self.operator.estimator)

    def _apply_batch(self, method: str, verify: bool, batch: Batch) -> Features:
        prepared = self._get_method(method)
        with self._mark_errors(method):
            output = prepared.sliced_kernel(batch)
        if verify and not rowwise.check_rebatching(
            prepared.sliced_kernel, batch, output, prepared.example, prepared.output
        ):
            raise _make_error(prepared.example, output)
        return output

    def _apply_single_batch(self, method: str, batch: Batch) -> Features:
        output, expected = self._get_method(method).kernel(batch), self._output_example
        if method != "transform" or expected is None or has_same_columns(output, expected):
            return output
        raise FoldwiseError(
            f"its {output.shape[1]} output columns for one fold differ from the {expected.shape[1]} "
            "for the training data. Use a step that learns its columns, such as OneHotEncoder."
        )

    @contextmanager
    def _mark_errors(self, method: str) -> Iterator[None]:
        """Mark errors that a subset of the rows can cause, as in `pandas.qcut` of equal values."""
        try:
            yield
        except (LookupError, ValueError) as error:
            vars(error)[RAISED_ON_BATCH] = self.needs_check(method) and self._has_custom_code
            raise

    def _get_method(self, name: str) -> _PreparedMethod:
        if name not in self._methods:
            with suppress_warnings(), self._mark_errors(name):
                if name not in self._methods:  # another thread may have added it meanwhile
                    self._methods[name] = self._prepare_method(name)
        return self._methods[name]

    def _prepare_method(self, name: str) -> _PreparedMethod:
        template, example = self._output_example, self.examples[0]
        if template is None or name != "transform":
            template = self.operator.apply_estimator(self.estimator, name, *self.examples)
        is_known = name != "predict_log_proba"  # operators have kernels only for the other methods
        if is_known and (kernel := self.operator.make_kernel(self.estimator, name, example)):
            kernel = partial(_apply_with_layout, kernel, template)
            output = kernel(*self.examples)
        else:
            kernel, output = partial(self.operator.apply_estimator, self.estimator, name), template
        checked = partial(_check_layout, kernel, output) if self.needs_check(name) else kernel
        sliced = limit_working_memory(checked, self.operator, self.estimator, example)
        return _PreparedMethod(kernel, sliced, example, template, output)


def _check_layout(kernel: Kernel, expected: Features, batch: Batch) -> Features:
    output = kernel(batch)
    if output.shape[0] != len(batch) or not has_same_columns(output, expected):
        raise _make_error(batch, output)
    return output


def _make_error(batch: Batch, output: Features) -> rowwise.RowDependenceError:
    error = rowwise.RowDependenceError("its output for a row depends on the other rows.")
    sides = batch, replace(batch, X=output)
    error.row_size = max(estimate_collected_size(side, 1) for side in sides)
    return error


def _apply_with_layout(kernel: Kernel, template: Features, *inputs: Batch) -> Features:
    return features.match_layout(kernel(*inputs), template)


def _verify_batch(batch: Batch, model: FittedStep, method: str) -> Sum:
    for _ in model.apply([batch], method, verify=True).iter_slices():  # forces a lazy batch
        pass
    return Sum(len(batch))
