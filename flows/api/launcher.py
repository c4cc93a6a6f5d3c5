"""The life cycle of a job: option parsing, store setup, tracking, restarts and cleanup."""

import gc
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from foldwise.backends.columnar.batch import Batch, make_row_ids
from foldwise.backends.errors import BudgetError, MemoryContentionError
from foldwise.backends.runtime import allocator
from foldwise.backends.runtime.sizes import format_size
from foldwise.backends.runtime.thread_limits import limit_blas_threads
from foldwise.backends.runtime.warning_filters import isolate_filters, preserve_global_filters
from foldwise.backends.spark import is_spark_frame
from foldwise.backends.spark.session import check_spark_installed
from foldwise.flows import orchestration
from foldwise.flows.reporting.progress_bars import run_with_progress
from foldwise.flows.reporting.report import publish_report
from foldwise.flows.runtime.memory_guard import enforce_budget
from foldwise.flows.runtime.options import Options
from foldwise.flows.runtime.tracker import Tracker
from foldwise.flows.training.job import JobContext, JobResources, PassExecutor, create_job
from foldwise.flows.training.nested_fits import create_step_input
from foldwise.flows.training.passes import LocalPassExecutor
from foldwise.flows.training.trainer import Trainer
from foldwise.monoids.fallback import estimate_collected_size
from foldwise.monoids.model import RAISED_ON_BATCH
from foldwise.monoids.rowwise import RowDependenceError
from foldwise.storage.hashing.keys import compute_lenient_fingerprint
from foldwise.storage.sources import read
from foldwise.storage.sources.source import SchemaChangedError, Source
from foldwise.storage.store.garbage_collection import GarbageCollector
from foldwise.storage.store.runs import Run
from foldwise.storage.store.store import Store
lazy from foldwise.flows.spark.passes import SparkPassExecutor

type JobFunction[T] = Callable[[JobContext], tuple[T, Trainer]]


@allocator.reduce_gc_frequency()
def launch_job[T](
    kind: str, source: Source, options: Options, request: Mapping[str, Any], body: JobFunction[T]
) -> T:
    """Run `body` as a job of type `kind`. Resume an unfinished job with the same `request`."""
    store = Store(options.store)
    collector = GarbageCollector(store)
    # The key omits the memory and scheduling options, which a user may change before resuming.
    identity = kind, source.identity, request, options.sample_weight, options.groups
    run = Run(store, compute_lenient_fingerprint(*identity))

    def run_job(tracker: Tracker) -> T:
        resources = JobResources(
            source, options, store, run.spills, run.scratch, tracker, run.seed, create_step_input
        )
        with limit_blas_threads(), ExitStack() as stack:
            if "spark" in (source.backend, options.backend):  # either one may persist data
                spark = SparkPassExecutor(source)
                stack.callback(spark.cluster.unpersist_all)
            return _run_attempts(resources, spark if options.backend == "spark" else None, body)

    with collector.track_usage(), run.activate(), preserve_global_filters(), isolate_filters():
        collector.prepare()
        source.attach(store.results, run.scratch)
        parameters = {name: _format_parameter(value) for name, value in request.items()}
        return run_tracked(kind, {"data": source.name, **parameters}, options, run_job)


def run_tracked[T](
    kind: str, parameters: Mapping[str, Any], options: Options, function: Callable[[Tracker], T]
) -> T:
    """Run `function` as a Prefect flow and with progress bars, if `options` enables them."""
    body = partial(run_with_progress, function, options.progress)
    if not options.orchestrate:
        return body(Tracker())
    return orchestration.run_flow(f"foldwise-{kind}", parameters, body)


@allocator.reduce_gc_frequency()
def prepare_job(data: Any, kwargs: Mapping[str, Any]) -> tuple[Source, Options]:
    """Validate the options in `kwargs` and open `data`, while any required server starts."""
    options = Options.from_kwargs(kwargs)
    if options.backend == "spark" and not is_spark_frame(data):
        check_spark_installed()
    if options.orchestrate:
        orchestration.prestart_server()
    source = read(data)
    return source, replace(options, backend=options.backend or source.backend)


def _run_attempts[T](
    resources: JobResources, spark: PassExecutor | None, body: JobFunction[T]
) -> T:
    """Run `body`, restarting it with a wider schema, one worker or one batch when required.

    All attempts share one budget. A new budget would count the memory that the previous attempt
    left allocated as the user's.
    """
    budget, is_single_batch = None, False
    while True:
        job = create_job(resources, spark or LocalPassExecutor(), is_single_batch, budget)
        budget, schema_changed = job.budget, False
        try:
            with job.cleanup, enforce_budget(budget, job.cache):
                result, trainer = body(job)
        except SchemaChangedError:
            schema_changed = True
        except MemoryContentionError:
            budget.disable_concurrency()
        except RowDependenceError as error:
            _check_single_batch_memory(job, error)
            is_single_batch = True
        except (LookupError, ValueError) as error:
            # A step may name a JSON key that first occurs after the sample.
            if job.stats.pass_count or not resources.source.discover_columns():
                is_batch_error = not is_single_batch and getattr(error, RAISED_ON_BATCH, False)
                if not (is_batch_error and _can_collect(job)):
                    raise
                is_single_batch = True
        else:
            publish_report(trainer)
            return result
        finally:
            job.manifest.close()
        # The attempt's batches can be freed only here, where no traceback references them.
        del job
        gc.collect()
        allocator.release_free_memory()
        if schema_changed:
            resources.source.widen_schema(budget.worker_count)
            allocator.release_free_memory()


def _format_parameter(value: Any) -> str:
    """Format `value` for Prefect. Estimator parameters are omitted: they may contain credentials."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_format_parameter, value[:20]))
    if steps := getattr(value, "steps", None):
        return " >> ".join(_format_parameter(step) for _, step in steps)
    return str(value)[:200] if isinstance(value, str | int | None) else type(value).__name__


def _estimate_full_size(job: JobContext, row_size: int = 0) -> int:
    """Estimate the bytes of all rows as one batch. A stream is read only up to the memory limit."""
    head = job.source.head()
    raw_row_size = estimate_collected_size(Batch(head, make_row_ids(0, head.row_count)), 1)
    row_size = max(row_size, raw_row_size)
    if (row_count := job.source.estimate_rows()) is not None:
        return row_size * row_count
    size = 0
    for index in job.manifest:
        size += 4 * job.manifest.partitions[index].size * row_size // raw_row_size
        if size > job.budget.step_limit:
            break
    return size


def _can_collect(job: JobContext, row_size: int = 0) -> bool:
    return job.options.collect and _estimate_full_size(job, row_size) <= job.budget.step_limit


def _check_single_batch_memory(job: JobContext, error: RowDependenceError) -> None:
    if _can_collect(job, error.row_size):
        return
    size = format_size(_estimate_full_size(job, error.row_size))
    limit = format_size(job.budget.step_limit)
    cause = f"takes about {size}, and {limit} is left. Raise memory="
    if not job.options.collect:
        cause = "collect=False forbids. Remove that option"
    raise BudgetError(
        f"{error} It needs all rows at once, which {cause}, or use a step that learns its "
        "statistics, such as StandardScaler."
    ) from None
