"""Neither Spark's session time zone nor the process's changes a relational result."""

import datetime
import os
import subprocess
import sys
from decimal import Decimal

import narwhals as nw
import pandas as pd
import pyarrow as pa
import pytest
from support.relational import assert_frames_match, run_prepare
from support.spark import spark  # noqa: F401

import foldwise as fw
from foldwise.relational import Join, Map, Scan, col, lit, prepare

SESSION_ZONE = "spark.sql.session.timeZone"
# New York skipped 02:30 on 2024-03-10 and repeated 01:30 on 2024-11-03.
TEXT = [
    *("2024-03-10 01:30:00", "2024-03-10 02:30:00", "2024-03-10 03:30:00", "2024-03-10 07:30:00"),
    *("2024-11-03 01:30:00", "2011-12-30 12:00:00", "1969-12-31 23:59:59.999999"),
]
NAIVE = pd.Series(pd.to_datetime(TEXT, format="ISO8601")).dt.as_unit("us")
ZONED = NAIVE.dt.tz_localize("UTC")
SKIPPED_TIME = datetime.datetime(2024, 3, 10, 2, 30)
EVENTS = pd.DataFrame(
    {"text": TEXT, "naive": NAIVE, "zoned": ZONED, "elapsed": NAIVE - SKIPPED_TIME}
)
LOOKUP = pd.DataFrame({"parsed": NAIVE, "row_index": range(len(NAIVE))})
LOCAL = ZONED.dt.tz_convert("America/New_York")
CASES = {
    "naive": (col("naive"), NAIVE),
    "zoned": (col("zoned"), ZONED),
    "elapsed": (col("elapsed"), EVENTS["elapsed"]),
    "parsed": (col("text").cast(nw.Datetime), NAIVE),
    "hour": (col("naive").dt.hour(), NAIVE.dt.hour),
    "day": (col("naive").dt.day(), NAIVE.dt.day),
    "weekday": (col("naive").dt.weekday(), NAIVE.dt.isocalendar().day),
    "date": (col("naive").dt.date(), NAIVE.dt.normalize()),
    "utc_hour": (col("zoned").dt.hour(), NAIVE.dt.hour),
    "local_hour": (col("zoned").dt.convert_time_zone("America/New_York").dt.hour(), LOCAL.dt.hour),
    "paris_hour": (
        col("zoned").dt.convert_time_zone("Europe/Paris").dt.hour(),
        ZONED.dt.tz_convert("Europe/Paris").dt.hour,
    ),
    "is_skipped": (col("naive") == lit(SKIPPED_TIME), NAIVE.eq(SKIPPED_TIME)),
    "is_later": (col("zoned") > lit(LOCAL[1]), ZONED.gt(LOCAL[1])),
    "difference": (col("naive") - lit(SKIPPED_TIME), EVENTS["elapsed"]),
}
STEPS = [
    Scan("events"),
    Map({name: expression for name, (expression, _) in CASES.items()}),
    Join(Scan("lookup"), "parsed"),
]
EXPECTED = pd.DataFrame({name: values for name, (_, values) in CASES.items()}).assign(
    row_index=LOOKUP["row_index"]
)


@pytest.fixture
def zoned_session(spark):  # noqa: F811
    original_zone = spark.conf.get(SESSION_ZONE)
    spark.conf.set(SESSION_ZONE, "America/New_York")
    yield spark
    assert spark.conf.get(SESSION_ZONE) == "America/New_York"
    spark.conf.set(SESSION_ZONE, original_zone)


def create_frame(session, table):
    from pyspark.sql.pandas.types import from_arrow_schema

    schema = from_arrow_schema(table.schema, prefer_timestamp_ntz=True)
    return session.createDataFrame(table, schema)


def test_spark_result_is_independent_of_session_zone(zoned_session):
    events = create_frame(zoned_session, pa.table(EVENTS))
    result = prepare(STEPS, {"events": events, "lookup": LOOKUP})
    assert_frames_match(fw.read(result).to_pandas(), EXPECTED)


def test_spark_decimal_ids_keep_all_digits(spark):  # noqa: F811
    expected = [2**60 + 1, 2**60 + 2]
    table = pa.table({"id": pa.array(map(Decimal, expected), pa.decimal128(38))})
    result = prepare(Map({"id": col("id")}), create_frame(spark, table))
    assert result.toArrow()["id"].to_pylist() == expected


def test_duckdb_result_is_independent_of_process_zone_and_locale():
    # ICU reads both once per process. The Thai locale selects the Buddhist calendar.
    environment = {"TZ": "America/New_York", "LC_ALL": "th_TH.UTF-8"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=os.environ | environment, check=True)


if __name__ == "__main__":
    assert_frames_match(run_prepare(STEPS, {"events": EVENTS, "lookup": LOOKUP}), EXPECTED)
