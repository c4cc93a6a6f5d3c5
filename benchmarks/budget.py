"""Peak memory of fitting and applying every scikit-learn estimator that takes a table, in 1 GB.

python benchmarks/budget.py [NAME...] [--seconds 60] [--no-collect]

Each estimator gets the most rows that may be collected in the budget, or as many as it can train on
in `--seconds`. It is run again on fewer rows after a `BudgetError` or a timeout, and on more if it
took under a quarter of that time. Each run is a process, whose memory is measured from outside,
with that of its children. `--no-collect` passes `collect=False`, which forces trees out of core.
"""

import argparse
import inspect
import math
import multiprocessing
import resource
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from processes import measure_memory
from sklearn.base import is_classifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.utils import all_estimators, get_tags

import foldwise as fw

MEMORY = 10**9
COLUMN_COUNT, CLASS_COUNT, MAX_ROWS = 20, 10, 800_000
FEATURES = [f"x{index}" for index in range(COLUMN_COUNT)]
MAX_OUTPUT_CELLS = 50_000_000
SHRINK_FACTOR = 0.6
# Time per row rises once the rows outgrow the processor's caches.
EXPONENT_MARGIN = 0.2
MULTI_TARGET = {
    "ClassifierChain",
    "MultiOutputClassifier",
    "MultiOutputRegressor",
    "RegressorChain",
}
CATEGORICAL = {"CategoricalNB", "OneHotEncoder", "OrdinalEncoder", "TargetEncoder"}
BINARY = {"FixedThresholdClassifier", "TunedThresholdClassifierCV"}
# Parameters without which the estimator rejects this table.
PARAMETERS = {
    "CCA": {"n_components": 1},
    "GaussianRandomProjection": {"n_components": 10},
    "NuSVC": {"nu": 0.05},
    "PLSCanonical": {"n_components": 1},
    "PLSSVD": {"n_components": 1},
    "SelfTrainingClassifier": {"estimator": LogisticRegression()},
    "SparseRandomProjection": {"n_components": 10},
}
# KernelCenterer takes a square kernel matrix, and FrozenEstimator is never fitted.
EXCLUDED = {"FrozenEstimator", "KernelCenterer"}


def make_estimator(name, estimator_class):
    base = LogisticRegression() if "Classifier" in name else Ridge()
    required = {
        "dictionary": np.eye(5, COLUMN_COUNT),
        "estimator": base,
        "estimators": [("base", base)],
        "param_distributions": {"alpha": [1, 10]},
        "param_grid": {"alpha": [1, 10]},
        "steps": [("scale", StandardScaler()), ("model", base)],
        "transformer_list": [("scale", StandardScaler())],
        "transformers": [("scale", StandardScaler(), FEATURES)],
    }
    parameters = inspect.signature(estimator_class).parameters.values()
    arguments = {
        item.name: required[item.name] for item in parameters if item.default is item.empty
    }
    return estimator_class(**arguments, **PARAMETERS.get(name, {}))


def make_table(name, estimator, row_count):
    """Return positive, noisy features and the targets that `estimator` needs, and their names."""
    generator = np.random.default_rng(0)
    X = generator.random((row_count, COLUMN_COUNT))
    signal = X[:, :2] + X[:, 2:4] + generator.random((row_count, 2)) + 0.1
    if is_classifier(estimator) or name == "NeighborhoodComponentsAnalysis":
        signal = (signal * 4).astype(int) % (2 if name in BINARY | MULTI_TARGET else CLASS_COUNT)
    table = pd.DataFrame((X * 50).astype(int) if name in CATEGORICAL else X, columns=FEATURES)
    targets = ["y0", "y1"] if name in MULTI_TARGET or name.startswith("MultiTask") else ["y0"]
    table[targets] = signal[:, : len(targets)]
    return table, targets if len(targets) > 1 else "y0"


def get_method(estimator):
    return next((name for name in ("predict", "transform") if hasattr(estimator, name)), None)


def estimate_row_count(name, estimator, seconds):
    """Return the rows for `seconds` of training, from scikit-learn's CPU time on growing samples."""
    warnings.simplefilter("ignore")
    # QDA needs more rows than columns in its smallest class.
    row_count, timings = 1000 if name == "QuadraticDiscriminantAnalysis" else 125, []
    while len(timings) < 3 or (timings[-1] < seconds / 50 and row_count < MAX_ROWS / 10):
        table, target = make_table(name, estimator, row_count := 2 * row_count)
        start = time.process_time()
        estimator.fit(table[FEATURES], table[target])
        if method := get_method(estimator):
            getattr(estimator, method)(table[FEATURES])
        timings.append(time.process_time() - start)
    exponent = max(math.log2(timings[-1] / timings[-2]), 1) + EXPONENT_MARGIN
    return min(int(row_count * (seconds / timings[-1]) ** (1 / exponent)), MAX_ROWS)


def predict_budget_error(estimator, path, options):
    with tempfile.TemporaryDirectory() as store, warnings.catch_warnings(action="ignore"):
        plan = fw.explain(estimator, path, memory=MEMORY, store=store, **options)
    return any(step.fidelity == "refused" for step in plan.steps)


def run_jobs(estimator, path, fit_options, connection):
    """Fit and apply, and send the outcome and the kernel's high-water mark of the processes."""
    warnings.simplefilter("ignore")
    options = {"memory": MEMORY, "store": path.parent / "store", "orchestrate": False}
    model = None
    try:
        model = fw.fit(estimator, path, **fit_options, **options)
        outcome = fw.last_report().steps[-1].fidelity
        if method := get_method(model):
            head = fw.read(path).head().to_pandas()[FEATURES][:2]
            width = math.prod(getattr(model, method)(head).shape[1:])
            if width * fw.last_report().rows > MAX_OUTPUT_CELLS:
                sample, _ = make_table(
                    type(estimator).__name__,
                    estimator,
                    MAX_OUTPUT_CELLS // width if width > 500 else 100_000,
                )
                sample.to_parquet(path := path.with_name("sample.parquet"))
                del sample
            fw.predict(model, path, method=method, output=path.with_name("out.parquet"), **options)
    except fw.BudgetError:
        outcome = "refused" if model is None else "output refused"  # explain describes only the fit
    except Exception as error:
        outcome = f"error: {error!r:.200}"
    scopes = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    connection.send((outcome, 1024 * max(resource.getrusage(scope).ru_maxrss for scope in scopes)))


def measure_jobs(context, estimator, path, options, timeout):
    """Return the outcome, the peak of RSS plus the children's private memory, and the CPU time."""
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=run_jobs, args=(estimator, path, options, sender))
    worker.start()
    process, peak, cpu_seconds = psutil.Process(worker.pid), 0, 0.0
    while worker.is_alive() and not receiver.poll(0.5 if peak < 0.7 * MEMORY else 0.1):
        with suppress(psutil.Error):
            peak = max(peak, measure_memory(process))
            cpu_seconds = sum(sum(item.cpu_times()[:4]) for item in (process, *process.children()))
            if cpu_seconds > timeout:
                worker.kill()
    worker.join()
    outcome, high_water_mark = receiver.recv() if receiver.poll() else ("timeout", 0)
    return outcome, max(peak, high_water_mark), cpu_seconds


def call_in_process(context, function, *arguments):
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def measure_estimator(context, name, estimator, seconds, collect):
    """Yield the row count, explain's prediction, the outcome, peak and CPU time of each run."""
    row_count = call_in_process(context, estimate_row_count, name, estimator, seconds)
    was_refused = was_too_large = False
    while row_count >= 100:
        with tempfile.TemporaryDirectory() as directory:
            table, target = make_table(name, estimator, row_count)
            table.to_parquet(path := Path(directory, "table.parquet"), use_dictionary=False)
            options = {"target": target, "collect": collect}
            predicted = call_in_process(context, predict_budget_error, estimator, path, options)
            if predicted and was_refused:  # one refusal at the limit is enough
                row_count = int(SHRINK_FACTOR * row_count)
                continue
            outcome, peak, cpu_seconds = measure_jobs(
                context, estimator, path, options, 2 * seconds
            )
        yield row_count, predicted, outcome, peak, cpu_seconds
        if outcome in ("refused", "output refused", "timeout"):
            was_refused, was_too_large = outcome == "refused", True
            row_count = int(SHRINK_FACTOR * row_count)
        elif (
            was_too_large
            or row_count == MAX_ROWS
            or cpu_seconds > seconds / 4
            or "error" in outcome
        ):
            return
        else:  # the samples overestimated its time
            row_count = min(row_count * (4 if cpu_seconds < seconds / 12 else 2), MAX_ROWS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--no-collect", dest="collect", action="store_false")
    arguments = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "foldwise.flows.api.predict"])
    runs = []
    for name, estimator_class in all_estimators():
        if name in EXCLUDED or (arguments.names and name not in arguments.names):
            continue
        estimator = make_estimator(name, estimator_class)
        if not get_tags(estimator).input_tags.two_d_array:
            continue
        for row_count, predicted, outcome, peak, cpu_seconds in measure_estimator(
            context, name, estimator, arguments.seconds, arguments.collect
        ):
            runs.append((peak, predicted == (outcome == "refused"), outcome.startswith("error")))
            prediction = "refused" if predicted else "accepted"
            figures = f"{peak / 1e6:.0f} MB", f"{cpu_seconds:.0f} s"
            print(
                name, row_count, f"explain: {prediction}", outcome, *figures, sep="\t", flush=True
            )
    peaks, agreements, errors = zip(*runs, strict=True)
    print(f"{len(runs)} runs, {sum(errors)} errors; highest peak {max(peaks) / 1e6:.0f} MB;")
    print(f"explain predicted the outcome of {sum(agreements)}")
    sys.exit(max(peaks) > MEMORY or any(errors))


if __name__ == "__main__":
    main()
