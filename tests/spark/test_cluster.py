"""A real standalone master with two workers, all on loopback."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.server import wait_until
from support.spark import require_spark

ROWS = int(os.environ.get("FOLDWISE_CLUSTER_ROWS", 100_000))


class StandaloneCluster:
    def __init__(self, directory):
        self.directory, self.processes = directory, []
        home = Path(importlib.util.find_spec("pyspark").origin).parent
        java_options = os.environ["SPARK_LAUNCHER_OPTS"]
        self._command = home / "bin" / "spark-class"
        self._environment = os.environ | {
            "SPARK_HOME": str(home),
            "SPARK_SCALA_VERSION": "2.13",
            "SPARK_DAEMON_MEMORY": "256m",
            "SPARK_DAEMON_JAVA_OPTS": f"{java_options} -Dspark.master.rest.enabled=false",
            "SPARK_LOCAL_DIRS": str(directory),
            "PYSPARK_PYTHON": sys.executable,
        }

    def start(self, name, *command):
        with (self.directory / f"{name}.log").open("w") as log:
            streams = {"stdout": subprocess.PIPE if name == "driver" else log, "stderr": log}
            self.processes.append(psutil.Popen(command, env=self._environment, **streams))
        return self.processes[-1]

    def start_daemon(self, name, kind, *arguments):
        address = ("--host", "127.0.0.1", "--webui-port", "0")
        return self.start(
            name, self._command, f"org.apache.spark.deploy.{kind}", *address, *arguments
        )

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def stop(self):
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                for child in [process, *process.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            process.communicate()


@pytest.fixture
def cluster(tmp_path):
    require_spark()
    yield (started := StandaloneCluster(tmp_path))
    started.stop()


def test_job_survives_executor_loss_with_constant_driver_memory(cluster, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    master = f"spark://127.0.0.1:{port}"
    cluster.start_daemon("master", "master.Master", "--port", port)
    assert wait_until(lambda: "ALIVE" in cluster.read_log("master")), cluster.read_log("master")
    resources = ("--cores", "1", "--memory", "512m")
    workers = [
        cluster.start_daemon(
            name, "worker.Worker", *resources, "--work-dir", tmp_path / name, master
        )
        for name in ("one", "two")
    ]
    script = Path(__file__).with_name("driver.py")
    driver = cluster.start("driver", sys.executable, script, master, tmp_path, str(ROWS))

    while not wait_until(lambda: (tmp_path / "victim").is_symlink() or driver.poll() is not None):
        assert all(worker.poll() is None for worker in workers), cluster.read_log("one")
    assert driver.poll() is None, cluster.read_log("driver")
    # Kill the executor's worker too, as when a machine fails.
    ancestors = psutil.Process(int(os.readlink(tmp_path / "victim"))).parents()
    [victim] = [worker for worker in workers if worker in ancestors]
    for process in [victim, *victim.children(recursive=True)]:
        process.kill()
    (tmp_path / "killed").touch()
    output, _ = driver.communicate(timeout=300)
    assert driver.returncode == 0, cluster.read_log("driver")
    assert "Lost executor" in cluster.read_log("driver")

    result, rows = json.loads(output.splitlines()[-1]), np.arange(4000)
    print(result["sizes"])
    X = np.column_stack([np.sin(rows * (index + 1)) * (index + 1) + index for index in range(8)])
    expected = make_pipeline(StandardScaler(), Ridge()).fit(X, np.sin(rows) + np.cos(rows * 3))
    assert result["rows"] == 4000
    np.testing.assert_allclose(result["coef"], expected[-1].coef_, rtol=1e-7, atol=1e-12)

    small, large = result["sizes"]
    assert (small["rows"], large["rows"]) == (ROWS, 10 * ROWS)
    # The added rows take 65 MB.
    assert large["python"] - small["python"] < 5e6
    assert large["heap"] - small["heap"] < 15e6
    assert large["received"] < 1.1 * small["received"]
