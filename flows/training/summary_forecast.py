"""The refusal of an out-of-core step whose summary grows with the rows, predicted from samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from foldwise.backends.columnar.batch import Batch, LazyBatch
from foldwise.backends.errors import BudgetError
from foldwise.backends.runtime.sizes import format_size
from foldwise.flows.planning.plan import Step
from foldwise.flows.training.dry_run import DryRun
from foldwise.flows.training.request_resolver import describe_largest_column, is_mergeable
from foldwise.flows.training.samples import GrowingSamples
from foldwise.monoids.common.extrapolation import extrapolate_linearly, extrapolate_saturating
from foldwise.monoids.monoid import get_summary_size
from foldwise.monoids.operator import FitContext, suppress_warnings
from foldwise.monoids.requests import AggregateRequest, FitGenerator, map_requests
from foldwise.monoids.summaries.counts import ROW_COUNT, Sum

# A sample stops growing once its summary takes this fraction of the step's limit.
_MAX_SUMMARY_FRACTION = 1 / 32


@dataclass(frozen=True)
class _SampleSummary:
    """The response to a step's first requests on its input; `sizes` are for 1/4, 1/2 and all rows."""

    context: FitContext
    sample: Batch | LazyBatch
    value: Any
    sizes: Sequence[int]


def forecast_summary(step: Step, head_run: DryRun, samples: GrowingSamples) -> None:
    """Raise `BudgetError` if the first summary of `step`, or its model, would exceed the budget."""
    row_count, summary = samples.row_count, None
    # Few rows cannot tell many categories from unique values, so only the largest sample refuses.
    for dry_run in chain([head_run], samples.iter_dry_runs(step, samples.get_deadline())):
        if not (summary := _summarize_sample(step, dry_run, row_count)):
            return
        scale = row_count / len(summary.sample)
        if _can_train(step, summary, extrapolate_linearly(summary.sizes, scale), row_count):
            return
        if summary.sizes[-1] > _MAX_SUMMARY_FRACTION * summary.context.memory_limit:
            break
    assert summary
    context, size = summary.context, extrapolate_saturating(summary.sizes, scale)
    if not _can_train(step, summary, size, row_count):
        column = describe_largest_column(context.column_names, summary.value)
        raise BudgetError(
            f"the summary{column} would grow to about {format_size(size)} on {row_count:,} rows, "
            f"and training on it takes more than the {format_size(context.memory_limit)} that is "
            "left. Raise memory=, or drop or hash what has many distinct values."
        )


def _summarize_sample(step: Step, dry_run: DryRun, row_count: int) -> _SampleSummary | None:
    """Return None if `step` requests no summary, or fails on so few rows.

    A `BudgetError` that follows from the width and `row_count` alone is raised.
    """
    if not (context := dry_run.get_fit_context(step, with_sample=False)):
        return None
    try:
        with suppress_warnings():
            sample, sizes = dry_run.get_input(step), []
            requests = _advance_generator(step.operator.learn(context), None, sample, row_count)
            for divisor in (4, 2, 1):
                summarize = partial(_summarize_rows, sample, len(sample) // divisor)
                sizes.append(get_summary_size(value := map_requests(summarize, requests)))
    except BudgetError:
        raise
    except Exception:
        return None
    return _SampleSummary(context, sample, value, sizes)


def _can_train(step: Step, summary: _SampleSummary, size: int, row_count: int) -> bool:
    """Return whether the job's checks accept `summary` when it has grown to `size` bytes."""
    context = summary.context
    if size <= summary.sizes[-1]:
        return True
    if not is_mergeable(size, context.memory_limit):
        return False
    # The operator's own checks get a limit that is as much too small as the summary is.
    limit = context.memory_limit * summary.sizes[-1] // size
    generator = step.operator.learn(replace(context, memory_limit=limit))
    try:
        with suppress_warnings():
            _advance_generator(generator, None, summary.sample, row_count)
            _advance_generator(generator, summary.value, summary.sample, row_count)
    except Exception as error:  # also the StopIteration with which `learn` returns
        return not isinstance(error, BudgetError)
    return True


def _advance_generator(
    generator: FitGenerator[Any], response: Any, sample: Batch | LazyBatch, row_count: int
) -> Any:
    """Send `response`, and return the next requests that read the step's input.

    `ROW_COUNT` gets `row_count`, and a request on the target gets the summary of `sample`.
    """
    while True:
        requests = generator.send(response)
        items = requests if isinstance(requests, tuple) else (requests,)
        if any(getattr(item, "view", None) != "source" for item in items):
            return requests
        summarize = partial(_summarize_rows, sample, len(sample))
        response = Sum(row_count) if requests is ROW_COUNT else map_requests(summarize, requests)


def _summarize_rows(sample: Batch | LazyBatch, count: int, request: AggregateRequest) -> Any:
    return request.to_monoid(_take_first_rows(sample, count))


def _take_first_rows(batch: Batch | LazyBatch, count: int) -> Batch | LazyBatch:
    """Return the first `count` rows, without materializing a lazy `batch`."""
    if isinstance(batch, Batch):
        return batch.take(slice(count))
    return replace(batch, inputs=tuple(_take_first_rows(item, count) for item in batch.inputs))
