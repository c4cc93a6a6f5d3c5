"""The only package that imports pyspark. Importing the package itself does not."""

import sys
from typing import Any


def is_spark_frame(data: Any) -> bool:
    """Return whether `data` is a Spark DataFrame, without importing pyspark."""
    module = sys.modules.get("pyspark.sql")
    return module is not None and isinstance(data, module.DataFrame)
