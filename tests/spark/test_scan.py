"""Missing values, time zones and column names are read identically from Spark and Arrow."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from support.jobs import call_without_warnings, run_job

import foldwise as fw

TIMESTAMP = dt.datetime(2024, 3, 10, 7, 30, tzinfo=dt.UTC)
UNUSUAL_TABLE = pa.table(
    {
        "a.b": [1.0, None, np.nan, 5.0],
        "back`tick": [1, 2, 3, None],
        "x y'); DROP TABLE t; --": ["it's", None, "", "`"],
        "A.B": [True, False, None, True],
        "moment": [TIMESTAMP + dt.timedelta(hours=hours) for hours in range(4)],
        "clock": [dt.datetime(2024, 3, 10, 2, 30)] * 4,  # which New York skipped
        "day": [dt.date(2024, 3, day) for day in range(1, 5)],
        "price": [Decimal("0.10"), Decimal("2.50"), None, Decimal("-1.00")],
        "id": [2**62 + 1, 2**62 + 3, 5, None],
    }
)


@pytest.fixture
def unusual_frame(spark):
    zone = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    from pyspark.sql.pandas.types import from_arrow_schema

    yield call_without_warnings(
        spark.createDataFrame, UNUSUAL_TABLE, from_arrow_schema(UNUSUAL_TABLE.schema)
    )
    spark.conf.set("spark.sql.session.timeZone", zone)


def test_spark_frame_reads_like_arrow_table(unusual_frame):
    pd.testing.assert_frame_equal(
        fw.read(unusual_frame).to_pandas(), fw.read(UNUSUAL_TABLE).to_pandas()
    )


def test_unusual_names_and_timestamps_survive_fit_and_transform(unusual_frame):
    names = UNUSUAL_TABLE.column_names
    hour = FunctionTransformer(lambda X: X.moment.dt.hour.to_frame("hour"))
    pipeline = make_column_transformer(
        (SimpleImputer(), [*names[:2], "price"]),
        (OneHotEncoder(sparse_output=False, dtype=np.uint8), names[2:3]),
        (hour, ["moment"]),
        verbose_feature_names_out=False,
    ).set_output(transform="pandas")
    expected = pipeline.fit_transform(fw.read(UNUSUAL_TABLE).to_pandas())
    assert expected.hour.tolist() == [7, 8, 9, 10]
    kept_columns = ["moment", "clock", "id"]
    result = run_job(
        fw.transform, run_job(fw.fit, pipeline, unusual_frame), unusual_frame, keep=kept_columns
    ).toArrow()
    assert result.select(kept_columns).to_pylist() == UNUSUAL_TABLE.select(kept_columns).to_pylist()
    pd.testing.assert_frame_equal(
        result.drop(kept_columns).to_pandas(), expected, check_dtype=False
    )


@pytest.mark.usefixtures("spark")
def test_late_value_widens_column_on_executors(tmp_path):
    numbers = [*range(300_000), 0.5]
    (path := tmp_path / "late.csv").write_text("x\n" + "\n".join(map(str, numbers)))
    model = run_job(fw.fit, SimpleImputer(), path, backend="spark", rows=100_000)
    assert model.statistics_ == pytest.approx([np.mean(numbers)], rel=1e-12)
