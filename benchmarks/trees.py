"""Compare trees with scikit-learn's, as whole processes that start from a CSV file.

python benchmarks/trees.py forest boosting search-boosting search-lightgbm [--tables generated fars]
python benchmarks/trees.py forest-500 boosting --tables generated tenfold --no-peer
python benchmarks/trees.py seeds
"""

import argparse
import sys
import tempfile
import warnings

import numpy as np
import pandas as pd
import tables
from processes import SCRIPT_DIRECTORY, load_page_cache, start_server, time_command
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

import foldwise as fw
from foldwise.monoids.trees import config

WORKLOADS = ["forest", "forest-500", "boosting", "search-boosting", "search-lightgbm", "seeds"]
TEST_ROWS, SET_COUNT, SEED_COUNT = 50_000, 30, 10


def write_test_rows(table):
    """Write rows that `table` does not have, except for KDD, whose rows repeat."""
    makers = {
        "fars": lambda: tables.split_fars()[1],
        "kdd": lambda: pd.read_parquet(tables.KDD).sample(TEST_ROWS, random_state=0),
    }
    frame = makers.get(table, lambda: tables.generate_frame(TEST_ROWS, seed=1000))()
    return tables.write_csv(tables.WORK_DIRECTORY / f"{table}-test.csv", [frame])


def compare_workload(workload, table, encoding, libraries, server):
    path, test_path, runs = tables.get_csv(table), write_test_rows(table), []
    for library in libraries:
        script = SCRIPT_DIRECTORY / "tree_models.py"
        command = [sys.executable, script, library, workload, encoding, path, test_path]
        load_page_cache(path)
        with tempfile.TemporaryDirectory(dir=tables.WORK_DIRECTORY) as store:
            runs.append(run := time_command(command, {"STORE": store, **server.environment}))
        figures = (
            f"{run.seconds:.1f} s",
            f"{run.seconds / runs[0].seconds:.2f}x",
            f"{run.peak / 1e9:.2f} GB",
        )
        print(workload, table, encoding, library, *figures, run.result, sep=" | ", flush=True)


def compare_seeds():
    """Print where a forest's test accuracy lies among scikit-learn's, on the largest small sets."""
    # Without this, scikit-learn's own builder would grow nearly all of such small trees.
    config.SUBTREE_ROWS = config.RANGED_SUBTREE_ROWS = 30
    warnings.simplefilter("ignore")
    index = pd.read_csv(tables.CORPUS / "index.csv").query("rows <= 6000 and columns <= 60")
    index = index.sort_values("rows", ascending=False).drop_duplicates("family").head(SET_COUNT)
    deviations, inside_count = [], 0
    for name in index.name:
        X = pd.read_parquet(tables.CORPUS / f"{name}.parquet")
        y, X = X.pop("target").astype(str), pd.get_dummies(X, dtype=float).rename(columns=str)
        X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, random_state=0)
        model = RandomForestClassifier(20, random_state=0)
        forests = (clone(model).set_params(random_state=seed + 1) for seed in range(SEED_COUNT))
        scores = [forest.fit(X, y).score(X_test, y_test) for forest in forests]
        with tempfile.TemporaryDirectory() as store:
            fitted = fw.fit(model, (X, y), collect=False, orchestrate=False, store=store)
        score = fitted.score(X_test, y_test)
        inside_count += min(scores) <= score <= max(scores)
        deviations.append((score - np.mean(scores)) / max(np.std(scores, ddof=1), 1 / len(y_test)))
        print(
            f"{name}: {score:.4f}; scikit-learn {min(scores):.4f} to {max(scores):.4f}", flush=True
        )
    print(f"Inside the range of {SEED_COUNT} seeds on {inside_count} of {len(index)} sets.")
    print(f"Standard deviations from the mean: {np.mean(deviations):.2f} on average,", end=" ")
    print(f"from {min(deviations):.2f} to {max(deviations):.2f}.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--tables", nargs="+", default=["generated", "fars"])
    parser.add_argument("--encoding", choices=["ordinal", "one-hot"], default="ordinal")
    parser.add_argument("--no-peer", action="store_true", help="run only foldwise")
    arguments = parser.parse_args()
    if arguments.workloads == ["seeds"]:
        return compare_seeds()
    libraries = ["foldwise"] if arguments.no_peer else ["foldwise", "sklearn"]
    with start_server() as server:
        for workload in arguments.workloads:
            for table in arguments.tables:
                compare_workload(workload, table, arguments.encoding, libraries, server)
    return None


if __name__ == "__main__":
    main()
