"""Compare the meta-estimators, self-tuning models and evaluation functions with scikit-learn's.

python benchmarks/project.py [NAME...] [--no-peer] [--max-ratio RATIO]

Each is a whole process that starts from a CSV file of two million rows. `--max-ratio` stops
scikit-learn once it has taken that many times as long as foldwise.
"""

import argparse
import math
import sys
import tempfile

import numpy as np
import tables
from baselines.project_steps import FUNCTIONS, MODELS
from processes import SCRIPT_DIRECTORY, load_page_cache, start_server, time_command

CHUNK_ROWS, CHUNK_COUNT, TEST_ROWS = 100_000, 20, 20_000


def generate_frame(row_count, seed):
    """Return 12 numeric and 3 text columns, with two class targets and two numeric ones."""
    frame = tables.generate_frame(row_count, seed, numbers=12)
    margin = frame.label.cat.codes + np.random.default_rng([1, seed]).normal(size=row_count)
    binary = np.where(margin > 1, "yes", "no")
    return frame.assign(binary=binary, margin=margin.round(3), amount=np.exp(margin / 2).round(3))


def measure_step(library, inputs, environment, timeout=math.inf):
    command = [sys.executable, SCRIPT_DIRECTORY / "project_steps.py", library, *inputs]
    with tempfile.TemporaryDirectory(dir=tables.WORK_DIRECTORY) as store:
        return time_command(command, {"STORE": store, **environment}, timeout)


def format_row(name, runs):
    cells = [name]
    for run in runs:
        figures = f"{run.seconds:.1f} s | {run.peak / 1e9:.2f} GB"
        cells.append("stopped | |" if run.result is None else f"{figures} | {run.result:.4f}")
    bound = "over " if runs[-1].result is None else ""
    return f"| {' | '.join(cells)} | {bound}{runs[-1].seconds / runs[0].seconds:.1f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*MODELS, *FUNCTIONS], metavar="NAME")
    parser.add_argument("--no-peer", action="store_true", help="run only foldwise")
    parser.add_argument("--max-ratio", type=float, default=math.inf)
    arguments = parser.parse_args()
    frames = (generate_frame(CHUNK_ROWS, seed) for seed in range(CHUNK_COUNT))
    path = tables.write_csv(tables.WORK_DIRECTORY / "project.csv", frames)
    test_path = tables.write_csv(path.with_stem("project-test"), [generate_frame(TEST_ROWS, 1000)])
    load_page_cache(path)
    with start_server() as server:
        for name in arguments.names or [*MODELS, *FUNCTIONS]:
            inputs = name, path, test_path
            runs = [measure_step("foldwise", inputs, server.environment)]
            if not arguments.no_peer:
                timeout = arguments.max_ratio * runs[0].seconds
                runs.append(measure_step("sklearn", inputs, {}, timeout))
            print(format_row(name, runs), flush=True)


if __name__ == "__main__":
    main()
