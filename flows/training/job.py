"""The context of one attempt at a job, and the interface of the backends that run its passes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from foldwise.backends.columnar.batch import Batch
from foldwise.flows.data.dataset import ColumnRoles, Dataset
from foldwise.flows.data.manifest import Manifest
from foldwise.flows.planning.plan import Plan, Step
from foldwise.flows.planning.tasks import Task
from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.flows.runtime.cache import BatchCache
from foldwise.flows.runtime.node_runner import NodeRunner
from foldwise.flows.runtime.options import Options
from foldwise.flows.runtime.stats import JobStats
from foldwise.flows.runtime.tracker import Tracker
from foldwise.flows.training.fit_input import FitInput
from foldwise.flows.training.local_blocks import LocalBlocks
from foldwise.flows.training.model_registry import ModelRegistry
from foldwise.flows.training.reductions import Reduction
from foldwise.monoids.blocks import BlockEncoder, Blocks
from foldwise.monoids.nested import StepInput
from foldwise.storage.sources.source import Source
from foldwise.storage.store.store import Store, StoreNamespace


@dataclass(frozen=True)
class JobResources:
    """What all attempts at a job share. `spills` survives for a resume, and `scratch` does not."""

    source: Source
    options: Options
    store: Store
    spills: StoreNamespace
    scratch: StoreNamespace
    tracker: Tracker
    seed: int
    #: Returns the input of a goal's nested fit. It takes the trainer and the goal's task.
    create_step_input: Callable[[Any, Task], StepInput]
    start_time: float = field(default_factory=time.perf_counter)


@dataclass(frozen=True, kw_only=True)
class JobContext(JobResources):
    """The services of one attempt at a job. Create it with `create_job`."""

    executor: PassExecutor
    manifest: Manifest
    budget: MemoryBudget
    cache: BatchCache
    runner: NodeRunner
    plan: Plan
    stats: JobStats
    #: All rows form one batch, because a step must see them together.
    is_single_batch: bool
    #: Closed at the end of the attempt.
    cleanup: ExitStack = field(default_factory=ExitStack)

    def create_dataset(self, roles: ColumnRoles) -> Dataset:
        return self.executor.create_dataset(self, roles)


@dataclass(frozen=True)
class PassSpec:
    """One pass: the reductions that it feeds, and the trainer's decisions about it."""

    job: JobContext
    models: ModelRegistry
    reductions: Sequence[Reduction]
    #: A step's error ends the job. Otherwise it fails only the reductions that depend on the step.
    strict: bool
    #: Scanned batches are cached, because they will be read again.
    keep_batches: bool
    #: The steps whose output a later pass will read.
    read_later: Collection[Step]


class PassExecutor(ABC):
    """A backend that runs passes over the data: this process, or Spark.

    By default, this process reads the source.
    """

    requires_fusion = False

    @property
    def received_bytes(self) -> int:
        """The bytes that other processes have sent to this one."""
        return 0

    def open_manifest(self, source: Source, tracker: Tracker) -> Manifest:
        """Start to discover the partitions of `source`."""
        return Manifest(source.iter_partitions())

    def configure_source(self, source: Source, budget: MemoryBudget) -> None:
        """Give `source` its part of `budget`."""
        source.set_read_limits(budget.worker_count, budget.usable // 4)

    def create_dataset(self, job: JobContext, roles: ColumnRoles) -> Dataset:
        """Return the job's source as a dataset that this backend can read."""
        return Dataset(job.source, job.manifest, roles, job.cache, job.store.results)

    def create_blocks(
        self,
        job: JobContext,
        encoder: BlockEncoder,
        batches: Iterable[Batch],
        resources: ExitStack,
        count_threads: Callable[[], int],
    ) -> Blocks:
        """Encode `batches` to blocks, which exist until `resources` is closed."""
        groups = [batches]
        if isinstance(batches, FitInput):
            ranges = encoder.group_batches(len(batches.indices))
            groups = [replace(batches, indices=indices) for indices in ranges]
        return LocalBlocks(encoder, groups, job.scratch, resources, count_threads)

    @abstractmethod
    def run_pass(self, spec: PassSpec) -> None:
        """Feed every batch to `spec.reductions`, which are open, sorted, and read the same dataset."""


def create_job(
    resources: JobResources,
    executor: PassExecutor,
    is_single_batch: bool = False,
    budget: MemoryBudget | None = None,
) -> JobContext:
    """Open the source and return a context. Without `budget`, the first batches determine one."""
    source, options, tracker = resources.source, resources.options, resources.tracker
    manifest = executor.open_manifest(source, tracker)
    batch_size = manifest.get_typical_size()
    buffered_bytes = max((partition.buffered_bytes for partition in manifest.partitions), default=0)
    column_count = len(source.schema.names)
    budget = budget or MemoryBudget(options.memory, batch_size, column_count, buffered_bytes)
    executor.configure_source(source, budget)
    if is_single_batch:
        manifest = manifest.merge_partitions()
    cache = BatchCache(resources.spills, budget.cache_capacity, budget.measure_excess)
    stats, estimate = JobStats(), partial(manifest.estimate_count, source)
    runner = NodeRunner(options, tracker, budget, cache, stats, estimate, executor.requires_fusion)
    return JobContext(
        **vars(resources),
        executor=executor,
        manifest=manifest,
        budget=budget,
        cache=cache,
        runner=runner,
        plan=Plan(source.head(), resources.seed),
        stats=stats,
        is_single_batch=is_single_batch,
    )
