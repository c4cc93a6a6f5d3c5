"""The inferred structure of a text file holds for all rows, or an error names a working option."""

import gzip
import json

import pandas as pd
import pytest

import foldwise as fw

LATE_ROW = 12_000  # with `PADDING`, beyond the samples for the dialect and for the types
PADDING = "p" * 90


@pytest.fixture
def load(tmp_path):
    def load(content, name="data.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return fw.read(path, **options).to_pandas()

    return load


def make_late_row(first_row, last_row):
    return f"text,y\n{first_row}\n" + f"{PADDING},0\n" * LATE_ROW + f"{last_row}\n"


def make_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


SPARK_ROW = r'"a \"b\", c",1'
ALIGNED = "   x  size\n 1.5     2 \n10.5   300\n"
R_TABLE = '"a","b"\n"1",5,"u"\n"2",6,"v"\n'
# The content, the remedy in the error message, its options, and the last row with them.
REMEDIES = {
    "late escape": (
        make_late_row("a,1", SPARK_ROW),
        r"escape='\\'",
        {"escape": "\\"},
        ['a "b", c', 1],
    ),
    "late escape before the closing quote": (
        make_late_row("a,1", r'"5\"",1'),
        r"escape='\\'",
        {"escape": "\\"},
        ['5"', 1],
    ),
    "escaped delimiter": ("a,b\nx,1\ny,2\nu\\,v,3\n", r"escape='\\'", {"escape": "\\"}, ["u,v", 3]),
    "escaped quote outside quotes": (
        'a,b\n5\\" x,1\n',
        r"escape='\\'",
        {"escape": "\\"},
        ['5" x', 1],
    ),
    "backslash as text": ('a,b\n5\\" x,1\n', "escape=''", {"escape": ""}, ['5\\" x', 1]),
    "escape outside quotes": (
        make_late_row(SPARK_ROW, r"a\\b,1"),
        r"escape='\\'",
        {"escape": "\\"},
        ["a\\b", 1],
    ),
    "late double quote": (
        "a,b\n" + f"'{PADDING}',0\n" * 1000 + '"x",1\n',
        "quote='\"'",
        {"quote": '"'},
        ["x", 1],
    ),
    "two delimiters": ("1,a;b\n2,c;d\n", "delimiter=','", {"delimiter": ","}, [2, "c;d"]),
    "aligned": (ALIGNED, "delimiter=' '", {"delimiter": " "}, [10.5, 300]),
    "single spaces": ('a b\n1 "x y"\n2 z\n', "delimiter=' '", {"delimiter": " "}, [2, "z"]),
    "aligned before a tab": (
        "1.5  2\tx\n2.5  3\ty\n",
        r"delimiter='\t'",
        {"delimiter": "\t"},
        ["2.5  3", "y"],
    ),
    "one column with spaces": (
        "full name\nA B\nC D\n",
        "delimiter=','",
        {"delimiter": ","},
        ["C D"],
    ),
    "R row names": (R_TABLE, "names= with 3", {"header": True, "names": list("rab")}, [2, 6, "v"]),
    "title without header": ("Sales\n1,5\n2,6\n", "skip_lines=1", {"skip_lines": 1}, [2, 6]),
    "one column with pipes": ("tags\na|b\nc|d\n", "a delimiter=", {"delimiter": ","}, ["c|d"]),
    "one column named with a comma": ("size, cm\n1\n2\n", "a delimiter=", {"delimiter": ";"}, [2]),
    "value in a dropped last column": (
        "1,2,\n" * 300 + "3,4,5\n",
        "names= with 3",
        {"names": list("abc")},
        [3, 4, 5],
    ),
    "title above years": (
        "Sales,,\nland,code,2015\nPeru,PE,1.5\nChad,TD,2.5\n",
        "header=True",
        {"header": True},
        ["Chad", "TD", 2.5],
    ),
    "value after a trailing delimiter": (
        "a,b\n" + "1,2,\n" * 300 + "3,4,5\n",
        "names= with 3",
        {"names": list("abc")},
        [3, 4, 5],
    ),
    "totals": (
        "id,n\n" + "".join(f"{index},1\n" for index in range(50)) + "Total,50\n",
        "skip_rows_with=['Total']",
        {"skip_rows_with": ["Total"]},
        [49, 1],
    ),
    "not libsvm": (
        "1 10:30\n2 11:45\n",
        "format='csv'",
        {"format": "csv", "delimiter": " "},
        [2, "11:45"],
    ),
    "invalid byte": (
        b"a,b\n" + b"x,1\n" * 300_000 + b"\xe9,2\n",
        "encoding='cp1252'",
        {"encoding": "cp1252"},
        ["é", 2],
    ),
}


@pytest.mark.parametrize("name", REMEDIES)
def test_error_suggests_working_remedy(name, load):
    content, remedy, options, last_row = REMEDIES[name]
    with pytest.raises(fw.DataError) as caught:
        load(content)
    assert remedy in str(caught.value) and "missing=" not in str(caught.value)
    assert load(content, **options).iloc[-1].tolist() == last_row


@pytest.mark.parametrize(
    "content",
    [
        "ok,hello\nok,bye\njunk,win\n",
        "user1,red\nuser22,blue\nuser3,green\n",
        "US,United States\nDE,Germany\nUS,United States\n",
        "C17,5,3\n18,6,4\n19,7,5\n",
        "0,1\n1,1\n1,0\n",
        "ok\njunk\nok\n",
    ],
    ids=repr,
)
def test_ambiguous_first_row_raises(content, load):
    with pytest.raises(fw.DataError, match=r"line 1: .* header=True, or header=False"):
        load(content)
    assert (len(load(content, header=False)), load(content, header=True).columns[0]) == (
        3,
        content.split()[0].split(",")[0],
    )


def test_tsv_aligned_with_spaces_raises(load):
    with pytest.raises(fw.DataError, match="delimiter=' '"):
        load(ALIGNED, "a.tsv")


def test_text_header_matches_training_in_any_case(load, tmp_path):
    expected = load("name,color\nann,blue\n")
    recipe = fw.read(tmp_path / "data.csv").recipe()
    pd.testing.assert_frame_equal(load("NAME,Color\nann,blue\n", like=recipe), expected)


def test_header_false_with_skip_lines_reads_below_title(load):
    content = "Sales,,\nland,code,2015\nPeru,PE,1.5\nChad,TD,2.5\n"
    with pytest.raises(fw.DataError, match="header=False with skip_lines=1"):
        load(content)
    assert load(content, header=False, skip_lines=1)["0"].tolist() == ["land", "Peru", "Chad"]


def test_compressed_file_without_extension(load):
    content = gzip.compress(b"a,b\n1,2\n")
    with pytest.raises(fw.DataError, match="give a compressed file its extension"):
        load(content)
    assert load(content, "data.csv.gz").shape == (1, 2)


def test_names_with_text_first_row_raises(load):
    with pytest.raises(fw.DataError, match="header=False"):
        load("bob,red\nann,blue\n", names=["name", "color"])
    assert len(load("name,color\nann,blue\n", names=["name", "color"])) == 1


def test_headerless_file_needs_names_for_prediction(load, tmp_path):
    load("a,b,y\n1,2,3\n")
    recipe = fw.read(tmp_path / "data.csv").recipe()
    with pytest.raises(fw.DataError, match="pass names="):
        load("4,5\n", like=recipe)
    assert load("4,5\n", like=recipe, names=["a", "b"]).to_dict("list") == {"a": [4], "b": [5]}


@pytest.mark.parametrize(
    ("content", "name", "options", "expected"),
    [
        ("ok\ta, b\nok\tc\n", "a.tsv", {"header": False}, {"0": ["ok", "ok"], "1": ["a, b", "c"]}),
        ("a, b\tn\nc, d\t1\n", "a.tsv", {}, {"a, b": ["c, d"], "n": [1]}),
        ("text\na, b\nc, d\n", "a.tsv", {}, {"text": ["a, b", "c, d"]}),
        ("1,5;2,5\n3,5;4,5\n", "a.csv", {}, {"0": [1.5, 3.5], "1": [2.5, 4.5]}),
        ('1,"a;b"\n2,"c;d"\n', "a.csv", {}, {"0": [1, 2], "1": ["a;b", "c;d"]}),
        (
            "a b c\n1  3\n4 5 6\n",
            "a.txt",
            {"delimiter": " "},
            {"a": [1, 4], "b": [None, 5], "c": [3, 6]},
        ),
        ("# by A, B\nx,y\n1,2\n", "a.csv", {}, {"x": [1], "y": [2]}),
        ("#x,y\n1,2\n", "a.csv", {}, {"#x": [1], "y": [2]}),
        ("x\n1\n\n3\n\n", "a.csv", {}, {"x": [1, None, 3]}),
        ("x\n1\n\n3\n", "a.csv", {"empty_rows": "skip"}, {"x": [1, 3]}),
        (
            "x,y,z\n1,2,3\n4,5,6\nNA,,\n",
            "a.csv",
            {},
            {"x": [1, 4, None], "y": [2, 5, None], "z": [3, 6, None]},
        ),
        (
            ",\n7,8\n,\n",
            "a.csv",
            {"empty_rows": "keep"},
            {"0": [None, 7, None], "1": [None, 8, None]},
        ),
        ("red\nblue\n", "a.csv", {}, {"red": ["blue"]}),
        ("red\nblue\n", "a.csv", {"header": False}, {"0": ["red", "blue"]}),
        ("0\n1.5\n", "a.csv", {}, {"0": [1.5]}),
        ("p|q\nr|s\n", "a.csv", {}, {"p": ["r"], "q": ["s"]}),
        ("x,y\n1\n", "a.csv", {"ragged": "pad"}, {"x": [1], "y": [float("nan")]}),
        ("1.5,\n2.5,\n", "a.csv", {}, {"0": [1.5, 2.5]}),
        ("1.5,\n", "a.csv", {"names": ["x", "y"]}, {"x": [1.5], "y": [float("nan")]}),
        ("x,y\na\\\\b,1\n", "a.csv", {}, {"x": [r"a\\b"], "y": [1]}),
        ("x,y\na\\\\b,1\n", "a.csv", {"escape": "\\"}, {"x": [r"a\b"], "y": [1]}),
        ('{ "a": 1}\n{}\n', "a.txt", {}, {"a": [1, None]}),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_structure_is_inferred(content, name, options, expected, load):
    pd.testing.assert_frame_equal(load(content, name, **options), pd.DataFrame(expected))


@pytest.mark.parametrize("first_row", ["a,1", SPARK_ROW])
@pytest.mark.parametrize("field", [r"C:\temp\new", r'"C:\temp"'])
def test_backslash_before_ordinary_character_is_kept(first_row, field, load):
    assert load(make_late_row(first_row, f"{field},1"))["text"].iloc[-1] == field.strip('"')


def test_last_row_with_escaped_line_end(load):
    assert load("a,b\n1,x\n2,y\\\n", escape="\\")["a"].tolist() == [1, 2]


def test_doubled_quote_after_backslash(load):
    frame = pd.DataFrame({"text": ["a, b\\", json.dumps({"k": 'x"y'}), '\\"'], "y": [1, 2, 3]})
    pd.testing.assert_frame_equal(load(frame.to_csv(index=False)), frame)


@pytest.mark.parametrize(
    ("content", "format_name"),
    [
        ("% About\n\n@RELATION r\n@attribute a real\n@data\n1\n", "ARFF"),
        ("-1 3:1 11:0.5\n+1 2:1e-3\n", "libsvm"),
        ("# About\n2,3 qid:1 1:0.5\n", "libsvm"),
    ],
)
def test_unsupported_format_is_named(content, format_name, load):
    with pytest.raises(fw.DataError, match=f"in the {format_name} format"):
        load(content, "data.txt")


@pytest.mark.parametrize(
    ("encoding", "cities"),
    [
        ("cp1252", ["Orléans", "Nîmes", "Créteil"]),
        ("cp1252", ["price in €", "other"]),
        ("cp1252", ["Forlì", "Cantù", "Città di Castello", "Nardò", "Cefalù", "caffè"]),
        ("cp1251", ["Омск", "Казань", "Нижний Новгород"]),
        ("cp932", ["東京", "さいたま", "名古屋"]),
        ("gb18030", ["北京", "上海", "广州", "深圳", "𠮷田", "成都", "武汉"]),
        ("cp949", ["서울", "부산", "대구"]),
        ("utf-32", ["東京", "Omsk", "Nîmes"]),
        ("utf-8", ["x+AOk-y", "~{ab~}", "a"]),
    ],
)
def test_encoding_is_detected(encoding, cities, load):
    content = "city,y\n" + "".join(f"{city},1\n" for city in cities * 20)
    assert load(content.encode(encoding))["city"].tolist() == cities * 20


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1252", ["don\u2019t", "yes"]),
        ("cp1252", ["Niño", "Niña"]),
        ("cp1250", ["Plzeň", "České Budějovice", "Třebíč"]),
    ],
)
def test_ambiguous_encoding_raises(encoding, labels, load):
    content = ("label,y\n" + "".join(f"{label},1\n" for label in labels * 20)).encode(encoding)
    with pytest.raises(fw.DataError, match=f"encoding='{encoding}' if it has '{labels[0]}'"):
        load(content)
    assert load(content, encoding=encoding)["label"].tolist() == labels * 20


def test_utf16_with_non_latin_header(load):
    frame = load("都市,y\n大阪,1\n".encode("utf-16"))
    assert frame.to_dict("list") == {"都市": ["大阪"], "y": [1]}


def test_invalid_byte_in_utf8_raises(load):
    with pytest.raises(fw.DataError, match=r"line 202: the byte 0xe9 .* encoding="):
        load(("a,b\n" + "Köln,1\n" * 200).encode() + b"\xe9,2\n")


@pytest.mark.parametrize(
    "values", [["1.1", "1.10"], ["1", "2"], ["true", "false"], ["1,234", "5"]], ids=str
)
def test_json_string_dtype(values, load):
    assert (
        load(make_json_lines({"x": value} for value in values), "a.jsonl")["x"].tolist() == values
    )


def test_late_json_string_makes_column_text(load):
    records = [{"x": 1.1, "padding": PADDING}] * LATE_ROW + [{"x": "1.10"}]
    assert load(make_json_lines(records), "a.jsonl")["x"].unique().tolist() == ["1.1", "1.10"]


def test_json_strings_follow_dtypes_dates_and_missing_values(load):
    records = [
        {"declared": "1.10", "day": "2024-01-31", "number": 1.5, "flag": True},
        {"declared": "2", "day": "2024-02-01", "number": "NaN", "flag": False},
    ]
    frame = load(make_json_lines(records), "a.jsonl", dtypes={"declared": float})
    assert frame.dtypes.astype(str).tolist() == ["float64", "datetime64[us]", "float64", "bool"]


def test_json_exponent_dtype(load):
    assert load('{"x": 1E5}\n{"x": 2}\n{"x": 1e999}\n', "a.jsonl")["x"].tolist() == [
        1e5,
        2,
        float("inf"),
    ]
