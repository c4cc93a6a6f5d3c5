"""scikit-learn on the whole table in memory."""

import os
import sys

# Two workers fit in 24 GB only if the table is memory-mapped and the reader's copy is freed.
os.environ |= {"ARROW_DEFAULT_MEMORY_POOL": "system", "JOBLIB_TEMP_FOLDER": "."}

import joblib
import pandas as pd
import pyarrow as pa
from sklearn.model_selection import GridSearchCV, cross_val_score
from workloads import TARGET, build_grid, build_pipeline, print_result

workload, path = sys.argv[1:]
X = pd.read_csv(path, engine="pyarrow")
if workload in ("cv", "cv-logistic"):
    X = joblib.load(joblib.dump(X, "table.joblib")[0], mmap_mode="r")
    pa.default_memory_pool().release_unused()
y, model = X.pop(TARGET), build_pipeline(workload, path)
if workload.startswith("cv"):
    workers = 1 if y.nunique() > 20 else 2  # with KDD's 23 classes, two exceed the memory
    print_result(cross_val_score(model, X, y, cv=5, scoring="accuracy", n_jobs=workers))
elif workload == "grid":
    search = GridSearchCV(model, build_grid(), cv=5, n_jobs=2).fit(X, y)
    print_result([search.best_index_, *search.cv_results_["mean_test_score"]])
elif workload == "fit":
    print_result(model.fit(X, y)[-1].coef_)
else:
    print_result(model.fit(X, y).score(X[:200_000], y[:200_000]))
