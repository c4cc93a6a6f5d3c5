"""Sources and DataFrames as the inputs of a query on Spark."""

import math
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from foldwise.backends.relational.encoding import get_input_schema
from foldwise.backends.relational.query import Input
from foldwise.backends.spark import frames, relational
from foldwise.flows.relational.leakage import get_table_types
from foldwise.flows.spark.partitioning import distribute_reads, split_evenly
from foldwise.flows.spark.passes import SparkPassExecutor
from foldwise.storage.relational import inputs
from foldwise.storage.relational.prepared import Plan
from foldwise.storage.sources.files import FileSource
from foldwise.storage.sources.frames import FrameSource
from foldwise.storage.sources.source import Source
from foldwise.storage.store.store import Store

# A task that starts in the middle of a compressed file must decompress all preceding data.
_BATCHES_PER_TASK = 4


def build_spark_frame(plan: Plan, tables: Mapping[str, Any], store: Store) -> Any:
    """Return the lazy DataFrame of `plan` applied to `tables`, which are Sources or DataFrames."""
    for table in tables.values():
        if isinstance(table, FileSource):
            table.attach(store.results, store.results)  # caches the inferred types
        if isinstance(table, Source):
            table.infer_full_schema()  # a lazy plan cannot restart if a type must be widened
    statement = plan({name: get_table_types(table) for name, table in tables.items()})
    encoded = {
        name: _encode_table(tables[query_input.table], query_input)
        for name, query_input in statement.inputs.items()
    }
    return relational.run_statement(statement, encoded)


def _encode_table(table: Any, query_input: Input) -> Any:
    if not isinstance(table, Source):
        return relational.encode_frame(table, query_input)
    cluster, schema = SparkPassExecutor(table).cluster, get_input_schema(query_input)
    readers = list(inputs.iter_partition_readers(table, query_input))
    if isinstance(table, FrameSource) or not readers:
        parts = [schema.empty_table(), *(read() for read in readers)]
        return relational.from_arrow(cluster.session, pa.concat_tables(parts))
    task_count = max(math.ceil(len(readers) / _BATCHES_PER_TASK), cluster.core_count)
    ranges = split_evenly(len(readers), task_count)
    return frames.to_frame(distribute_reads(cluster, table, readers, ranges), schema)
