"""Run a benchmark script as a separate process, and measure its time and peak memory."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from tables import WORK_DIRECTORY

from foldwise.flows.orchestration import run_local_server

SCRIPT_DIRECTORY = Path(__file__).parent / "baselines"
REQUIREMENTS = {
    "sklearn": [
        "scikit-learn==1.10.0",
        "pandas==3.1.2",
        "pyarrow==27.0.0",
        "xgboost-cpu==3.4.1",
        "lightgbm==4.7.0",
    ],
    "lale": ["lale==0.9.5", "numpy<2", "pandas<3", "pyarrow<18"],
    "dask": ["dask-ml==2025.1.0", "dask[dataframe]", "pyarrow"],
}
# Lale's dependencies have no build for a later Python.
_INTERPRETERS = {"lale": "python3.12"}
_SAMPLE_INTERVAL = 0.5

# A child's peak memory includes its parent's at the fork, so a small launcher starts it.
LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print([time.perf_counter() - start, usage.ru_maxrss * 1024])
sys.exit(bool(status))
"""


@dataclass(frozen=True)
class Measurement:
    """`peak` is the resident size of the largest process with its forks, in bytes."""

    seconds: float
    peak: int
    result: list | None
    log: str


def get_python(library):
    """Return the interpreter for `library`, creating a baseline's environment on first use."""
    if library not in REQUIREMENTS:
        return sys.executable
    python = WORK_DIRECTORY / f"venv-{library}" / "bin" / "python"
    if not python.exists():
        interpreter = _INTERPRETERS.get(library, sys.executable)
        subprocess.run([interpreter, "-m", "venv", python.parents[1]], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "--quiet", *REQUIREMENTS[library]], check=True
        )
    return python


@contextmanager
def start_server():
    """Run a Prefect server in the benchmarks' own home, with bytecode caching on as for users."""
    os.environ |= {"FOLDWISE_HOME": str(WORK_DIRECTORY / "home"), "DO_NOT_TRACK": "1"}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with run_local_server() as server:
        yield server


def measure_fresh_run(workload, path, environment):
    """Measure one run of foldwise with an empty store."""
    with tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as store:
        return measure_workload("foldwise", workload, path, {"STORE": store, **environment})


def load_page_cache(path):
    """Read a file, or a directory's files, so that no run waits for the disk."""
    for file_path in sorted(Path(path).glob("*")) or [path]:
        with open(file_path, "rb") as file:
            while file.read(1 << 20):
                pass


def select_median(runs):
    runs = sorted(runs, key=lambda run: run.seconds)
    return runs[len(runs) // 2]


def measure_workload(library, workload, path, environment):
    script = [get_python(library), SCRIPT_DIRECTORY / f"with_{library}.py", workload, path]
    load_page_cache(path)
    return time_command(script, environment)


def measure_memory(process):
    """Return the resident bytes of `process`, plus those that its forks do not share with it.

    Other children, such as an embedded Prefect server, are outside a job's budget.
    """
    forks = [child for child in process.children() if child.cmdline() == process.cmdline()]
    return sum(fork.memory_full_info().uss for fork in forks) + process.memory_info().rss


def time_command(command, environment, timeout=math.inf):
    """Measure `command`, whose last line of output, if there is any, must be JSON.

    After `timeout` seconds it is killed, and the result is None.
    """
    deadline = time.perf_counter() + timeout
    launcher = psutil.Popen(
        [sys.executable, "-S", "-c", LAUNCHER, *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
        cwd=WORK_DIRECTORY,
    )
    peak = 0
    while launcher.returncode is None:
        if time.perf_counter() > deadline:
            for process in [*launcher.children(recursive=True), launcher]:
                with suppress(psutil.Error):
                    process.kill()
            return Measurement(timeout, peak, None, launcher.communicate()[1])
        with suppress(psutil.Error):
            peak = max([peak, *map(measure_memory, launcher.children())])
        with suppress(subprocess.TimeoutExpired):
            output, log = launcher.communicate(timeout=_SAMPLE_INTERVAL)
    if launcher.returncode:
        raise RuntimeError(f"{Path(command[1]).name} failed:\n{log[-3000:]}")
    *_, result, usage = ["null", *output.splitlines()]
    seconds, high_water_mark = json.loads(usage)
    return Measurement(seconds, max(peak, high_water_mark), json.loads(result), log)
