"""Passes on Spark: one Spark job for all summaries, and one per batch range for `partial_fit`."""

import gc
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.runtime.thread_pool import create_thread_pool
from foldwise.backends.spark.rdd import Cluster, ProgressCallback
from foldwise.backends.spark.session import get_session
from foldwise.flows.data.dataset import ColumnRoles, Dataset
from foldwise.flows.data.manifest import Manifest
from foldwise.flows.data.shuffle import ShuffledDataset
from foldwise.flows.planning.tasks import get_fused_name
from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.flows.runtime.scheduler import Node
from foldwise.flows.runtime.tracker import NodeResult, Tracker
from foldwise.flows.spark.blocks import SparkBlocks
from foldwise.flows.spark.dataset import Shards, SparkDataset
from foldwise.flows.spark.executor_task import ExecutorResult, ExecutorTask, SummaryTooLargeError
from foldwise.flows.spark.model_snapshot import ModelSnapshot
from foldwise.flows.spark.tree_reduce import reduce_tree
from foldwise.flows.training.fit_input import FitInput
from foldwise.flows.training.job import JobContext, PassExecutor, PassSpec
from foldwise.flows.training.reductions import SequentialReduction, TreeReduction
from foldwise.flows.training.request_resolver import MERGE_COPIES, create_summary_size_error
from foldwise.flows.training.step_errors import handle_step_errors
from foldwise.monoids import operators
from foldwise.monoids.blocks import BlockEncoder, Blocks
from foldwise.monoids.monoid import get_summary_size
from foldwise.storage.sources.source import Source
from foldwise.storage.sources.spark import SparkSource
from foldwise.storage.store.store import EntryRef


class SparkPassExecutor(PassExecutor):
    """Runs passes in the session of `source` if it is a DataFrame, or else in the active session."""

    requires_fusion = True
    #: The node that discovered the batches, on which every pass depends.
    scan_node: Node

    def __init__(self, source: Source) -> None:
        self.cluster = source.cluster if isinstance(source, SparkSource) else Cluster(get_session())
        self.cluster.received_bytes, self.cluster.preamble = 0, _OperatorImports()

    @property
    def received_bytes(self) -> int:
        return self.cluster.received_bytes

    def open_manifest(self, source: Source, tracker: Tracker) -> Manifest:
        """Discover all partitions now, as a tracked task, because that may run a Spark job."""
        manifest = super().open_manifest(source, tracker)

        def discover_partitions() -> None:
            manifest.has_partition(sys.maxsize)

        self.scan_node = Node("scan INP(d*)", discover_partitions, finished=True)
        self.scan_node.run(tracker)
        return manifest

    def configure_source(self, source: Source, budget: MemoryBudget) -> None:
        """Do nothing: the driver's budget does not apply to the executors, which read the source."""

    def create_dataset(self, job: JobContext, roles: ColumnRoles) -> Dataset:
        return SparkDataset(job, roles, self.cluster)

    def create_blocks(
        self,
        job: JobContext,
        encoder: BlockEncoder,
        batches: Iterable[Batch],
        resources: ExitStack,
        count_threads: Callable[[], int],
    ) -> Blocks:
        if isinstance(batches, FitInput):
            return SparkBlocks(encoder, batches, resources)
        return super().create_blocks(job, encoder, batches, resources, count_threads)

    def run_pass(self, spec: PassSpec) -> None:
        SparkPass(spec).run(self.scan_node)


class SparkPass:
    """One pass as one node. It leaves `reductions` in the same state as `LocalPass` does."""

    def __init__(self, spec: PassSpec) -> None:
        assert isinstance(spec.models.dataset, SparkDataset)
        self._spec, self._models, self._original = spec, spec.models, spec.models.dataset
        self._reductions, self._dataset = spec.reductions, spec.reductions[0].dataset
        self._tasks = [reduction.get_task(0) for reduction in self._reductions]
        self._snapshot = ModelSnapshot(spec.models, self._dataset, self._tasks)
        max_size = spec.job.budget.step_limit // MERGE_COPIES
        self._task = ExecutorTask(self._snapshot, self._reductions, spec.strict, max_size)

    def run(self, scan_node: Node) -> None:
        producers = self._models.get_producer_nodes(self._models.build_task_graph(self._tasks))
        title, runner = get_fused_name(self._tasks), self._spec.job.runner
        symbol = self._dataset.symbol
        node = runner.run_remote_pass(title, self._run_jobs, symbol, [scan_node, *producers])
        for reduction in self._reductions:
            reduction.is_computed = True
            reduction.nodes.append(node)

    def _run_jobs(self, on_progress: ProgressCallback) -> NodeResult:
        shuffled = self._dataset if isinstance(self._dataset, ShuffledDataset) else None
        shards = self._original.get_shards(self._snapshot.names, shuffled, self._spec.keep_batches)
        self._reduce_summaries(shards, on_progress)
        return NodeResult(self._run_epochs(shards, on_progress))

    def _select_reductions[T](self, kind: type[T]) -> dict[int, T]:
        return {key: item for key, item in enumerate(self._reductions) if isinstance(item, kind)}

    def _reduce_summaries(self, shards: Shards, on_progress: ProgressCallback) -> None:
        if not (reductions := self._select_reductions(TreeReduction)):
            return
        lift = partial(self._task.lift_batches, list(reductions))
        rdd = reduce_tree(shards.rdd, shards.batch_ranges, lift)
        try:
            [result] = self._original.collect(rdd, None, on_progress)
        except SummaryTooLargeError as error:
            task, summary = reductions[error.args[0]].task, error.args[1]
            with handle_step_errors(), self._models.track_step(task.step):
                size = get_summary_size(summary)
                raise create_summary_size_error(self._models, task, summary, size) from None
        for index, summary in self._record_result(result or ExecutorResult()).items():
            reductions[index].tree.add(0, summary)

    def _run_epochs(self, shards: Shards, on_progress: ProgressCallback) -> tuple[EntryRef, ...]:
        """Fit one batch range after another, with checkpoints, and one reduction group per core."""
        if not (reductions := self._select_reductions(SequentialReduction)):
            return ()
        cluster, shard_count, refs = self._original.cluster, len(shards.batch_ranges), {}
        broadcast, core_count = cluster.broadcast(self._task), cluster.core_count

        def fit_shard(shard: int, indices: Sequence[int]) -> Any:
            starts = {key: (reductions[key].next_index, reductions[key].state) for key in indices}
            rdd = shards.rdd.map(partial(ExecutorTask.fit_batches, starts=starts), broadcast)
            return self._original.collect(rdd, [shard], lambda *_: on_progress(shard, shard_count))

        with create_thread_pool(core_count) as pool:
            for shard, batches in enumerate(shards.batch_ranges):
                on_progress(shard, shard_count)
                items = reductions.items()
                active = [key for key, item in items if not all(map(item.is_idle, batches))]
                groups = [active[core::core_count] for core in range(min(core_count, len(active)))]
                map_groups: Callable[..., Iterator[Any]] = pool.map if len(groups) > 1 else map
                for [result] in map_groups(partial(fit_shard, shard), groups):
                    for index, state in self._record_result(result).items():
                        reductions[index].state = state
                        refs[index] = reductions[index].commit_batch(batches[-1])
        batch_count = shards.batch_ranges[-1].stop
        for index, reduction in reductions.items():
            if not reduction.failure and reduction.next_index < batch_count:
                refs[index] = reduction.commit_batch(batch_count - 1)
        return tuple(refs.values())

    def _record_result(self, result: ExecutorResult) -> dict[int, Any]:
        """Record the failures, timings and row counts of `result`, and return its `results`."""
        for index, failure in result.failures.items():
            self._reductions[index].fail(failure.error)
        for (index, holdout), seconds in result.seconds.items():
            self._spec.job.stats.timer.add_seconds(self._task.steps[index], holdout, seconds)
        for index, row_counts in result.row_counts.items():
            self._dataset.record_row_counts(index, row_counts)
        return result.results


class _OperatorImports:
    """Unpickling it imports the driver's operator modules, once per Python worker."""

    def __reduce__(self) -> tuple[Any, ...]:
        names = tuple(name for name in list(sys.modules) if name.startswith(operators.__name__))
        return _import_modules, (names,)


@cache
def _import_modules(names: tuple[str, ...]) -> None:
    for name in names:
        importlib.import_module(name)
    gc.freeze()  # Spark collects garbage after each task, which would traverse all these modules
