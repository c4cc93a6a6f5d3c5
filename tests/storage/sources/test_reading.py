"""Irregular files give the same result as a clean file, or an error with a remedy."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from support.datasets import get_dataset_path

from foldwise.backends.errors import DataError
from foldwise.storage.sources import read

CLEAN = "id,size,city\n1,1.5,Zürich\n2,-2.25,Oslo\n3,1234.5,Évry\n"
EXPECTED = pd.DataFrame(
    {"id": [1, 2, 3], "size": [1.5, -2.25, 1234.5], "city": ["Zürich", "Oslo", "Évry"]}
)
HEADER, _, BODY = CLEAN.partition("\n")
SEMICOLONS = CLEAN.replace(",", ";")
ROWS_BEYOND_SAMPLE = 3000  # with long rows, more than the sample for type inference


@pytest.fixture
def load(tmp_path):
    def load(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read(path, **options).to_pandas()

    return load


def make_csv(values, delimiter=","):
    """Return CSV text with `values` in the column x, and a padding column that makes each row long."""
    padding = "p" * 800
    return f"x{delimiter}pad\n" + "".join(f'"{value}"{delimiter}{padding}\n' for value in values)


LAYOUTS = {
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "single quotes": "".join("'" + "','".join(line.split(",")) + "'\n" for line in CLEAN.split()),
    "byte-order mark": "\ufeff" + CLEAN,
    "latin-1": CLEAN.encode("latin-1"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a byte-order mark": CLEAN.encode("utf-16-le"),
    "separate accents": CLEAN.replace("ü", "u\u0308"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "title": "Sales, by city\n\n" + SEMICOLONS,
    "padded title": "Sales,,\n,,\n" + CLEAN,
    "comments": "# one\n# two\n# three\n# four\n" + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "blank rows": CLEAN.replace("Oslo\n", "Oslo\n\n,,\n  \n") + ",,\n\n",
    "repeated header": CLEAN.replace("Oslo\n", f"Oslo\nPart two,,\n{HEADER}\n"),
    "footer": CLEAN + "\nSource: the census\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in the rows": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "padding": CLEAN.replace(",", ", ").replace("Oslo", '"Oslo"'),
}


@pytest.mark.parametrize("batch_rows", [None, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, batch_rows, load):
    assert_frame_equal(load(LAYOUTS[layout], batch_rows=batch_rows), EXPECTED)


def test_compressed_utf16_file(load):
    assert_frame_equal(load(gzip.compress(CLEAN.encode("utf-16")), "DATA.CSV.GZ"), EXPECTED)


def test_utf8_is_not_misdetected(load):
    assert set(load("a,b\n" + "1,蕉函蛤楞\n2,Zürich\n" * 9)["b"]) == {"蕉函蛤楞", "Zürich"}


def test_headers(load):
    assert_frame_equal(load(BODY), EXPECTED.set_axis(["0", "1", "2"], axis=1))
    assert_frame_equal(load(BODY, names=["id", "size", "city"]), EXPECTED)
    assert list(load(",a,a\n0,1,2\n")) == ["Unnamed: 0", "a", "a.1"]
    assert load("0,1,2\n5.5,6.5,7.5\n").shape == (1, 3)
    assert list(load("land,2014,2015,2016\nPeru,1,2,3\n")) == ["land", "2014", "2015", "2016"]
    with pytest.raises(DataError, match="line 1: this row could be names or data; pass header"):
        load("land,2015\nPeru,1.5\nChad,2.5\n")
    assert load("land,2015\nPeru,1.5\n", header=True).shape == (1, 2)


def test_quotes(load):
    assert load('a,b\n1,5" disk\n2,"x\ny"\n3,7" disk\n')["b"].tolist() == [
        '5" disk',
        "x\ny",
        '7" disk',
    ]
    assert load('a,b\n1,"say \\"x\\", y"\n2,"z"\n')["b"].tolist() == ['say "x", y', "z"]
    assert load("a;b\n1;'tis\n2;dogs'\n3;x\n")["b"].tolist() == ["'tis", "dogs'", "x"]
    assert load('a,b\n1,"x\n2,y\n', quote="")["b"].tolist() == ['"x', "y"]


NAN = np.nan
DAYS = [pd.Timestamp("2024-01-31"), pd.Timestamp("2024-02-01")]
VALUE_FORMATS = [
    (["1,234.5", "12"], "float64", [1234.5, 12]),
    (["1.234,5", "12"], "float64", [1234.5, 12]),
    (["1\u00a0234,5", "0,25"], "float64", [1234.5, 0.25]),
    (["1,234,567", "1,000"], "int64", [1234567, 1000]),
    (["+13%", "-2.5%"], "float64", [13, -2.5]),
    (["$1,200.50", "($3.00)"], "float64", [1200.5, -3]),
    (["\u22121.5", "2.5-"], "float64", [-1.5, -2.5]),
    (["1e-05", "2E3", "inf"], "float64", [1e-05, 2000, np.inf]),
    (["0.30000000000000004", "1.234"], "float64", [0.1 + 0.2, 1.234]),
    (["1", "NA", "?", "n/a", "", "-", "null"], "float64", [1, *[NAN] * 6]),
    (["NA", "DE", ""], "str", ["NA", "DE", NAN]),
    (["NA", "red", "None"], "str", [NAN, "red", "None"]),
    (["TRUE", "false"], "bool", [True, False]),
    (["True", ""], "object", [True, NAN]),
    (["02116", "2116"], "str", ["02116", "2116"]),
    (["0x1F", "12"], "str", ["0x1F", "12"]),
    (["9007199254740993", "1"], "int64", [2**53 + 1, 1]),
    (["9007199254740993", ""], "str", ["9007199254740993", NAN]),
    (["18446744073709551617", "1"], "str", ["18446744073709551617", "1"]),
    (["2", "4", "5more", "2"], "str", ["2", "4", "5more", "2"]),
    (["2024-01-31", "2024/2/1"], "datetime64[us]", DAYS),
    (["31/01/2024", "01/02/2024"], "datetime64[us]", DAYS),
    (["1/31/24", "2/1/24 12:00 AM"], "datetime64[us]", DAYS),
    (["31 Jan 2024", "February 1, 2024"], "datetime64[us]", DAYS),
    (["2024-01-31T01:00:00+01:00"], "datetime64[us, UTC]", [DAYS[0].tz_localize("UTC")]),
]


@pytest.mark.parametrize(("fields", "dtype", "values"), VALUE_FORMATS, ids=str)
def test_value_formats(fields, dtype, values, load):
    actual = load(make_csv(fields), header=True, batch_rows=1)["x"]
    pd.testing.assert_series_equal(
        actual, pd.Series(values, dtype=dtype, name="x"), check_exact=True
    )


@pytest.mark.parametrize(
    ("start", "last_values", "dtype", "last"),
    [
        ("7", ["2.5"], "float64", 2.5),
        ("7", ["2.5", "many"], "str", "many"),
        ("2116", ["02116"], "str", "02116"),
        ("", ["2116", "02116"], "str", "02116"),
        ("", ["9007199254740993"], "str", "9007199254740993"),
        ("7", ["0x1F"], "str", "0x1F"),
        ("NA", ["DE", "NA"], "str", "NA"),
        ("1,05", ["1.234"], "float64", 1234),
        ("1,234", ["1,05"], "float64", 1.05),
        ("1.234", ["1.234,5"], "float64", 1234.5),
        ("01/02/2024", ["31/01/2024"], "datetime64[us]", DAYS[0]),
    ],
)
def test_late_values_determine_column_type(start, last_values, dtype, last, load):
    actual = load(
        make_csv([start] * ROWS_BEYOND_SAMPLE + last_values), header=True, batch_rows=1000
    )["x"]
    assert (str(actual.dtype), actual.iloc[-1], len(actual)) == (
        dtype,
        last,
        ROWS_BEYOND_SAMPLE + len(last_values),
    )


def test_integers_followed_by_codes_read_as_text(load):
    fields = [*map(str, range(ROWS_BEYOND_SAMPLE)), *(f"C{n}" for n in range(100))]
    assert load(make_csv(fields))["x"].tolist() == fields


@pytest.mark.parametrize(
    ("content", "message", "options", "last"),
    [
        (
            make_csv([*range(ROWS_BEYOND_SAMPLE), "oops"]),
            f"line {ROWS_BEYOND_SAMPLE + 2}, column 'x': 'oops'",
            {"missing": "oops"},
            NAN,
        ),
        (
            make_csv([*range(ROWS_BEYOND_SAMPLE), "oops"]),
            "dtypes={'x': 'str'}",
            {"dtypes": {"x": str}},
            "oops",
        ),
        (
            make_csv([7] * ROWS_BEYOND_SAMPLE + ["1,234"]),
            f"line {ROWS_BEYOND_SAMPLE + 2}, .* ambiguous",
            {"decimal": ","},
            1.234,
        ),
        (
            make_csv([""] * ROWS_BEYOND_SAMPLE + ["1.234"], ";"),
            "ambiguous; pass decimal",
            {"decimal": ","},
            1234,
        ),
        (make_csv(["01/02/2024"]), "line 2, .*date_format", {"date_format": "day first"}, DAYS[1]),
        (make_csv(["$5.5", "€6.5"]), "line 3, .* unit", {"dtypes": {"x": float}}, 6.5),
        ('x,y\n"a\nb",1\n\nc,2\nd,3,4\n', "line 6: the row has 3 fields", {"ragged": "skip"}, "c"),
        ("x,y\n1,a\n2,b\n3\n", "line 4: the row has 1 fields", {"ragged": "pad"}, 3),
        ('x,y\n1,a\n2,"b\n3,c\n', "line 3: a quote is opened", {"quote": ""}, 3),
        ('x,y\n1,"a\n2,"b"\n3,c\n', "line 2: a quote is opened", {"quote": ""}, 3),
        (
            make_csv(["a"] * ROWS_BEYOND_SAMPLE + ["é"]).encode("cp1252"),
            f"line {ROWS_BEYOND_SAMPLE + 2}: .*encoding",
            {"encoding": "cp1252"},
            "é",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_error_names_location_and_working_option(content, message, options, last, load):
    with pytest.raises(DataError, match=message) as caught:
        load(content)
    assert "data.csv" in str(caught.value) and "\n" not in str(caught.value)
    actual = load(content, **options)["x"].iloc[-1]
    assert actual == last or (pd.isna(actual) and pd.isna(last))


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ('"abc\n', 1),
        ('"abc', 1),
        ('a,"b\n1,2\n3,4\n', 1),
        ('"a","b\n"1","2"\n"3","4"\n', 1),
        ('"Sales\n\na,b,c\n1,2,3\n', 1),
        ('\n\na;"b\r\n1;2\r\n', 3),
        ('"a,b\n' + "1,2\n" * 30_000, 1),
    ],
    ids=lambda value: repr(value)[:16],
)
def test_unclosed_quote_in_header_raises(content, line, load):
    with pytest.raises(DataError, match=f"data.csv, line {line}: a quote is opened and not closed"):
        load(content)


def test_valid_quotes_in_header(load):
    assert load('"a\nb",5" disk\n1,2\n').to_dict("list") == {"a\nb": [1], '5" disk': [2]}
    assert load('"Sales\na,b\n1,2\n', skip_lines=1).to_dict("list") == {"a": [1], "b": [2]}


def test_invalid_unread_column_is_ignored(tmp_path):
    (tmp_path / "a.csv").write_text("x,day\n1,01/02/2024\n")
    source = read(tmp_path)
    assert "ambiguous" in source.schema.notes["day"]
    assert [partition.read(["x"]).row_count for partition in source.iter_partitions()] == [1]


def test_options_for_values(load):
    actual = load(
        "a,b,c,d,e\n007,yes,-999,31012024,NA\n8,no,1,01022024, x\n",
        dtypes={"a": "int64", "b": "bool", "e": "str"},
        missing=["-999"],
        date_format="%d%m%Y",
    )
    expected = {"a": [7, 8], "b": [True, False], "c": [NAN, 1], "d": DAYS, "e": ["NA", " x"]}
    assert_frame_equal(actual, pd.DataFrame(expected))
    for options, message in [
        ({"delimeter": ";"}, "use delimiter"),
        ({"sep": ";"}, "'sep'; use delimiter.$"),
        ({"na_values": ["?"]}, "use missing"),
        ({"header": 0}, "takes True or False"),
        ({"dtypes": {"sise": "str"}}, "did you mean 'size'"),
        ({"batch_rows": 0}, "at least 1"),
        ({"dtypes": {"size": int}}, "line 2, column 'size': '1.5' is not an integer"),
    ]:
        with pytest.raises(DataError, match=message):
            load(CLEAN, **options)


def test_value_options_apply_to_frame_strings():
    frame = pd.DataFrame({"n": ["1.234", "2.000"], "day": ["31/01/2024", "01/02/2024"]})
    dtypes = {"n": float, "day": "datetime"}
    actual = read(frame, dtypes=dtypes, decimal=",", date_format="day first").to_pandas()
    assert actual.to_dict("list") == {"n": [1234, 2000], "day": list(DAYS)}


def test_error_deep_in_partition_reports_line(load):
    with pytest.raises(DataError, match="line 70002, column 'x': 'oops'"):
        load("x\n" + "".join(f"{n}\n" for n in [*range(70_000), "oops", 1]))


def test_json_lines(load):
    padding = {"pad": "p" * 800}
    records = [{"a": 1, "code": "007", **padding}] * ROWS_BEYOND_SAMPLE + [
        {"code": 8, "a": 2.5, "new": {"b": [1.0]}}
    ]
    actual = load("\n".join(map(json.dumps, records)), "data.jsonl", batch_rows=1000)
    assert actual.iloc[-1].drop("pad").tolist() == [2.5, "8", '{"b":[1.0]}']
    assert actual["new"].isna().sum() == ROWS_BEYOND_SAMPLE
    with pytest.raises(DataError, match="line 3: this is not JSON"):
        load('{"a": 1}\n\n{"a": 2,}\n', "data.jsonl")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "a.csv", "is empty"),
        (gzip.compress(CLEAN.encode())[:-12], "a.csv.gz", "cannot be read"),
        (CLEAN, "a.csv.gz", "cannot be read"),
        (CLEAN, "a.parquet", "cannot be read"),
        (CLEAN, "a.arrow", "cannot be read"),
        (CLEAN, "a.zip", "cannot be read"),
        (b"PK\x03\x04....", "a.xlsx", "save it as CSV"),
        (bytes(range(9)) * 9, "a.csv", "encoding"),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_corrupt_files_raise(content, name, message, load):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        load(content, name)


@pytest.mark.parametrize(
    ("name", "shape", "location", "value"),
    [
        ("winequality-red.csv", (1599, 12), (0, "density"), 0.9978),
        ("synchronous_machine.csv", (557, 5), (0, "If"), 1.563),
        ("Maternal Health Risk Data Set.csv", (1014, 7), (0, "Age"), 25),
        ("horse-colic.csv", (300, 28), (1, "24"), "02208"),
        ("breast-cancer.csv", (286, 10), (0, "9"), "recurrence-events"),
        ("countries of the world.csv", (227, 20), (0, "Net migration"), 23.06),
        ("gdp_per_capita.csv", (189, 7), (1, "2015"), 3995.383),
        ("bikes.csv", (310, 10), (1, "Date"), pd.Timestamp("2012-01-02")),
        ("pulitzer-circulation-data.csv", (50, 7), (0, "Daily Circulation, 2004"), 2192098),
    ],
)
def test_published_files(name, shape, location, value):
    actual = read(get_dataset_path("wild", name)).to_pandas()
    assert (actual.shape, actual.loc[location]) == (shape, value)


def test_corrupt_published_file_raises():
    path = get_dataset_path("wild", "Algerian_forest_fires_dataset_UPDATE.csv")
    with pytest.raises(DataError, match="line 171, column 'DC'"):
        read(path).to_pandas()
    assert read(path, missing=["14.6 9"], dtypes={"FWI": "str"}).to_pandas().shape == (244, 14)
