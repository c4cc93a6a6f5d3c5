"""Run one job with either library, and print its seconds without imports and DataFrame loading."""

import importlib
import os
import sys
import time
from functools import partial
from pathlib import Path

import joblib
import pandas as pd
from sklearn.model_selection import GridSearchCV, cross_val_score

name, library, job, form, path, model_path = sys.argv[1:]
case = importlib.import_module(name)
pipeline, grid, target = case.pipeline, case.grid, case.TARGET
model, output = joblib.load(model_path), "output.parquet"
used_columns = [*case.NUMBERS, *case.TEXT, target]
data = pd.read_parquet(path, columns=used_columns) if form == "frame" else path


def run_sklearn_job():
    if form == "csv":
        X = pd.read_csv(path, engine="pyarrow", usecols=used_columns)
    else:
        X = data if form == "frame" else pd.read_parquet(path, columns=used_columns)
    jobs = {
        "fit": lambda: pipeline.fit(X, X[target]),
        "cv": lambda: cross_val_score(pipeline, X, X[target], n_jobs=workers),
        "search": lambda: GridSearchCV(pipeline, grid, n_jobs=workers).fit(X, X[target]),
        "predict": lambda: pd.DataFrame({"prediction": model.predict(X)}).to_parquet(output),
        "transform": lambda: pd.DataFrame(model.transform(X), copy=False).to_parquet(output),
    }
    # Two workers are slower on a small table, and each would take 12 GB on a large one.
    workers = 2 if 100_000 < len(X) < 10_000_000 else 1
    jobs[job]()


def bind_foldwise_job():
    import foldwise as fw

    calls = {
        "fit": lambda: partial(fw.fit, pipeline, data, target=target),
        "cv": lambda: partial(fw.cross_val_score, pipeline, data, target=target),
        "search": lambda: partial(fw.search, pipeline, grid, data, target=target),
        "predict": lambda: partial(fw.predict, model, data, output=output),
        "transform": lambda: partial(fw.transform, model, data, output=output),
        "recommend": lambda: partial(fw.recommend, case.classifier, data, target=case.CLASSES),
    }
    memory = None if form == "frame" else "1GB"  # a frame alone may take more
    store, orchestrate = os.environ["STORE"], library == "foldwise"
    return partial(calls[job](), memory=memory, store=store, orchestrate=orchestrate)


Path(output).unlink(missing_ok=True)
run_job = run_sklearn_job if library == "sklearn" else bind_foldwise_job()
start = time.perf_counter()
run_job()
print(time.perf_counter() - start)
