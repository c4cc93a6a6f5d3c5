"""`prepare`: applies relational steps to named tables, on DuckDB or Spark."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from sklearn.base import clone

from foldwise.backends.errors import FoldwiseError
from foldwise.backends.relational.dialects import DUCKDB, SPARK
from foldwise.backends.spark import is_spark_frame
from foldwise.backends.spark.session import check_spark_installed
from foldwise.flows.relational.leakage import record_preparation
from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.flows.runtime.options import require_choice
from foldwise.monoids.relational.planning import build_statement
from foldwise.storage.relational.prepared import PreparedSource
from foldwise.storage.sources import ReadOptions, limits, read
from foldwise.storage.sources.inference.column_spec import ReadConfig
from foldwise.storage.store.garbage_collection import GarbageCollector
from foldwise.storage.store.store import Store
lazy from foldwise.flows.relational.distributed import build_spark_frame

# DuckDB's limit excludes some of its allocations, and the free pages that its allocator retains.
_ENGINE_FRACTION = 0.85
# For DuckDB's code, and for the batch that is written while it runs.
_RESERVED_BYTES = 100_000_000
# Each thread of a large join keeps a page of every partition in memory.
_MIN_BYTES_PER_THREAD = 400_000_000


def prepare(
    steps: Any,
    tables: Any,
    *,
    backend: str | None = None,
    memory: int | str | None = None,
    store: str | os.PathLike[str] | None = None,
    batch_rows: int | None = None,
) -> Any:
    """Apply relational steps to tables, and return the result as `data` for any job.

    Parameters
    ----------
    steps : relational step or list of them
        The steps from `foldwise.relational`, in order.
    tables : mapping of str to data, or data
        Anything that `read` accepts, or Spark DataFrames, by name. A single table needs no name.
    backend : {"pandas", "spark"}, optional
        "pandas" runs the steps now, and "spark" lazily. The default is "spark" if any table is a
        Spark DataFrame.
    memory : int or str, optional
        Memory budget of the pandas backend, in bytes or as text such as "2GB".
    store : str or path, optional
        Directory or URL of the store, to which the pandas backend writes the result.
    batch_rows : int, optional
        Rows per batch of the result, for the pandas backend.

    Returns
    -------
    Source or pyspark.sql.DataFrame
        A Source for the pandas backend, and a lazy DataFrame for Spark.

    Examples
    --------
    >>> import pandas as pd
    >>> from foldwise.relational import Aggregate, GroupBy, col
    >>> sales = pd.DataFrame({"shop": ["b", "a", "b"], "sold": [1, 2, 3]})
    >>> prepare([GroupBy("shop"), Aggregate({"sold": col("sold").sum()})], sales).to_pandas()
      shop  sold
    0    a     2
    1    b     4
    """
    require_choice("backend", backend, (None, "pandas", "spark"))
    tables = dict(tables) if isinstance(tables, Mapping) else {"data": tables}
    if {*map(type, tables)} != {str}:
        raise FoldwiseError(
            f'Give the tables by name, as in {{"flights": "flights.csv"}}; got the keys {[*tables]}.'
        )
    steps = clone(steps, safe=False)  # later jobs read the steps again
    GarbageCollector(result_store := Store(store)).prepare()
    has_spark_frame = any(map(is_spark_frame, tables.values()))
    if backend == "spark" or (not backend and has_spark_frame):
        if not has_spark_frame:
            check_spark_installed()
        tables |= {name: read(data) for name, data in tables.items() if not is_spark_frame(data)}
        frame = build_spark_frame(partial(build_statement, steps, SPARK), tables, result_store)
        return record_preparation(frame, steps, tables)
    tables = {name: read(data) for name, data in tables.items()}
    plan = partial(build_statement, steps, DUCKDB)
    config = ReadConfig.from_recipe(ReadOptions(batch_rows=batch_rows), {})
    source = PreparedSource(plan, tables, result_store, partial(_get_engine_limits, memory), config)
    return record_preparation(source, steps, tables)


def _get_engine_limits(memory: int | str | None) -> tuple[int, int]:
    """Return DuckDB's memory limit in bytes and its thread count, for the budget `memory`."""
    budget = MemoryBudget(memory, limits.PARTITION_DECODED_BYTES)
    size = int(_ENGINE_FRACTION * (budget.usable - _RESERVED_BYTES))
    return size, max(1, min(budget.worker_count, size // _MIN_BYTES_PER_THREAD))
