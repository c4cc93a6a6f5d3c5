"""Finds the caller's SparkSession, or starts a local one that is bound to loopback."""

import importlib.util
import os
import shutil
import sys
from contextlib import suppress

lazy from pyspark.errors import PySparkRuntimeError
lazy from pyspark.sql import SparkSession

from foldwise.backends.errors import FoldwiseError

_LOOPBACK = "127.0.0.1"
_LOCAL_CONFIG = {
    "spark.app.name": "foldwise",
    "spark.master": "local[*]",
    "spark.driver.host": _LOOPBACK,
    "spark.driver.bindAddress": _LOOPBACK,
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "ERROR",
    "spark.sql.session.timeZone": "UTC",
}


def check_spark_installed() -> None:
    """Raise FoldwiseError unless pyspark and Java are installed."""
    if importlib.util.find_spec("pyspark") is None:
        raise FoldwiseError("The Spark backend needs foldwise's extra spark: pip install pyspark.")
    java_home = os.environ.get("JAVA_HOME")
    if not shutil.which(os.path.join(java_home, "bin", "java") if java_home else "java"):
        raise FoldwiseError(
            "The Spark backend needs Java 17 or later: install it (on Debian, apt-get install "
            "default-jre-headless), and put it on the PATH or set JAVA_HOME."
        )


def get_session() -> SparkSession:
    """Return the active session, or start a local one that lasts until the process exits."""
    check_spark_installed()
    with suppress(PySparkRuntimeError):
        return SparkSession.active()
    if "PYSPARK_GATEWAY_PORT" in os.environ:  # spark-submit has configured the master
        return SparkSession.builder.getOrCreate()
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", _LOOPBACK)
    # Spark's default heap of 1 GB is too small for several copies of a batch per core.
    heap = {"spark.driver.memory": f"{1024 + 256 * (os.cpu_count() or 1)}m"}
    return SparkSession.builder.config(map={**_LOCAL_CONFIG, **heap}).getOrCreate()
