import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

_TESTS_DIRECTORY = Path(__file__).parent
# Scheduled first, so that no worker starts a long group when the others are about to finish.
_SLOWEST_GROUPS = [
    "prefect",
    "spark",
    "test_cluster",
    "test_study",
    "test_recommend",
    "test_prepared",
    "test_one_pass",
]
# On small tables, the JVM's optimizing compiler and bytecode verifier dominate the CPU time.
_JAVA_OPTIONS = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:MetaspaceSize=256m -XX:ReservedCodeCacheSize=240m "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)
_python_path = [str(_TESTS_DIRECTORY / "support" / "startup"), os.environ.get("PYTHONPATH")]

# Set before anything imports Prefect, Spark or botocore.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    SPARK_LOCAL_IP="127.0.0.1",
    # Idle OpenMP and OpenBLAS threads would busy-wait on the core of another test process.
    OMP_WAIT_POLICY="passive",
    OPENBLAS_THREAD_TIMEOUT="4",
    PYTHONPATH=os.pathsep.join(filter(None, _python_path)),
    SPARK_LAUNCHER_OPTS=_JAVA_OPTIONS,
    SPARK_SUBMIT_OPTS=f"{_JAVA_OPTIONS} -Dspark.python.daemon.module=spark_daemon",
)
os.environ.pop("PREFECT_API_URL", None)


def _find_tmpfs():
    """Return a tmpfs with 8 GB free, if `TMPDIR` is unset. On a disk, a small job mostly waits for I/O."""
    path = "/dev/shm"
    is_usable = "TMPDIR" not in os.environ and os.access(path, os.W_OK)
    return path if is_usable and shutil.disk_usage(path).free > 8e9 else None


_scratch = tempfile.TemporaryDirectory(
    prefix="foldwise-tests-", dir=_find_tmpfs(), ignore_cleanup_errors=True
)
os.environ["TMPDIR"] = tempfile.tempdir = _scratch.name
os.environ["FOLDWISE_HOME"] = os.path.join(_scratch.name, "foldwise")
os.environ["PREFECT_HOME"] = os.path.join(_scratch.name, "prefect")

# A shell's background job ignores SIGINT, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def one_worker():
    """Run jobs on one worker thread, since on tiny batches two threads only contend for the GIL."""
    from support.jobs import use_workers

    with use_workers(1):
        yield


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    """Exclude the imported modules from garbage collections, each of which would take 0.3 s."""
    gc.freeze()
    gc.enable()


@pytest.hookimpl(tryfirst=True)  # before xdist reads the markers
def pytest_collection_modifyitems(items):
    """Assign each test to an xdist group, and move the slowest groups to the front."""
    ranks = {}
    for item in items:
        group = _get_group_name(item)
        item.add_marker(pytest.mark.xdist_group(group))
        ranks[item] = [*_SLOWEST_GROUPS, group].index(group)
    items.sort(key=ranks.get)


def _get_group_name(item):
    """Return one name for the tests that share a JVM, a Prefect server or a module's fixtures."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    arguments = [value[0] if type(value) is tuple and value else value for value in parameters]
    if "spark" in [*item.fixturenames, *(value for value in arguments if type(value) is str)]:
        return "spark"
    uses_server = "running_server" in item.fixturenames or item.path.parent.name == "orchestration"
    return "prefect" if uses_server else item.path.stem


def pytest_runtest_teardown(item, nextitem):
    """Stop the Prefect server after its group, since its services poll the database."""
    if _get_group_name(item) == "prefect" and not (
        nextitem and _get_group_name(nextitem) == "prefect"
    ):
        from support.server import stop_shared_server

        stop_shared_server()
