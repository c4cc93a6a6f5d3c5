"""The memory of an in-memory fit on all rows, predicted from fits on growing samples."""

import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import sklearn
from sklearn.base import clone

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.errors import BudgetError, MemoryLimitError
from foldwise.backends.runtime import allocator, pickling
from foldwise.backends.runtime.child_process import run_in_child
from foldwise.flows.planning.plan import Step
from foldwise.flows.runtime.budget import MemoryBudget, read_peak_resident
from foldwise.flows.runtime.memory_guard import get_cache_size_at_fork
from foldwise.flows.training.dry_run import DryRun
from foldwise.flows.training.samples import GrowingSamples
from foldwise.monoids.common.extrapolation import (
    extrapolate_linearly,
    extrapolate_peak,
)
from foldwise.monoids.common.metadata import get_parameters
from foldwise.monoids.fallback import InMemoryOperator, estimate_collected_size, fit_batches
from foldwise.monoids.operator import FitContext, make_budget_error, suppress_warnings

# An estimate that is this many times below or above the limit needs no larger sample,
# provided that the last doubling added this many bytes.
_DECISIVE_FACTOR, _MIN_DECISIVE_GROWTH = 2, 16_000_000


class _FitSize(NamedTuple):
    """The bytes of the rows and the fit together, and those of the pickled model."""

    peak: int
    model: int


def forecast_fit(
    step: Step, head_run: DryRun, samples: GrowingSamples, budget: MemoryBudget
) -> int | None:
    """Return the bytes of the step's in-memory fit, or None if it trains by batches or has no input.

    Raises the `BudgetError` that the job would raise.
    """
    operator, row_count = step.operator, samples.row_count
    assert isinstance(operator, InMemoryOperator)
    if not (context := head_run.get_fit_context(step)):
        return None
    operator.check_memory(context, row_count)
    if not operator.can_collect(context, row_count):
        return None
    size, context = _extrapolate_fits(step, context, samples, budget)
    operator.check_memory(context, row_count)
    if not operator.can_collect(context, row_count):
        return None
    if size.peak <= budget.usable:
        return size.peak
    with suppress(BudgetError):  # the job would stop the fit, and train by batches if it can
        operator.check_memory(replace(context, allow_collect=False), row_count)
        if size.model <= context.memory_limit:
            return None
    cause = f"fitting it in memory on {row_count:,} rows takes"
    raise make_budget_error(cause, size.peak, budget.usable, "or make the model smaller")


def _extrapolate_fits(
    step: Step, context: FitContext, samples: GrowingSamples, budget: MemoryBudget
) -> tuple[_FitSize, FitContext]:
    """Return the size of the fit on all rows, and the context of the largest sample."""
    operator, row_count, deadline = step.operator, samples.row_count, samples.get_deadline()
    assert isinstance(operator, InMemoryOperator)
    size = _FitSize(estimate_collected_size(context.example, row_count), 0)
    if operator.get_stopping_rule():  # `fit` would need validation rows
        return size, context
    estimator, cache_size = _shrink_kernel_caches(operator.estimator, row_count)
    measured: list[_FitSize] = []
    for dry_run in samples.iter_dry_runs(step, deadline):
        if not (sample_context := dry_run.get_fit_context(step)):
            continue
        context, sample = sample_context, sample_context.sample
        if not (sample and operator.can_collect(context, row_count)):  # more rows, more columns
            break
        scale = row_count / len(sample)
        measure = partial(_measure_fit, estimator, step.has_consumers, sample, scale)
        try:
            allocator.release_free_memory()
            result = run_in_child(measure, get_headroom=partial(_get_headroom, budget, deadline))
        except MemoryLimitError:
            return size._replace(peak=max(size.peak, budget.total)), context
        except TimeoutError:
            break
        measured = [*measured[-2:], result] if result else []
        if not measured:
            continue
        peaks, models = zip(*measured, strict=True)
        overhead = cache_size + min(int(scale * sample.nbytes), get_cache_size_at_fork(budget))
        peak = extrapolate_peak(peaks, len(sample), row_count) + overhead
        if len(peaks) < 3 and scale > 1:  # too few samples to lower the estimate from the width
            peak = max(peak, size.peak)
        size = _FitSize(peak, extrapolate_linearly(models, scale))
        if len(peaks) == 3 and _is_decisive(
            peaks, scale, peak - overhead, budget.usable - overhead
        ):
            break
    return size, context


def _is_decisive(peaks: Sequence[int], scale: float, estimate: int, limit: int) -> bool:
    """Return whether a larger sample is unlikely to move `estimate` across `limit`."""
    if peaks[-1] * scale**2 < limit:
        return True
    is_near = limit / _DECISIVE_FACTOR < estimate < limit * _DECISIVE_FACTOR
    return peaks[-1] - peaks[-2] > _MIN_DECISIVE_GROWTH and not is_near


def _get_headroom(budget: MemoryBudget, deadline: float) -> int:
    if time.monotonic() > deadline:
        raise TimeoutError
    return budget.measure_headroom()


def _shrink_kernel_caches(estimator: Any, row_count: int) -> tuple[Any, int]:
    """Return `estimator` with kernel caches of 1 MiB, and the bytes of its largest real cache.

    libsvm's cache grows quadratically on a sample, but only up to `cache_size` MiB.
    """
    parameters = get_parameters(estimator).items()
    sizes = {name: size for name, size in parameters if name.split("__")[-1] == "cache_size"}
    if not sizes:
        return estimator, 0
    cache_size = min(int(max(sizes.values()) * 2**20), 4 * row_count**2)
    return clone(estimator).set_params(**dict.fromkeys(sizes, 1)), cache_size


def _measure_fit(
    estimator: Any, has_consumers: bool, sample: Batch, scale: float
) -> _FitSize | None:
    """Fit and pickle the model, as the job's child process does. Return None if that fails."""
    allocator.lower_mmap_threshold(scale)
    initial_size = read_peak_resident()
    try:
        # A small `working_memory` shows on few rows that chunked distances do not grow quadratically.
        with sklearn.config_context(working_memory=1), suppress_warnings():
            result = fit_batches(estimator, has_consumers, [sample])
        with tempfile.TemporaryFile() as file:
            pickling.dump(result, file, pickling.find_definitions(estimator))
            return _FitSize(sample.nbytes + read_peak_resident() - initial_size, file.tell())
    except MemoryError:
        raise
    except Exception:  # the sample may lack a class, or have too few rows
        return None
