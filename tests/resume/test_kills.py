"""Recovery from SIGKILL, with real processes."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import joblib

FAULT_BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "faults.py"
SAVE_SCRIPT = """
import os, signal, sys
import numpy as np
from foldwise.flows.deployment.object_loader import save_model

class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)

save_model([np.zeros(100_000), Fatal()], sys.argv[1])
"""


def test_random_kills_leave_results_identical():
    command = [
        sys.executable,
        FAULT_BENCHMARK,
        "campaign",
        "--kills",
        "6",
        "--seed",
        "3",
        "--no-prefect",
    ]
    process = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    result = json.loads(process.stdout)
    assert (result["kills"], result["wrong"]) == (6, [])


def test_kill_during_save_preserves_previous_model(tmp_path):
    joblib.dump("old", path := tmp_path / "model.joblib")
    process = subprocess.run([sys.executable, "-c", SAVE_SCRIPT, path], check=False)
    assert process.returncode == -signal.SIGKILL
    assert joblib.load(path) == "old"
