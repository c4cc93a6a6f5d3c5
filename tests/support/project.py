"""A project directory with the example files and daily data, and processes that run in it."""

import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from foldwise.flows.deployment.object_loader import load_object

ROOT = Path(__file__).parents[2]
CHURN_PIPELINE = f"{ROOT}/examples/churn.py:pipeline"
BLOCKING_PIPELINE = f"{ROOT}/tests/orchestration/blocking_pipeline.py:create_pipeline"
DAY_ROWS = 1200
generate_customers = runpy.run_path(str(ROOT / "examples" / "churn.py"))["customers"]
DEPLOYMENT_DOCS = (ROOT / "docs" / "deployments.md").read_text()


def get_documented_command(start: str) -> list[str]:
    """Return the arguments of the documented command that begins with `start`, relative to examples/."""
    (line,) = re.findall(rf"(?m)^{start}.*", DEPLOYMENT_DOCS)
    return shlex.split(line.replace("examples/", ""))


@dataclass(frozen=True)
class Project:
    directory: Path

    @property
    def days(self) -> list[Path]:
        return sorted(self.directory.glob("data/days/*.csv"))

    @property
    def versions(self) -> list[Path]:
        return sorted(path.parent for path in self.directory.glob("models/*/record.json"))

    def add_day(self, **columns: object) -> None:
        day, temp_path = len(self.days), self.directory / "draft"
        generate_customers(day, DAY_ROWS).assign(**columns).to_csv(temp_path, index=False)
        temp_path.rename(self.directory / "data" / "days" / f"{day}.csv")

    def block_pipeline(self) -> None:
        """Add a day of data on which `BLOCKING_PIPELINE` blocks."""
        self.add_day(months=999)
        (self.directory / "block").touch()

    def is_pipeline_blocked(self) -> bool:
        return (self.directory / "blocked").exists()

    def unblock_pipeline(self) -> None:
        (self.directory / "block").unlink(missing_ok=True)

    def assert_matches_sklearn(self, model: object, pipeline: str) -> None:
        """Assert that `model`, an estimator or a version directory, equals scikit-learn's fit on all days."""
        frame = pd.concat(map(pd.read_csv, self.days), ignore_index=True)
        expected = clone(load_object(pipeline)).fit(frame.drop(columns="left"), frame.left)
        model = joblib.load(model / "model.joblib") if isinstance(model, Path) else model
        np.testing.assert_allclose(model[-1].coef_, expected[-1].coef_, rtol=1e-7)

    @contextmanager
    def start_process(self, *module: str, **environment: str) -> Iterator[subprocess.Popen[bytes]]:
        """Run a Python module that writes to `log`, and kill its process group on exit."""
        with (
            open(self.directory / "log", "ab") as log,
            subprocess.Popen(
                [sys.executable, "-m", *module],
                cwd=self.directory,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            ) as process,
        ):
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                print(self.log)

    @property
    def log(self) -> str:
        return (self.directory / "log").read_text()


@pytest.fixture
def project(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Project]:
    for name in ("churn.py", "job.yaml", "prefect.yaml"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    (tmp_path / "data" / "days").mkdir(parents=True)
    generate_customers(99, 300).to_csv(tmp_path / "data" / "held-out.csv", index=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BLOCKING_DIRECTORY", str(tmp_path))
    project = Project(tmp_path)
    for _ in range(3):
        project.add_day()
    yield project
    project.unblock_pipeline()
