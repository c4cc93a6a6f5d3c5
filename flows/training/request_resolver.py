"""Resolution of the goals' requests: from the store if possible, and otherwise by a pass."""

import copy
import threading
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial, reduce
from operator import call
from typing import Any

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.errors import (
    BudgetError,
    ClusterError,
    DataError,
    MemoryLimitError,
    StoreError,
)
from foldwise.backends.runtime import allocator
from foldwise.backends.runtime.isolation import run_isolated
from foldwise.backends.runtime.sizes import format_size
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.data.shuffle import ShuffledDataset
from foldwise.flows.planning.tasks import Task
from foldwise.flows.runtime.memory_guard import check_memory, count_threads, reserve_memory
from foldwise.flows.training.fit_input import FitInput, SharedValues
from foldwise.flows.training.goal_factory import GoalFactory
from foldwise.flows.training.job import JobContext, PassSpec
from foldwise.flows.training.model_registry import ModelRegistry
from foldwise.flows.training.reductions import Reduction, SequentialReduction, TreeReduction
from foldwise.flows.training.step_errors import StepError, handle_step_errors
from foldwise.monoids.blocks import BlockEncoder, Blocks
from foldwise.monoids.checkpoints import Checkpoints
from foldwise.monoids.fallback import IsolatedFitRequest
from foldwise.monoids.monoid import ReductionTree, combine, get_summary_size
from foldwise.monoids.requests import (
    AggregateRequest,
    EpochRequest,
    FitRuntime,
    FullDataRequest,
    ResumableFitRequest,
)
from foldwise.storage.hashing.keys import compute_code_fingerprint
from foldwise.storage.store.chunked import get_chunked, put_chunked
from foldwise.storage.store.store import StoreNamespace

# Under memory pressure, a summary of at least this many bytes is spilled to the store.
_MIN_SPILL_BYTES = 500_000
# The approximate number of copies of a summary while it is merged, stored or lowered.
MERGE_COPIES = 4
_LARGE_MERGE_BYTES = 64_000_000
_MAX_CLUSTER_RETRIES = 2


class RequestResolver:
    """Maps requests to reductions, and keeps the totals of those reductions."""

    def __init__(self, job: JobContext, models: ModelRegistry, factory: GoalFactory) -> None:
        self._factory = factory
        self._job, self._models, self._dataset = job, models, models.dataset
        self._reductions: dict[Hashable, Reduction] = {}
        self._total_loaders: dict[Reduction, Callable[[], Any]] = {}
        self._shared: dict[Hashable, SharedValues] = {}
        self._merge_lock = threading.Lock()
        self._check_memory = partial(check_memory, job.budget, job.cache)
        #: The setting of the latest pass, which also applies to the fits that follow it.
        self._keep_batches = True

    def get_reductions(self, task: Task) -> list[Reduction]:
        """Return the reductions whose combined totals are the response to `task.request`."""
        request, dataset = task.request, self._dataset
        if getattr(request, "shuffled", False) and dataset.manifest.has_partition(1):
            dataset = self._shuffled_dataset
        if isinstance(request, AggregateRequest):
            lifts = self._models.get_chainer(task).get_dependencies(task, [0])
            return [self._ensure_reduction(TreeReduction, lift, dataset) for lift in lifts]
        if isinstance(request, EpochRequest):
            task = task._replace(operation="partial_fit", batch=0, prefix=True)
            return [self._ensure_reduction(SequentialReduction, task, dataset)]
        task = task._replace(operation="fit", batch=0, prefix=False)
        return [self._ensure_reduction(Reduction, task, dataset)]

    def is_resolved(self, reduction: Reduction) -> bool:
        """Return whether `reduction` has failed or has a total, which may be loaded from the store."""
        is_resolved = reduction.failure or reduction in self._total_loaders
        if not is_resolved and reduction.dataset.manifest.is_complete:
            for total in self._load_totals(reduction):
                self._job.stats.record_reuse([total])
                self._total_loaders[reduction] = self._spill_summary(reduction, total)
        return bool(reduction.failure) or reduction in self._total_loaders

    def get_result(self, reductions: Sequence[Reduction]) -> Any:
        """Return the response to the request behind `reductions`. A full-data fit runs now."""
        for reduction in reductions:
            if reduction.failure:
                raise StepError(reduction.failure)
        self._check_memory(sum(reduction.size for reduction in reductions))
        first = reductions[0]
        if type(first) is Reduction and first not in self._total_loaders:
            return self._run_fit(first)
        totals = [self._total_loaders[reduction]() for reduction in reductions]
        if isinstance(first, SequentialReduction):
            return copy.deepcopy(totals[0])
        if (total := reduce(partial(self._merge_summaries, first), totals, None)) is not None:
            return total
        if first.task.holdout is None:
            raise DataError("there are no rows to read; check the data.")
        raise DataError(
            f"a fold has no rows with n_splits={len(self._dataset.folds.holdouts)}. Decrease "
            "n_splits; HashedKFold needs many more distinct groups or rows than folds."
        )

    def retain_reductions(self, reductions: Iterable[Reduction]) -> None:
        """Free all reductions except `reductions`. Their totals remain in the store."""
        retained = set(reductions)
        self._reductions = {key: item for key, item in self._reductions.items() if item in retained}
        for reduction in self._total_loaders.keys() - retained:
            del self._total_loaders[reduction]

    def run_pass(self, spec: PassSpec) -> None:
        """Run one pass. Reductions on the shuffled dataset are deferred until no others remain."""
        unshuffled = [item for item in spec.reductions if item.dataset is self._dataset]
        reductions = unshuffled or spec.reductions
        self._keep_batches = spec.keep_batches
        for reduction in reductions:
            if isinstance(reduction, TreeReduction):
                spill = partial(self._spill_summary, reduction)
                reduction.open(ReductionTree(spill, partial(self._merge_summaries, reduction)))
            elif isinstance(reduction, SequentialReduction):
                reduction.open(self._job.store.results)
        sorted_reductions = sorted(reductions, key=Reduction.get_sort_key)
        self._job.executor.run_pass(replace(spec, reductions=sorted_reductions))
        for reduction in reductions:
            step = reduction.task.step
            with handle_step_errors(spec.strict, reduction.fail), self._models.track_step(step):
                if isinstance(reduction, SequentialReduction):
                    loader = self._spill_summary(reduction, vars(reduction).pop("state"))
                    self._total_loaders[reduction] = loader
                elif isinstance(reduction, TreeReduction) and not reduction.failure:
                    self._store_total(reduction, reduction.tree.pop_total())

    @cached_property
    def _shuffled_dataset(self) -> ShuffledDataset:
        return ShuffledDataset(self._dataset, self._job.spills)

    def _ensure_reduction(self, kind: type[Reduction], task: Task, dataset: Dataset) -> Reduction:
        folds = tuple(dict.fromkeys(parent.fold for parent in self._models.get_input_tasks(task)))
        key = self._models.get_task_key(task)
        return self._reductions.setdefault((key, folds), kind(task, key, folds, dataset))

    def _load_totals(self, reduction: Reduction) -> list[Any]:
        """Return the stored total of `reduction` in a list, which is empty if there is none."""
        results, keys = self._job.store.results, reduction.get_prefix_keys()[-1:]
        if type(reduction) is not Reduction:
            return list(results.get_many(keys).values())
        totals = (get_chunked(results, key, self._job.budget.measure_headroom()) for key in keys)
        return [total for total in totals if total is not None]

    def _store_total(self, reduction: Reduction, total: Any) -> None:
        put = put_chunked if type(reduction) is Reduction else StoreNamespace.put
        for key in reduction.get_prefix_keys()[-1:]:
            reduction.ref = put(self._job.store.results, key, total)
        self._total_loaders[reduction] = self._spill_summary(reduction, total)

    def _run_fit(self, reduction: Reduction) -> Any:
        """Return the result of a full-data fit, or None if an isolated one exceeds the budget."""
        job, request = self._job, reduction.task.request
        assert isinstance(request, FullDataRequest)
        reduction.is_computed = True
        indices = range(len(job.manifest.partitions))
        fit_input = FitInput(reduction, self._models, self._keep_batches, indices)
        collect_rows = partial(fit_input.collect_rows, self._check_memory)
        batches = map(call, [collect_rows]) if request.collected else fit_input
        if isinstance(request, IsolatedFitRequest):
            try:
                total = run_isolated(request.function, [collect_rows()])
            except MemoryLimitError:
                return None
            allocator.release_free_memory()
        elif isinstance(request, ResumableFitRequest):
            self._check_memory(request.memory)  # the models of earlier folds are still in memory
            total = self._run_resumable_fit(request, batches, fit_input)
        else:
            total = request.function(batches)
        self._store_total(reduction, total)
        return total

    def _run_resumable_fit(
        self, request: ResumableFitRequest, batches: Iterable[Batch], fit_input: FitInput
    ) -> Any:
        """Blocks are lost with their Spark executor. The fit then resumes on new ones."""
        for _ in range(0 if request.collected else _MAX_CLUSTER_RETRIES):
            with suppress(ClusterError):
                return request.function(batches, self._create_runtime(request, fit_input))
            self.release_input(fit_input.reduction)
        return request.function(batches, self._create_runtime(request, fit_input))

    def get_input_key(self, reduction: Reduction) -> Hashable:
        """Return a key that is equal for the full-data fits that read the same rows."""
        inputs = self._models.get_input_tasks(reduction.task)
        is_collected = getattr(reduction.task.request, "collected", False)
        return tuple(map(self._models.get_task_key, inputs)), reduction.folds, is_collected

    def release_input(self, reduction: Reduction) -> None:
        """Free what the fits on the input of `reduction` have shared."""
        if (shared := self._shared.pop(self.get_input_key(reduction), None)) is not None:
            shared.close()

    def _create_runtime(self, request: ResumableFitRequest, fit_input: FitInput) -> FitRuntime:
        job, reduction = self._job, fit_input.reduction
        shared = SharedValues()
        if not request.collected:  # fits on collected rows run in parallel
            shared = self._shared.setdefault(self.get_input_key(reduction), shared)

        def create_blocks(encoder: BlockEncoder, batches: Iterable[Batch] = fit_input) -> Blocks:
            key = compute_code_fingerprint(encoder).key, batches is fit_input
            create = partial(job.executor.create_blocks, job, encoder, batches, shared)
            get_thread_count = partial(count_threads, job.budget, job.cache, request.thread_memory)
            blocks = shared.get_value(key, partial(create, get_thread_count))
            blocks.pop_updates()  # those that an earlier fit has left
            return blocks

        return FitRuntime(
            Checkpoints(job.spills, reduction.get_prefix_keys()[-1]),
            job.scratch,
            self._check_memory,
            job.budget.measure_headroom,
            job.budget.worker_count,
            partial(job.tracker.report_progress, f"Fit: {reduction.task.name}"),
            shared.get_value,
            create_blocks,
            self._factory.get_validation_batches(reduction.task.step, reduction.task.holdout),
        )

    def _merge_summaries(self, reduction: Reduction, left: Any, right: Any) -> Any:
        if left is None or right is None:
            return combine(left, right)
        size = get_summary_size((left, right))
        if not is_mergeable(size, self._job.budget.step_limit):
            larger = max(left, right, key=get_summary_size)
            raise create_summary_size_error(self._models, reduction.task, larger, size)
        with self._reserve_memory(MERGE_COPIES * size):
            if MERGE_COPIES * size > _LARGE_MERGE_BYTES:  # the other workers go on meanwhile
                budget = self._job.budget
                self._check_memory(2 * size + (budget.worker_count - 1) * budget.per_worker)
            return combine(left, right)

    @contextmanager
    def _reserve_memory(self, size: int) -> Iterator[None]:
        """If `size` exceeds a worker's allowance, evict cached batches and serialize the block."""
        if size < max(self._job.budget.per_worker, _LARGE_MERGE_BYTES):
            yield
        else:
            with self._merge_lock, reserve_memory(self._job.budget, self._job.cache, size):
                yield

    def _spill_summary(self, reduction: Reduction, summary: Any) -> Callable[[], Any]:
        """Return a function that loads `summary`, which is spilled only under memory pressure."""
        reduction.size = size = get_summary_size(summary)
        budget = self._job.budget
        if not is_mergeable(size, budget.step_limit):
            raise create_summary_size_error(self._models, reduction.task, summary, size)
        if size < _MIN_SPILL_BYTES or budget.measure_excess() + budget.step_limit // 2 < 0:
            return lambda: summary
        ref = self._job.scratch.put(uuid.uuid4().hex, summary)
        return partial(self._load_summary, ref.key, size)

    def _load_summary(self, key: str, size: int) -> Any:
        with self._reserve_memory(MERGE_COPIES * size):
            summary = self._job.scratch.get(key)
        if summary is None:
            raise StoreError(f"The store has lost the spilled summary {key}; run the job again.")
        return summary


def is_mergeable(size: int, step_limit: int) -> bool:
    """Return whether a summary of `size` bytes can be merged within `step_limit` bytes."""
    return MERGE_COPIES * size <= step_limit


def describe_largest_column(names: Sequence[Hashable], summary: Any) -> str:
    """Return " of column 'name'" for the largest part of `summary`, or "" if that is unknown."""
    if isinstance(summary, tuple) and len(summary) == len(names):
        sizes = list(map(get_summary_size, summary))
        names = [names[sizes.index(max(sizes))]]
    return f" of column {names[0]!r}" if len(names) == 1 else ""


def create_summary_size_error(
    models: ModelRegistry, task: Task, summary: Any, size: int
) -> BudgetError:
    """Return the error for a summary of `size` bytes. It names the largest column, if possible."""
    column = describe_largest_column(models.get_input_names(task), summary)
    return BudgetError(
        f"the summary{column} has grown to {format_size(size)}, which exceeds the memory budget. "
        "Raise memory=, drop the column, or hash it."
    )
