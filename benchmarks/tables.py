"""The benchmarks' tables, written once into `benchmarks/work`."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

WORK_DIRECTORY = Path(__file__).parent / "work"
_DATA = Path(__file__).parents[2] / "shared/data"
KDD = Path(os.environ.get("KDDCUP99", _DATA / "large/kddcup99-10pct.parquet"))
CORPUS = Path(os.environ.get("CORPUS", _DATA / "corpus"))
_CHUNK_ROWS = 100_000


def generate_frame(rows, seed=0, numbers=38, users=0):
    """Generate `numbers` numeric columns, 3 text columns and a label with 3 classes.

    The text columns and a third of the numeric ones have missing values. If `users` is not 0,
    another text column has that many distinct values.
    """
    rng = np.random.default_rng(seed)
    columns, signal = {}, rng.normal(size=rows)
    for index in range(numbers):
        values = rng.normal(size=rows)
        signal += values / (index + 1)
        column = (values * (index + 1) / 8).round(2) if index % 2 else (values * 9 + 40).astype(int)
        columns[f"n{index}"] = (
            column if index % 3 else np.where(rng.random(rows) < 0.05, np.nan, column)
        )
    for name, count in (("protocol", 3), ("service", 66), ("flag", 11)):
        codes = np.minimum(rng.exponential(count / 4, rows).astype(int), count - 1)
        signal += (codes % 3 - 1) / 2
        codes[rng.random(rows) < 0.03] = -1
        columns[name] = pd.Categorical.from_codes(
            codes, [f"{name[:3]}{code}" for code in range(count)]
        )
    if users:
        codes = (np.arange(seed * rows, (seed + 1) * rows) * 7919) % users
        columns["user"] = "u" + pd.Series(rng.permutation(codes)).astype("str")
    columns["label"] = pd.Categorical.from_codes(
        np.digitize(signal, [-1, 0.7]), ["low", "mid", "high"]
    )
    return pd.DataFrame(columns)


def write_csv(path, frames):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        temp_path = path.with_name(f".{path.name}")
        with temp_path.open("wb") as file:
            for index, frame in enumerate(frames):
                options = pa.csv.WriteOptions(include_header=not index, quoting_style="none")
                pa.csv.write_csv(pa.table(frame), file, options)
        temp_path.rename(path)
    return path


def split_fars():
    """Return four fifths of the corpus's table of road fatalities, and the other fifth."""
    frame = pd.read_parquet(CORPUS / "fars.parquet").rename(columns={"target": "label"})
    is_test = np.arange(len(frame)) % 5 == 0
    return frame[~is_test], frame[is_test].reset_index(drop=True)


def get_csv(name):
    """Write the table `name` if it is missing, and return its path.

    `kdd` and `generated` have 4.9 million rows. `million` and `tenfold` are `generated` at other
    sizes, and `numbered` is `generated` with integer labels. `fars` has 2 million rows.
    """
    if name == "numbered":
        frames = (generate_frame(_CHUNK_ROWS, seed) for seed in range(49))
        return write_csv(
            WORK_DIRECTORY / "numbered.csv",
            (frame.assign(label=frame.label.cat.codes) for frame in frames),
        )
    if name == "fars":
        frame = split_fars()[0]
        frames = (frame.sample(frac=1, random_state=seed, ignore_index=True) for seed in range(25))
        return write_csv(WORK_DIRECTORY / "fars.csv", frames)
    if name == "kdd":
        return write_csv(WORK_DIRECTORY / "kdd.csv", (pd.read_parquet(KDD) for _ in range(10)))
    chunks = {"generated": 49, "million": 10, "tenfold": 490}[name]
    return write_csv(
        WORK_DIRECTORY / f"{name}.csv",
        (generate_frame(_CHUNK_ROWS, seed) for seed in range(chunks)),
    )
