"""Runs a relational statement as a lazy Spark DataFrame."""

from collections.abc import Hashable, Mapping
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, functions, types

from foldwise.backends.relational import kinds
from foldwise.backends.relational.dialects import SPARK
from foldwise.backends.relational.kinds import DATETIME, DURATION, INTEGER, Type
from foldwise.backends.relational.query import ROW_ID_COLUMN, Input, Statement
from foldwise.backends.runtime.warning_filters import ignore_warnings
from foldwise.backends.spark.frames import get_arrow_schema


def get_column_types(frame: DataFrame) -> dict[Hashable, Type]:
    """Return each column's type. A decimal of scale 0 is an integer, as a float would round IDs."""
    schema = get_arrow_schema(frame)
    return {
        name: INTEGER if getattr(arrow_type, "scale", None) == 0 else Type.from_arrow(arrow_type)
        for name, arrow_type in zip(schema.names, schema.types, strict=True)
    }


def from_arrow(session: SparkSession, table: pa.Table) -> DataFrame:
    with ignore_warnings(FutureWarning):  # about unused pandas
        return session.createDataFrame(table)


def encode_frame(frame: DataFrame, query_input: Input) -> DataFrame:
    """Select and encode the columns of `query_input`, by index since Spark would parse names."""
    fields = {field.name: (f"i{index}", field.dataType) for index, field in enumerate(frame.schema)}
    expressions = [f"monotonically_increasing_id() AS {ROW_ID_COLUMN}"]
    for name, term in query_input.columns.items():
        alias, spark_type = fields[str(name)]
        expressions.append(f"{_get_encoder(spark_type, term.type).format(alias)} AS {term}")
    return frame.toDF(*(alias for alias, _ in fields.values())).selectExpr(*expressions)


def run_statement(statement: Statement, frames: Mapping[str, DataFrame]) -> DataFrame:
    """Return the decoded result of `statement` on the encoded input `frames`."""
    inputs = ", ".join(f"{name} AS (SELECT * FROM {{{name}}})" for name in frames)
    sql = statement.sql.replace("WITH", f"WITH {inputs},", 1)
    values: dict[str, Any] = dict(statement.values)
    result = next(iter(frames.values())).sparkSession.sql(sql, values, **frames)
    columns = (
        functions.expr(_get_decoder(term.type).format(column)).alias(str(name))
        for column, (name, term) in zip(result.columns, statement.outputs.items(), strict=True)
    )
    return result.select(*columns)


def _get_encoder(spark_type: types.DataType, column_type: Type) -> str:
    """Return the SQL template that converts a column of `spark_type` to its physical type."""
    if isinstance(spark_type, types.DateType):
        return f"unix_date({{0}}) * {kinds.MICROSECONDS_PER_DAY}"
    if column_type == DURATION:
        return SPARK["microseconds"].format(SPARK["timestamp"].format(0) + " + {0}")
    if column_type == DATETIME:
        return SPARK["microseconds"]
    return "unix_micros({0})" if column_type.zone else f"CAST({{0}} AS {column_type.sql})"


def _get_decoder(column_type: Type) -> str:
    """Return the SQL template that converts a column from its physical type to `column_type`."""
    if column_type == DURATION:
        return f"{SPARK['timestamp']} - {SPARK['timestamp'].format(0)}"
    if column_type == DATETIME:
        return SPARK["timestamp"]
    return "timestamp_micros({0})" if column_type.zone else "{0}"
