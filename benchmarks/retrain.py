"""Time retraining against training from scratch, after adding a 31st file of 600,000 rows."""

import shutil
import tempfile

import numpy as np
import tables
from processes import measure_fresh_run, measure_workload, select_median, start_server

DATA_DIRECTORY = tables.WORK_DIRECTORY / "growing"


def add_file(index):
    return tables.write_csv(
        DATA_DIRECTORY / f"{index:02}.csv",
        (tables.generate_frame(100_000, 6 * index + part) for part in range(6)),
    )


def main():
    for index in range(31):
        newest = add_file(index)
    with start_server() as server, tempfile.TemporaryDirectory(dir=tables.WORK_DIRECTORY) as stores:

        def train_with_store(store):
            return measure_workload(
                "foldwise", "retrain", DATA_DIRECTORY, {"STORE": store, **server.environment}
            )

        moved = newest.rename(tables.WORK_DIRECTORY / newest.name)
        train_with_store(f"{stores}/kept")
        moved.rename(newest)
        retrained = select_median(
            train_with_store(shutil.copytree(f"{stores}/kept", f"{stores}/{n}")) for n in range(3)
        )
        from_scratch = select_median(
            measure_fresh_run("retrain", DATA_DIRECTORY, server.environment) for _ in range(3)
        )
    ratio = from_scratch.seconds / retrained.seconds
    print(
        f"from scratch {from_scratch.seconds:.1f} s, again {retrained.seconds:.1f} s: {ratio:.1f}x"
    )
    print("equal coefficients:", np.array_equal(retrained.result, from_scratch.result))


if __name__ == "__main__":
    main()
