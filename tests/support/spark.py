"""One local SparkSession for all the tests of a process."""

import os

import pytest

from foldwise.backends.errors import FoldwiseError
from foldwise.backends.spark.session import check_spark_installed, get_session


def require_spark():
    try:
        check_spark_installed()
    except FoldwiseError as error:
        (pytest.fail if os.environ.get("FOLDWISE_REQUIRE_SPARK") else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def spark():
    require_spark()
    started = get_session()
    started.conf.set("spark.sql.shuffle.partitions", "4")
    return started
