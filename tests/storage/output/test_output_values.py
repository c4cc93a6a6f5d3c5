"""Every output format preserves its values; only spreadsheet formulas are escaped."""

import csv
import json
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.storage.output import writers

PLAIN_TEXT = [
    *("- 50000.", "50000+.", "-1", "-1e5", "-2+3", "+", "-", "<=50K", "a=b", "'=quoted", "-5 kg"),
    *("+1 555 0100", "+1 (555) 0100", "@name", "@user123", "@bob see you at B2!", "-inf"),
    *("- good product (really)", "\tindented", "SUM(A1)", " padded ", "02116", "é🙂"),
    *('say "NaN"', "Infinity", 'x\\", Infinity', "a,b\tc\nd", "\u2028"),
]
FORMULAS = [
    *("=1+1", "=A1", " =1", "\t=1", "\r\n=1", "@SUM(A1)", "-SUM(1,2)", "- sum (1)", "+A1", "-$b$2"),
    *("-2+C3", "+A:A", "+Sheet1!A1", "+'a b'!total", "-2+3+cmd|' /C calc'!A0", "+СУММ(1)"),  # noqa: RUF001
    *('+HYPERLINK("x")', "+1+\nLOG10(2)", "+file:///book.ods"),
]


def write_batches(frame, path, batch_rows):
    """Return the number of escaped cells."""
    starts = range(0, len(frame), batch_rows)
    with writers.open_writer(path) as append:
        return sum(append(Table.from_pandas(frame[start:][:batch_rows])) for start in starts)


def read_json_lines(path):
    lines = path.read_bytes().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def make_frame(seed, row_count=60):
    generator = np.random.default_rng(seed)
    floats = generator.normal(size=row_count) * 10.0 ** generator.integers(-300, 300, row_count)
    floats[:3] = np.inf, -np.inf, 5e-324
    integers = generator.integers(-(2**62), 2**62, row_count)
    frame = pd.DataFrame(
        {
            "- float": floats,
            "float32": generator.normal(size=row_count).astype("float32"),
            "integer": pd.array(integers, "Int64"),
            "unsigned": pd.array(generator.integers(0, 2**64, row_count, np.uint64), "UInt64"),
            "flag": pd.array(integers > 0, "boolean"),
            "@text": generator.choice(PLAIN_TEXT, row_count),
            "naive": pd.to_datetime(integers),
            "zoned": pd.to_datetime(abs(integers) // 4, utc=True).tz_convert("America/New_York"),
            "duration": pd.to_timedelta(integers),
        }
    )
    frame = frame.mask(generator.random(frame.shape) < 0.15)
    return frame.sample(frac=1, random_state=seed, ignore_index=True)


def parse_cell(cell, dtype):
    if cell in (None, ""):
        return None
    parsers = {"f": float, "i": int, "u": int, "M": pd.Timestamp, "m": pd.Timedelta, "O": str}
    return cell in (True, "true") if dtype.kind == "b" else parsers[dtype.kind](cell)


def read_output(path, dtypes):
    """Read `path` without foldwise."""
    if path.suffix in (".parquet", ".arrow"):
        read = pd.read_parquet if path.suffix == ".parquet" else pd.read_feather
        return read(path, dtype_backend="numpy_nullable").astype(dtypes)
    if path.suffix == ".jsonl":
        records = read_json_lines(path)
        names, rows = list(records[0]), [record.values() for record in records]
    else:
        names, *rows = read_csv_rows(path)
    return pd.DataFrame(
        {
            name: pd.Series([parse_cell(cell, dtypes[name]) for cell in cells], dtype=dtypes[name])
            for name, cells in zip(names, zip(*rows, strict=True), strict=True)
        }
    )


@pytest.mark.parametrize("extension", ["parquet", "arrow", "csv", "tsv", "jsonl"])
@pytest.mark.parametrize(("seed", "batch_rows"), [(0, 2), (1, 25), (2, 60)])
def test_output_round_trip(extension, seed, batch_rows, tmp_path):
    expected, path = make_frame(seed), tmp_path / f"output.{extension}"
    assert write_batches(expected, path, batch_rows) == 0
    assert_frame_equal(read_output(path, dict(expected.dtypes)), expected, check_exact=True)


@pytest.mark.parametrize("dtype", ["str", "category", "bytes"])
def test_csv_escapes_and_counts_formulas_only(dtype, tmp_path):
    text = pd.Series(PLAIN_TEXT + FORMULAS)
    frame = pd.DataFrame(
        {"=name": text.str.encode("utf-8") if dtype == "bytes" else text.astype(dtype)}
    )
    assert write_batches(frame, path := tmp_path / "output.csv", 10) == len(FORMULAS) + 1
    expected = ["'=name", *PLAIN_TEXT, *(f"'{formula}" for formula in FORMULAS)]
    assert [cell for [cell] in read_csv_rows(path)] == expected


def test_json_lines_nested_infinity_and_formula(tmp_path):
    frame = pd.DataFrame({"NaN": [[np.inf, -np.inf, np.nan]], "text": "=A1"})
    assert write_batches(frame, path := tmp_path / "output.jsonl", 1) == 0
    assert read_json_lines(path) == [{"NaN": [np.inf, -np.inf, None], "text": "=A1"}]


@pytest.mark.parametrize(
    "value", [pd.Period("2024-03"), uuid.UUID(int=7), Decimal("12345678901234567890.5")], ids=str
)
def test_text_formats_write_objects_as_text(value, tmp_path):
    frame = pd.DataFrame({"value": [value, None]})
    write_batches(frame, csv_path := tmp_path / "output.csv", 2)
    write_batches(frame, json_path := tmp_path / "output.jsonl", 2)
    assert read_csv_rows(csv_path)[1:] == [[str(value)], [""]]
    assert read_json_lines(json_path) == [{"value": str(value)}, {"value": None}]


@pytest.mark.parametrize(
    ("extension", "frame", "message"),
    [
        ("jsonl", pd.DataFrame([[1, 2]], columns=[1, "1"]), "2 columns named '1'"),
        ("jsonl", pd.DataFrame({"a": [b"\xff"]}), "'a' holds bytes that are not UTF-8"),
        ("csv", pd.DataFrame({"a": [1, "x"]}), "all values of column 'a'"),
    ],
)
def test_output_rejects_unrepresentable_values(extension, frame, message, tmp_path):
    with pytest.raises(DataError, match=message):
        write_batches(frame, tmp_path / f"output.{extension}", 2)


@pytest.mark.parametrize(("first", "second"), [(np.float32(1), 0.1), (True, 2), (1, 1.5)])
def test_parquet_rejects_lossy_type_change(first, second, tmp_path):
    tables = (Table.from_pandas(pd.DataFrame({"a": [value]})) for value in (first, second))
    with pytest.raises(DataError, match="changes its type"):
        writers.write_tables(tables, tmp_path / "output.parquet")
