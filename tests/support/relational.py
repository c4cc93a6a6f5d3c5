"""Helpers that run relational steps on either backend and compare the result with pandas."""

import tempfile

import numpy as np
import pandas as pd
import pytest

import foldwise as fw
from foldwise.relational import prepare


@pytest.fixture(scope="module", params=["pandas", "spark"])
def backend(request):
    if request.param == "spark":
        request.getfixturevalue("spark")
    return request.param


def run_prepare(steps, tables, backend="pandas", rows=None):
    """Return the result as a DataFrame. `rows` is the batch size of the inputs and the result."""
    if rows:
        tables = {name: fw.read(table, batch_rows=rows) for name, table in tables.items()}
    with tempfile.TemporaryDirectory() as store:
        result = prepare(steps, tables, backend=backend, store=store, batch_rows=rows)
        return (fw.read(result.toArrow()) if backend == "spark" else result).to_pandas()


def assert_frames_match(result, expected):
    """Assert equal names, rows and order. Numeric dtypes, time zones and time units may differ."""
    assert list(result.columns) == list(expected.columns)
    for name in expected:
        assert_columns_match(result[name], expected[name])


def assert_columns_match(result, expected):
    assert len(result) == len(expected)
    missing_mask = expected.isna().to_numpy()
    np.testing.assert_array_equal(result.isna(), missing_mask, err_msg=str(result.name))
    actual, expected = (column[~missing_mask].infer_objects() for column in (result, expected))
    if "f" in (actual.dtype.kind, expected.dtype.kind):
        np.testing.assert_allclose(
            actual.astype(float), expected.astype(float), 1e-7, 1e-12, err_msg=str(result.name)
        )
    else:
        assert list(map(_to_builtin, actual)) == list(map(_to_builtin, expected)), result.name


def _to_builtin(value):
    return list(value) if isinstance(value, np.ndarray) else value


SPECIAL_STRINGS = [
    "'; DROP TABLE t1; --",
    'say "when"',
    "back\\slash\\",
    "\\'",
    "`tick`",
    "$p1 :p2 ? {t1} ${env:HOME} %s",
    "line\nbreak",
    "/* c1 */",
    "naïve 🙂",
    "NULL",
    "",
]


def make_typed_frame(rows=120, seed=0):
    """Return a frame with a column of every type, most of which have missing values."""
    random = np.random.default_rng(seed)

    def add_missing(values):
        return pd.Series(values).mask(random.random(rows) < 0.2)

    # Around the end of daylight saving time in New York, and before 1970.
    offsets = pd.to_timedelta(random.integers(-3000, 3000, rows), "min")
    timestamps = pd.Series(pd.Timestamp("2013-11-03 06:00:07") + offsets).dt.as_unit("us")
    timestamps[::9] -= pd.Timedelta(days=16_100)
    return pd.DataFrame(
        {
            "id": random.permutation(rows),
            "i": random.integers(-7, 8, rows),
            "j": random.integers(-2, 3, rows),
            "x": add_missing(random.normal(0, 9, rows).round(2)),
            "y": add_missing(random.choice([-2.5, -1, -0.0, 0, 0.1, 0.5, 1.5, 3], rows)),
            "code": add_missing(random.integers(2114, 2119, rows)),
            "flag": random.random(rows) < 0.5,
            "key": add_missing(random.choice(["a", "A", "b", "é", "🙂", "\uff5e"], rows)),
            "text": add_missing(random.choice(SPECIAL_STRINGS, rows)),
            "digits": add_missing(random.integers(-99, 99, rows).astype(str)),
            "naive": add_missing(timestamps),
            "zoned": add_missing(
                timestamps.dt.tz_localize("UTC").dt.tz_convert("America/New_York")
            ),
            "offset": timestamps.dt.tz_localize("UTC").dt.tz_convert("+05:30"),
        }
    )
