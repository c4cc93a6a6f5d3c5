"""Time and peak memory on long, wide and many-file tables, with a Prefect server running.

python benchmarks/scale.py steam taxi-10M taxi --works fit cv-fit --memory 1GB
"""

import argparse
import itertools
from pathlib import Path

import psutil
import tables
from processes import measure_fresh_run, start_server

# Rows, numeric columns, distinct users, files. The first four follow the paper's Table 1.
SHAPES = {
    "kdd": (4_900_000, 37, 100_000, 1),
    "steam": (21_700_000, 12, 100_000, 1),
    "shop": (42_000_000, 12, 100_000, 1),
    "taxi": (108_000_000, 7, 100_000, 1),
    "taxi-10M": (10_000_000, 7, 100_000, 1),
    "columns-500": (50_000, 496, 0, 1),
    "columns-5000": (50_000, 4_996, 0, 1),
    "files-1000": (200_000, 12, 0, 1_000),
    "files-10000": (2_000_000, 12, 0, 10_000),
    "categories-500k": (1_000_000, 7, 500_000, 1),
    "categories-5M": (10_000_000, 7, 5_000_000, 1),
}


def write_table(name):
    rows, numbers, users, files = SHAPES[name]
    chunk = min(rows // files, 100_000 if numbers < 100 else 2_000)
    if files == 1:
        frames = (
            tables.generate_frame(chunk, seed, numbers, users) for seed in range(rows // chunk)
        )
        return tables.write_csv(tables.WORK_DIRECTORY / f"scale-{name}.csv", frames)
    directory = tables.WORK_DIRECTORY / f"scale-{name}"
    for seed in range(files):
        frames = (tables.generate_frame(chunk, seed, numbers, users) for _ in range(1))
        tables.write_csv(directory / f"{seed:02}.csv", frames)
    return directory


def read_server_peak():
    (server,) = psutil.Process().children()
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--works", nargs="*", default=["fit", "cv-fit"], help="see workloads.py")
    parser.add_argument("--memory", nargs="+", default=["1GB"])
    arguments = parser.parse_args()
    print("| shape | GB | work | memory | seconds | ns per row | peak GB | server's GB |")
    print("|---" * 8 + "|")
    with start_server() as server:
        for name in arguments.shapes:
            path = write_table(name)
            size = sum(file.stat().st_size for file in [*path.glob("*.csv")] or [path])
            for workload, memory in itertools.product(arguments.works, arguments.memory):
                case = f"| {name} | {size / 1e9:.2f} | {workload} | {memory} |"
                try:
                    run = measure_fresh_run(
                        workload, path, {"MEMORY": memory, **server.environment}
                    )
                except RuntimeError as error:
                    print(case, *str(error).splitlines()[-2:], flush=True)
                    continue
                times = f"{run.seconds:.1f} | {1e9 * run.seconds / SHAPES[name][0]:,.0f}"
                peaks = f"{run.peak / 1e9:.3f} | {read_server_peak() / 1e9:.2f}"
                print(f"{case} {times} | {peaks} |", flush=True)


if __name__ == "__main__":
    main()
