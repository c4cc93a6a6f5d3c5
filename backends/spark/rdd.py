"""A wrapper around RDDs of Python objects, with cancellation and error propagation."""

import pickle
import re
import threading
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, Self

from py4j.protocol import Py4JJavaError
from pyspark import RDD, Broadcast, StorageLevel
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from foldwise.backends.errors import ClusterError, FoldwiseError
from foldwise.backends.runtime.cancellation import wait_or_cancel
from foldwise.backends.spark import stages
from foldwise.backends.spark.serialization import SerializedPayload, dump_for_driver
from foldwise.backends.spark.stages import CapturedFailure, CapturedWarning, Stage

#: Receives the completed and total task counts. If it raises, the Spark job is cancelled.
type ProgressCallback = Callable[[float, float | None], None]

_INHERITED_PROPERTIES = ("spark.scheduler.pool", "spark.job.tags")


class ExecutorError(Exception):
    """Carries an executor's traceback, as the cause of the error that the driver raises."""


class Cluster:
    """One job's use of a SparkSession. `received_bytes` counts the results sent to the driver."""

    def __init__(self, session: SparkSession) -> None:
        if type(session).__module__.startswith("pyspark.sql.connect"):
            raise FoldwiseError(
                "The Spark backend does not work through Spark Connect; use a classic SparkSession."
            )
        self.session, self._context = session, session.sparkContext
        self.received_bytes = 0
        #: Executors unpickle this before each broadcast value.
        self.preamble: Any = None
        self._persisted: list[RDD[Any]] = []
        self._lock = threading.Lock()

    @property
    def core_count(self) -> int:
        return self._context.defaultParallelism

    def create_collection(self, partition_count: int, stage: Stage) -> DistributedCollection:
        """Return `partition_count` partitions, whose items `stage` generates from empty input."""
        empty_rdd: RDD[Any] = self._context.parallelize([], partition_count)
        return DistributedCollection(self, empty_rdd).map(stage)

    def parallelize(self, groups: Iterable[Sequence[Any]]) -> DistributedCollection:
        """Return one partition per group of items. The driver holds one group at a time."""
        rdds = [self.create_collection(1, partial(_get_items, group)).rdd for group in groups]
        return DistributedCollection(self, self._context.union(rdds))

    def broadcast(self, value: Any) -> Broadcast[SerializedPayload]:
        return self._context.broadcast(SerializedPayload(value, self.preamble))

    def persist(self, collection: DistributedCollection) -> DistributedCollection:
        """Store `collection` on the executors' disks once computed, until `unpersist_all`."""
        self._persisted.append(collection.rdd.persist(StorageLevel.DISK_ONLY))
        return collection

    def unpersist_all(self, exclude: DistributedCollection | None = None) -> None:
        """Free the persisted collections. Spark frees `exclude` once it is unreferenced."""
        persisted, self._persisted = self._persisted, []
        for rdd in persisted:
            if not (exclude and rdd is exclude.rdd) and self._context._jsc:
                rdd.unpersist()

    def run_job(
        self, rdd: RDD[Any], partition_indices: Sequence[int] | None, on_progress: ProgressCallback
    ) -> list[bytes]:
        """Return the pickled items of `rdd`. A separate thread preserves the caller's job group."""
        context, group = self._context, f"foldwise-{uuid.uuid4().hex}"
        properties = {name: context.getLocalProperty(name) for name in _INHERITED_PROPERTIES}

        def run_in_group() -> list[bytes]:
            for name, value in properties.items():
                context.setLocalProperty(name, value)  # type: ignore[arg-type]
            context.setJobGroup(group, "foldwise", interruptOnCancel=True)
            return context.runJob(rdd, partial(map, dump_for_driver), partition_indices)

        with ThreadPoolExecutor(1, "foldwise-spark") as pool:
            future = pool.submit(run_in_group)
            cancel = partial(context.cancelJobGroup, group)
            wait_or_cancel(future, cancel, lambda: on_progress(*self._count_tasks(group)))
        try:
            pickles = future.result()
        except (Py4JJavaError, PySparkException) as error:
            raise ClusterError(_format_spark_error(error)) from error
        with self._lock:
            self.received_bytes += sum(map(len, pickles))
        return pickles

    def _count_tasks(self, group: str) -> tuple[int, int | None]:
        """Return the completed and total task counts of the job group `group`."""
        status = self._context.statusTracker()
        jobs = filter(None, map(status.getJobInfo, status.getJobIdsForGroup(group)))
        stage_ids = (stage_id for job in jobs for stage_id in job.stageIds)
        infos = list(filter(None, map(status.getStageInfo, stage_ids)))
        total = sum(info.numTasks for info in infos)
        return sum(info.numCompletedTasks for info in infos), total or None


@dataclass(frozen=True)
class DistributedCollection:
    """Indexed partitions of items, which are computed lazily by `collect`."""

    cluster: Cluster
    rdd: RDD[Any]

    def map(
        self, stage: Callable[..., Iterable[Any]], *broadcasts: Broadcast[SerializedPayload]
    ) -> Self:
        """Apply a `Stage`, passing the values of `broadcasts` as its leading arguments."""
        run_stage = partial(stages.run_stage, (self.cluster.broadcast(stage), *broadcasts))
        return type(self)(self.cluster, self.rdd.mapPartitionsWithIndex(run_stage))

    def shuffle(self, partition_count: int) -> Self:
        """Move each `(index, item)` pair's item to partition `index`, in unspecified order."""
        pairs = self.rdd.mapPartitions(partial(stages.route_items, partition_count))
        return type(self)(self.cluster, pairs.partitionBy(partition_count, int).map(itemgetter(1)))

    def checkpoint(self) -> Self:
        """Make the next job store the items on the executors' disks, and truncate their lineage."""
        self.rdd.persist(StorageLevel.DISK_ONLY).localCheckpoint()
        return self

    def forget_stages(self) -> Self:
        """Return the checkpointed items, without references to their stages and broadcasts."""
        stored: RDD[Any] = RDD(self.rdd._jrdd, self.rdd.ctx, self.rdd._jrdd_deserializer)
        return type(self)(self.cluster, stored)

    def unpersist(self) -> None:
        if self.rdd.ctx._jsc:
            self.rdd.unpersist()

    def collect(
        self,
        partition_indices: Sequence[int] | None = None,
        on_progress: ProgressCallback = lambda done, total: None,
    ) -> list[Any]:
        """Return the items of `partition_indices` (default: all) in order.

        Warnings and errors of the stages are raised here.
        """
        pickles = self.cluster.run_job(self.rdd, partition_indices, on_progress)
        items = list(map(pickle.loads, pickles))
        for warning in dict.fromkeys(item for item in items if isinstance(item, CapturedWarning)):
            warnings.warn(warning.message, warning.category, stacklevel=1)
        for failure in (item for item in items if isinstance(item, CapturedFailure)):
            raise failure.error from ExecutorError(failure.trace)
        return [item for item in items if not isinstance(item, CapturedWarning)]


def _get_items(items: Sequence[Any], index: int, inputs: Iterator[Any]) -> Sequence[Any]:
    return items


def _format_spark_error(error: Exception) -> str:
    """Return a one-line message with the root cause in the Java stack trace of `error`."""
    text = str(error)
    if "No module named 'foldwise'" in text:
        return (
            "Spark's executors cannot import foldwise; install it there, and set PYSPARK_PYTHON to "
            "that interpreter before the session starts."
        )
    causes = re.findall(r"^(?:Caused by: |: )?[\w.]+(?:Error|Exception): (.+)", text, re.MULTILINE)
    causes = [cause for cause in causes if "Traceback" not in cause] or [text.partition("\n")[0]]
    return f"The Spark job failed: {causes[-1][:500].rstrip('.')}. See Spark's log."
