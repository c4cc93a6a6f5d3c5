"""Conversion between Spark DataFrames and Arrow, by column index so that Spark parses no name."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark import RDD, CPickleSerializer
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, Window, functions
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import BinaryType, StructField, StructType

from foldwise.backends.errors import DataError
from foldwise.backends.runtime.warning_filters import ignore_warnings
from foldwise.backends.spark.rdd import Cluster, DistributedCollection
from foldwise.backends.spark.stages import CapturedFailure, CapturedWarning

type Batches = Iterator[pa.RecordBatch]
type _Splitter = Callable[[Batches], Iterable[Any]]

_PICKLE_SCHEMA = StructType([StructField("item", BinaryType())])
# Spark has no unsigned integers and no half floats, and its time unit is the microsecond.
_WIDER_TYPES = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.decimal128(20),
    pa.float16(): pa.float32(),
    pa.null(): pa.string(),
}


def get_arrow_schema(frame: DataFrame) -> pa.Schema:
    """Return the schema that `scan_frame` reads. Zoned timestamps are in UTC in every session."""
    if frame.isStreaming:
        raise DataError("A streaming DataFrame is unbounded; write it to files, and pass those.")
    _check_unique_names(frame.columns, "The DataFrame")
    try:
        return to_arrow_schema(frame.schema, timezone="UTC")
    except PySparkException as error:
        raise DataError(f"The DataFrame cannot be read ({error}); drop that column.") from None


def scan_frame(cluster: Cluster, frame: DataFrame, split: _Splitter) -> DistributedCollection:
    """Apply `split` to each partition's record batches, and persist the items on the executors."""
    renamed = frame.toDF(*_make_column_names(len(frame.columns)))
    pickle_items = partial(_pickle_items, split, get_arrow_schema(frame))
    pickles = _map_in_arrow(renamed, pickle_items, _PICKLE_SCHEMA)
    # `pickles.rdd` would convert each byte to a character, in every pass.
    context: Any = frame.sparkSession.sparkContext
    dataset = getattr(pickles._jdf, "as")(context._jvm.org.apache.spark.sql.Encoders.BINARY())
    rdd: RDD[Any] = RDD(dataset.javaRDD(), context, CPickleSerializer())
    return cluster.persist(DistributedCollection(cluster, rdd))


def split_frame(
    frame: DataFrame, fraction: float, seed: int, group_index: int | None
) -> list[DataFrame]:
    """Return the rows whose hash is above `fraction` of its range, and then the others.

    The order of the rows may differ between jobs, so the hash is of the column at `group_index`,
    or else of all values and a number that tells equal rows apart.
    """
    names = _make_column_names(len(frame.columns))
    keys = [
        functions.col(name) for name in (names if group_index is None else [names[group_index]])
    ]
    if group_index is None:
        digest = functions.xxhash64(*keys, *(key.isNull() for key in keys))
        keys = [digest, functions.row_number().over(Window.partitionBy(digest).orderBy(digest))]
    position = functions.pmod(functions.xxhash64(functions.lit(seed), *keys), 2**31)
    marked = frame.toDF(*names).withColumn("is_test", position < fraction * 2**31)
    sides = (marked.filter(marked["is_test"] == is_test) for is_test in (False, True))
    return [side.drop("is_test").toDF(*frame.columns) for side in sides]


def to_frame(tables: DistributedCollection, schema: pa.Schema) -> DataFrame:
    """Concatenate the Arrow `tables`, in order, into a DataFrame."""
    _check_unique_names(schema.names, "The output")
    types = (_WIDER_TYPES.get(arrow_type, arrow_type) for arrow_type in schema.types)
    renamed = pa.schema(zip(_make_column_names(len(schema)), types, strict=True))
    # A zoned timestamp would show a naive value shifted into the session's time zone.
    struct = from_arrow_schema(renamed, prefer_timestamp_ntz=True)
    pickles = tables.rdd.mapPartitions(_pickle_tables)
    rows = tables.cluster.session.createDataFrame(pickles, _PICKLE_SCHEMA, verifySchema=False)
    unpickle = partial(_unpickle_tables, to_arrow_schema(struct, timezone="UTC"))
    return _map_in_arrow(rows, unpickle, struct).toDF(*schema.names)


def _map_in_arrow(frame: DataFrame, function: Any, schema: StructType) -> DataFrame:
    with ignore_warnings(FutureWarning):  # about unused pandas
        return frame.mapInArrow(function, schema)


def _pickle_items(split: _Splitter, schema: pa.Schema, batches: Batches) -> Batches:
    for item in split(batch.rename_columns(schema.names).cast(schema) for batch in batches):
        yield pa.record_batch([pa.array([pickle.dumps(item, 5)], pa.binary())], ["item"])


def _pickle_tables(tables: Iterable[Any]) -> Iterator[tuple[bytes]]:
    for table in tables:
        if isinstance(table, CapturedFailure):
            raise table.error
        if not isinstance(table, CapturedWarning):
            yield (pickle.dumps(table, 5),)


def _unpickle_tables(schema: pa.Schema, batches: Batches) -> Batches:
    for value in (value for batch in batches for value in batch.column(0)):
        table = pickle.loads(value.as_buffer()).rename_columns(schema.names)
        yield from table.cast(schema, safe=False).combine_chunks().to_batches()


def _make_column_names(count: int) -> list[str]:
    return [f"c{index}" for index in range(count)]


def _check_unique_names(names: list[str], subject: str) -> None:
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise DataError(f"{subject} has several columns named {name!r}; rename them.")
