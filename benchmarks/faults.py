"""Kill jobs at random moments, resume them, and check that the results are bit-identical.

python benchmarks/faults.py campaign [--kills 100] [--seed 0]
python benchmarks/faults.py late [--seconds 15]

`late` kills one job at 75% of its time and measures the resume. Both modes need the `dev` extra and
`fork`.
"""

import argparse
import importlib
import itertools
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import joblib
import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import foldwise as fw
from foldwise.flows.orchestration import run_local_server
from foldwise.storage.store.store import Store

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.s3 import S3
from support.tables import NULLABLE_COLUMNS, NUMERIC_COLUMNS, make_table_subset

ROWS, BATCH_ROWS = 600, 200
LEARNERS = {
    "exact": (RidgeClassifier(), {"model__alpha": [1, 30]}),
    "iterative": (LogisticRegression(), {"model__alpha": [100, 1]}),
    "sequential": (
        SGDClassifier(max_iter=3, tol=None, shuffle=True, random_state=0),
        {"model__alpha": [0.001, 0.1]},
    ),
}
JOBS = ("fit", "cv", "search")
_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Case:
    job: str
    learner: str
    remote: bool = False
    orchestrate: bool = False


@dataclass(frozen=True)
class RunResult:
    """The outcome of one run. `digest` and `report` are None if the job was killed."""

    seconds: float
    digest: str | None = None
    report: Any = None


def build_pipeline(model: Any) -> Pipeline:
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    text = OneHotEncoder(handle_unknown="ignore")
    prepare = make_column_transformer(
        (numbers, NUMERIC_COLUMNS + NULLABLE_COLUMNS), (text, ["colour"])
    )
    return Pipeline([("prepare", prepare), ("model", model)])


def hash_job_result(case: Case, data: str, store: str, batch_rows: int | None = BATCH_ROWS) -> str:
    """Run the job, and return a hash of all its fitted values and scores."""
    model, grid = LEARNERS[case.learner]
    source = fw.read(data, batch_rows=batch_rows)
    keywords = {"target": "binary", "store": store, "orchestrate": case.orchestrate}
    keywords |= {"collect": False, "progress": False}
    if case.job == "fit":
        models, scores = [fw.fit(build_pipeline(model), source, **keywords)], []
    elif case.job == "cv":
        result = fw.cross_validate(
            build_pipeline(model), source, cv=2, return_estimator=True, **keywords
        )
        models, scores = result["estimator"], result["test_score"]
    else:
        search = fw.search(build_pipeline(model), grid, source, cv=2, **keywords)
        models, scores = [search.best_estimator_], search.cv_results_["mean_test_score"]
    head = source.head().to_pandas()
    learned = [
        (fitted[-1].coef_, fitted[-1].intercept_, fitted[0].transform(head)) for fitted in models
    ]
    return str(
        joblib.hash([np.asarray(part).tobytes() for part in itertools.chain([scores], *learned)])
    )


def run_in_child(job: Callable[[], str], kill_after: float = _TIMEOUT_SECONDS) -> RunResult:
    """Run `job` in a forked child, and send it SIGKILL after `kill_after` seconds."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def send_result() -> None:
        warnings.simplefilter("ignore")
        sender.send((job(), fw.last_report()))

    child, start = context.Process(target=send_result), time.perf_counter()
    child.start()
    sender.close()
    try:
        reply = receiver.recv() if receiver.poll(kill_after) else ()
        return RunResult(time.perf_counter() - start, *reply)
    finally:
        child.kill()
        child.join()


def write_data(directory: Path, rows: int) -> str:
    make_table_subset([*NUMERIC_COLUMNS, *NULLABLE_COLUMNS, "colour"], "binary", rows=rows).to_csv(
        directory / "data.csv", index=False
    )
    return str(directory / "data.csv")


@contextmanager
def start_servers(remote: bool, orchestrate: bool) -> Iterator[None]:
    """Run S3 and Prefect in separate processes, since this one must fork without threads."""
    with ExitStack() as stack:
        if remote:
            s3 = S3()
            process = multiprocessing.get_context("fork").Process(target=s3.server.serve_forever)
            process.start()
            stack.callback(process.kill)
            os.environ.update(s3.environment)
            importlib.import_module("s3fs")
            run_in_child(lambda: str(fsspec.filesystem("s3").mkdir("faults")))
        if orchestrate:
            importlib.import_module("foldwise.flows.orchestration.client.flow")
            os.environ.update(stack.enter_context(run_local_server()).environment)
        yield


def draw_cases(rng: random.Random, remote: bool, orchestrate: bool) -> Iterator[Case]:
    """Yield every job with every learner in turn, a third on S3 and a fifth under Prefect."""
    pairs = list(itertools.product(JOBS, LEARNERS))
    while True:
        for job, learner in rng.sample(pairs, len(pairs)):
            draws = rng.random() < 1 / 3, rng.random() < 1 / 5
            yield Case(job, learner, remote and draws[0], orchestrate and draws[1])


def run_campaign(
    directory: Path, kills: int, seed: int, remote: bool, orchestrate: bool
) -> dict[str, Any]:
    """Kill each job up to three times, until `kills` kills have hit a job that was running."""
    rng, data = random.Random(seed), write_data(directory, ROWS)
    hash_job_result(Case("cv", "exact"), data, str(directory / "warm"))
    counts: Counter[str] = Counter()
    uninterrupted: dict[Case, RunResult] = {}
    expected: dict[tuple[str, str], str | None] = {}
    failures: list[str] = []

    def make_fresh_job(case: Case) -> tuple[Callable[[], str], str]:
        store = f"{'s3://faults' if case.remote else directory}/{uuid.uuid4().hex}"
        return partial(hash_job_result, case, data, store), store

    with start_servers(remote, orchestrate):
        for case in draw_cases(rng, remote, orchestrate):
            if counts["kills"] == kills:
                break
            if case not in uninterrupted:
                uninterrupted[case] = run_in_child(make_fresh_job(case)[0])
            expected_digest = expected.setdefault(
                (case.job, case.learner), uninterrupted[case].digest
            )
            job, store = make_fresh_job(case)
            remaining, result = uninterrupted[case].seconds, RunResult(0)
            for _ in range(min(3, kills - counts["kills"])):
                if (result := run_in_child(job, rng.uniform(0, remaining))).digest:
                    break
                remaining -= result.seconds / 2  # the next run has less to do
                location = "s3" if case.remote else "local"
                counts.update(
                    ["kills", case.job, case.learner, location, *["prefect"] * case.orchestrate]
                )
            result = result if result.digest else run_in_child(job)
            counts.update(
                jobs=1, jobs_that_reused=int(bool(result.report and result.report.reused))
            )
            digests = {result.digest, uninterrupted[case].digest}
            if not expected_digest or digests != {expected_digest}:
                failures.append(f"{case} gave a different result")
            elif (spills := run_in_child(partial(_list_leftover_files, store)).digest) != "[]":
                failures.append(f"{case} left {spills}")
    return {**counts, "wrong": failures}


def _list_leftover_files(store: str) -> str:
    """List the files that jobs left in `store`, except temporary files of killed writes."""
    items = Store(store).backend.list_files("jobs")
    return str([item.path for item in items if "/drafts/" not in item.path])


def measure_late_kill(directory: Path, seconds: float) -> dict[str, Any]:
    """Kill a job of about `seconds` at 75%. Start-up is the time of a fully cached run."""
    data, case = write_data(directory, 200_000), Case("fit", "sequential")
    model = LEARNERS[case.learner][0]

    def run_job(store: str, kill_after: float = _TIMEOUT_SECONDS) -> RunResult:
        return run_in_child(
            partial(hash_job_result, case, data, str(directory / store), 20_000), kill_after
        )

    hash_job_result(case, data, str(directory / "warm"), 20_000)
    short = run_job("short")
    model.set_params(max_iter=13)
    per_epoch = max(run_job("longer").seconds - short.seconds, 0.1) / 10
    model.set_params(max_iter=max(round((seconds - short.seconds) / per_epoch), 0) + 3)
    full, start_up = run_job("whole"), run_job("whole")
    killed, resumed = run_job("killed", 0.75 * full.seconds), run_job("killed")
    faults = {
        "the job ended before the kill; try on a quieter machine": killed.digest,
        "the resumed job gave a different result": resumed.digest != full.digest,
    }
    return {
        "whole": full.seconds,
        "killed_at": killed.seconds,
        "start_up": start_up.seconds,
        "rest": resumed.seconds,
        "passes": {"whole": full.report.passes, "rest": resumed.report.passes},
        "quarter_plus_start_up": full.seconds / 4 + start_up.seconds,
        "wrong": [fault for fault, happened in faults.items() if happened],
    }


def main() -> int:
    parser = argparse.ArgumentParser(description="Kill jobs, resume them and compare the bits.")
    parser.add_argument("mode", choices=("campaign", "late"))
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=15)
    for name in ("s3", "prefect"):
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix="foldwise-faults-") as name:
        os.environ.update(FOLDWISE_HOME=f"{name}/home", PREFECT_HOME=f"{name}/prefect")
        os.environ.update(DO_NOT_TRACK="1", PREFECT_SERVER_ANALYTICS_ENABLED="false")
        if arguments.mode == "late":
            result = measure_late_kill(Path(name), arguments.seconds)
        else:
            result = run_campaign(
                Path(name), arguments.kills, arguments.seed, arguments.s3, arguments.prefect
            )
    print(json.dumps(result, indent=2))
    return bool(result["wrong"])


if __name__ == "__main__":
    sys.exit(main())
