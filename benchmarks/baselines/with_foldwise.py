"""foldwise, by default in 1 GB. Environment variables select the store and the Prefect server."""

import os
import sys

from workloads import TARGET, build_grid, build_pipeline, print_result

import foldwise as fw

workload, path = sys.argv[1:]
model = build_pipeline(workload, path)
options = {
    "target": TARGET,
    "memory": os.environ.get("MEMORY", "1GB"),
    "store": os.environ["STORE"],
    "orchestrate": "NO_ORCHESTRATE" not in os.environ,
}
if workload.startswith("cv"):
    print_result(fw.cross_val_score(model, path, cv=5, scoring="accuracy", **options))
elif workload == "grid":
    search = fw.search(model, build_grid(), path, cv=5, **options)
    print_result([search.best_index_, *search.cv_results_["mean_test_score"]])
elif workload in ("fit", "fit-all", "retrain"):
    print_result(fw.fit(model, path, **options)[-1].coef_)
else:
    import pandas as pd

    fitted, first_rows = fw.fit(model, path, **options), pd.read_csv(path, nrows=200_000)
    print_result(fitted.score(first_rows, first_rows[TARGET]))
print(fw.last_report(), file=sys.stderr)
