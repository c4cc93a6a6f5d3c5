"""The driver program of `test_cluster.py`: `driver.py MASTER DIRECTORY ROWS`. It prints JSON."""

import json
import os
import sys
import time
from pathlib import Path

import psutil
from pyspark.sql import SparkSession
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import foldwise as fw

master, directory, rows = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
driver_id = os.getpid()


def wait_for_kill(X):
    """Make the first worker record its process ID and block until the test has killed it."""
    if os.getpid() != driver_id:
        try:
            os.symlink(str(os.getpid()), directory / "victim")
        except FileExistsError:
            return X
        while not (directory / "killed").exists():
            time.sleep(0.05)
    return X


def make_table(row_count):
    columns = [f"sin(id * {index + 1}) * {index + 1} + {index} AS x{index}" for index in range(8)]
    return spark.range(0, row_count, 1, 4).selectExpr(*columns, "sin(id) + cos(id * 3) AS y")


def fit(frame, *middle):
    pipeline = make_pipeline(StandardScaler(), *middle, Ridge())
    return fw.fit(pipeline, frame, target="y", store=directory / "store", orchestrate=False)


def measure_memory(row_count):
    fit(make_table(row_count))
    runtime = spark.sparkContext._jvm.java.lang.Runtime.getRuntime()
    runtime.gc()
    report = fw.last_report()
    return {
        "rows": report.rows,
        "python": report.peak_memory,
        "heap": runtime.totalMemory() - runtime.freeMemory(),
        "java": psutil.Process(spark.sparkContext._gateway.proc.pid).memory_info().rss,
        "received": report.received,
    }


settings = {
    "spark.master": master,
    "spark.driver.host": "127.0.0.1",
    "spark.driver.memory": "512m",
    "spark.executor.memory": "512m",
    "spark.executor.extraJavaOptions": os.environ.get("SPARK_LAUNCHER_OPTS", ""),
    "spark.scheduler.minRegisteredResourcesRatio": "1",
    "spark.cores.max": "2",
    "spark.ui.enabled": "false",
}
spark = SparkSession.builder.config(map=settings).getOrCreate()
sizes = [measure_memory(rows), measure_memory(10 * rows)]
model = fit(make_table(4000).repartition(4, "x0"), FunctionTransformer(wait_for_kill))
result = {"sizes": sizes, "rows": fw.last_report().rows, "coef": model[-1].coef_.tolist()}
print(json.dumps(result))
