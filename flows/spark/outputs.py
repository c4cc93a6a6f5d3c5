"""Application of a fitted model on the executors, which persist or write its output."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, compress
from os import PathLike
from typing import Any

import pyarrow as pa

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.table import Table
from foldwise.backends.spark.frames import to_frame
from foldwise.backends.spark.rdd import DistributedCollection, ProgressCallback
from foldwise.flows.planning.tasks import Task
from foldwise.flows.spark.dataset import IndexedTables, SparkDataset
from foldwise.flows.spark.model_snapshot import ModelSnapshot
from foldwise.flows.spark.passes import SparkPassExecutor
from foldwise.flows.training.batch_evaluator import evaluate_task
from foldwise.flows.training.trainer import Trainer
from foldwise.storage.output.partitioned import check_parts_exist, open_partitioned_output
from foldwise.storage.output.writers import decode_dictionaries, open_writer

type TableConverter = Callable[[Batch], Iterable[Table]]
#: A batch's index, and the number of input rows that the reader skipped in it.
type BatchKey = tuple[int, int]
type Outputs[T] = Iterator[tuple[BatchKey, T]]


def apply_on_executors(
    trainer: Trainer, task: Task, to_tables: TableConverter, output: str | PathLike[str] | None
) -> Any:
    """Return the output of `task` for all rows as a DataFrame, or write it to directory `output`.

    The pass runs eagerly, so that an error is raised here and not when the DataFrame is read.
    """
    job, dataset, frame = trainer.job, trainer.dataset, None
    assert isinstance(dataset, SparkDataset)
    assert isinstance(job.executor, SparkPassExecutor)
    models = ModelSnapshot(trainer.models, dataset, [task])

    def run(on_progress: ProgressCallback) -> None:
        nonlocal frame
        shards = dataset.get_shards(models.names, keep=False)
        tables = shards.rdd.map(partial(_iter_outputs, models, task, to_tables))
        if output is None:
            frame = _persist_frame(dataset, tables, on_progress)
            return
        with open_partitioned_output(output, len(shards.batch_ranges)) as urls:
            results = dataset.collect(tables.map(partial(_write_part, urls)), None, on_progress)
            row_counts, escaped_counts = zip(*results, strict=True)
            check_parts_exist(compress(urls, row_counts))
        _record_row_counts(dataset, row_counts)
        job.stats.record_escaped_cells(sum(escaped_counts))

    title = f"{task.operation} {task.step.label}"
    job.runner.run_remote_pass(title, run, dataset.symbol, [job.executor.scan_node])
    return frame


def _persist_frame(
    dataset: SparkDataset, tables: DistributedCollection, on_progress: ProgressCallback
) -> Any:
    """Return a DataFrame of `tables`, which remain on the executors after the job."""
    persisted = dataset.cluster.persist(tables.map(_to_arrow))
    results = dataset.collect(persisted.map(_describe_tables), None, on_progress)
    row_counts, schemas = zip(*results, strict=True)
    _record_row_counts(dataset, row_counts)
    schema = pa.unify_schemas(list(chain(*schemas)), promote_options="permissive")
    frame = to_frame(persisted.map(_drop_keys), schema)
    dataset.cluster.unpersist_all(exclude=persisted)
    return frame


def _record_row_counts(dataset: SparkDataset, partitions: Iterable[Counter[BatchKey]]) -> None:
    for row_counts in partitions:
        for (index, skipped_rows), row_count in row_counts.items():
            dataset.record_row_counts(index, (row_count, 0, skipped_rows))


def _iter_outputs(
    models: ModelSnapshot, task: Task, to_tables: TableConverter, _: int, tables: IndexedTables
) -> Outputs[Table]:
    for index, table in tables:
        result = evaluate_task(task._replace(batch=index), models.with_table(table))
        for chunk in result.iter_slices():
            yield from (((index, table.skipped_rows), output) for output in to_tables(chunk))


def _to_arrow(_: int, outputs: Outputs[Table]) -> Outputs[pa.Table]:
    return ((key, decode_dictionaries(table.to_arrow())) for key, table in outputs)


def _drop_keys(_: int, outputs: Outputs[pa.Table]) -> Iterator[pa.Table]:
    return (output[1] for output in outputs)


def _describe_tables(_: int, outputs: Outputs[pa.Table]) -> Iterator[Any]:
    """Yield the row count of each batch in one partition, and the distinct schemas."""
    row_counts, schemas = Counter[BatchKey](), set()
    for key, table in outputs:
        row_counts[key] += len(table)
        schemas.add(table.schema)
    yield row_counts, list(schemas)


def _write_part(urls: Sequence[str], part_index: int, outputs: Outputs[Table]) -> Iterator[Any]:
    """Write one partition, and yield the row count of each batch and the number of escaped cells."""
    row_counts, escaped_count = Counter[BatchKey](), 0
    if first := next(outputs, None):
        with open_writer(urls[part_index]) as append:
            for key, table in chain([first], outputs):
                row_counts[key] += table.row_count
                escaped_count += append(table)
    yield row_counts, escaped_count
