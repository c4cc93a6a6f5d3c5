"""Compare foldwise with the baselines, as separate processes that each start from the CSV file.

python benchmarks/compare.py fit cv cv-sgd grid
"""

import argparse

import numpy as np
import pandas as pd
import tables
from processes import measure_fresh_run, measure_workload, select_median, start_server

# The tables and the baseline libraries of each workload.
WORKLOADS = {
    "fit": (["generated", "kdd"], ["sklearn", "lale", "dask"]),
    "fit-all": (["tenfold"], ["dask"]),
    "cv": (["generated", "kdd"], ["sklearn"]),
    "cv-sgd": (["million"], ["sklearn", "lale"]),
    "grid": (["million"], ["sklearn"]),
    "cv-logistic": (["generated"], ["sklearn"]),
    "xgboost": (["numbered"], ["sklearn"]),
    "lightgbm": (["numbered"], ["sklearn"]),
}


def compare_workload(workload, table, baselines, server, repeat):
    path = tables.get_csv(table)
    # Lale and dask-ml must be told the classes.
    classes = pd.read_csv(path, usecols=["label"], dtype="category").label.cat.categories
    path.with_suffix(".csv.classes").write_text("\n".join(sorted(map(str, classes))))
    modes = {
        "server running": server.environment,
        "embedded server": {},
        "orchestrate=False": {"NO_ORCHESTRATE": "1"},
    }
    runs = {}
    for mode in modes if workload == "fit" else ["server running"]:
        count = repeat if mode == "server running" else 1
        runs[f"foldwise, {mode}"] = select_median(
            measure_fresh_run(workload, path, modes[mode]) for _ in range(count)
        )
    foldwise_run = runs["foldwise, server running"]
    print(f"\n{workload} on {table}\n\n{foldwise_run.log}", flush=True)
    for baseline in baselines:
        try:
            runs[baseline] = measure_workload(baseline, workload, path, {})
        except RuntimeError as error:
            print(error)
    print("| | seconds | ratio | peak GB | difference |\n|---|---|---|---|---|")
    for name, run in runs.items():
        difference = ""
        if name.startswith("foldwise") and "sklearn" in runs:
            expected = np.array(runs["sklearn"].result)
            scale = np.abs(expected).max() if workload == "fit" else 1
            difference = f"{np.abs(run.result - expected).max() / scale:.1e}"
        summary = (
            f"{run.seconds:.1f} | {run.seconds / foldwise_run.seconds:.1f} | {run.peak / 1e9:.2f}"
        )
        print(f"| {name} | {summary} | {difference} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("works", nargs="+", choices=WORKLOADS)
    parser.add_argument("--tables", nargs="+", help="only these")
    parser.add_argument("--peers", nargs="*", help="only these")
    parser.add_argument("--repeat", type=int, default=3, help="runs with the server, for a median")
    arguments = parser.parse_args()
    with start_server() as server:
        for workload in arguments.works:
            names, baselines = WORKLOADS[workload]
            for table in arguments.tables or names:
                selected = baselines if arguments.peers is None else arguments.peers
                compare_workload(workload, table, selected, server, arguments.repeat)


if __name__ == "__main__":
    main()
