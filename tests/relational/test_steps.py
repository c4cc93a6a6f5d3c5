"""Each step gives the same rows in the same order as pandas, on both backends."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.preprocessing import StandardScaler
from support.relational import (  # noqa: F401
    SPECIAL_STRINGS,
    assert_frames_match,
    backend,
    make_typed_frame,
    run_prepare,
)
from support.spark import spark  # noqa: F401

import foldwise as fw
from foldwise.relational import (
    Aggregate,
    Alias,
    ConcatFeatures,
    Filter,
    GroupBy,
    Join,
    Map,
    OrderBy,
    Project,
    Scan,
    categorical,
    col,
    collect_set,
    lit,
    prepare,
)

LEFT = make_typed_frame()
RIGHT = make_typed_frame(15, seed=1)[["key", "code", "x", "i"]]
TABLES = {"left": LEFT, "right": RIGHT, "none": LEFT[:0]}
SUMMARY = {
    "rows": (col("x").len(), lambda group: len(group)),
    "count": (col("x").count(), lambda group: group.x.count()),
    "sum": ((col("x") / col("y").abs().clip(1)).sum(), lambda g: (g.x / g.y.abs().clip(1)).sum()),
    "true": (col("flag").sum(), lambda group: group.flag.sum()),
    "mean": (col("i").mean(), lambda group: group.i.mean()),
    "range": (col("x").max() - col("x").min(), lambda group: group.x.max() - group.x.min()),
    "least": (col("text").min(), lambda group: group.text.min()),
    "latest": (col("zoned").max(), lambda group: group.zoned.max()),
    "median": (col("x").median(), lambda group: group.x.dropna().median()),
    "mode": (col("y").mode(), lambda group: group.y.mode().min()),
    "first": (col("text").first(), lambda group: next(iter(group.text.dropna()), None)),
    "set": (collect_set("code"), lambda group: sorted(set(group.code.dropna()))),
}
AGGREGATE = Aggregate({name: expression for name, (expression, _) in SUMMARY.items()})


def summarize(group):
    return {name: function(group) for name, (_, function) in SUMMARY.items()}


def merge_with_pandas(left, right, on, how):
    """Drop missing keys on the non-preserved side, because pandas would match them."""
    inner, outer = (left, right) if how == "right" else (right, left)
    sides = (inner.dropna(subset=on), outer)[:: 1 if how == "right" else -1]
    return pd.merge(*sides, how, on, suffixes=("", "_right"))


@pytest.fixture(params=[("pandas", None), ("pandas", 7), ("spark", 50)], ids=str)
def run(request):
    name, rows = request.param
    if name == "spark":
        request.getfixturevalue("spark")
    return lambda *steps, tables=TABLES: run_prepare(steps, tables, name, rows)


def test_filter_project_and_map(run):
    result = run(
        Scan("left"),
        Filter(col("x") > -5),
        Map({"i": col("j"), "j": col("i") + 1, "one": lit(1)}, remainder="passthrough"),
        Project(drop_columns={"type": "string"}),
    )
    expected = LEFT[LEFT.x > -5].assign(i=LEFT.j, j=LEFT.i + 1, one=1)
    assert_frames_match(result, expected.drop(columns=["key", "text", "digits"]))


def test_order_by_is_stable_with_nulls_last(run):
    result = run(Scan("left"), OrderBy("y"), OrderBy(["key", col("j").abs()], [True, False]))
    expected = LEFT.sort_values("y", kind="stable").assign(size=LEFT.j.abs())
    expected = expected.sort_values(["key", "size"], ascending=[False, True])
    assert_frames_match(result, expected.drop(columns="size"))


@pytest.mark.parametrize(
    ("how", "on"), [("inner", ["key"]), ("left", ["key", "code"]), ("right", ["code"])]
)
def test_join(run, how, on):
    assert_frames_match(
        run(Scan("left"), Join("right", on, how)), merge_with_pandas(LEFT, RIGHT, on, how)
    )


def test_self_join_on_keys_with_different_names_and_types(run):
    totals = [Map({"k": col("j") / 1, "x": "x"}), GroupBy("k"), Aggregate({"x": col("x").sum()})]
    result = run(Scan("left"), Alias("mine"), Join(totals, {"i": "k"}, "left"))
    sums = LEFT.groupby(LEFT.j.rename("k") / 1).x.sum().rename("x_mine").reset_index()
    assert_frames_match(result, LEFT.merge(sums, "left", left_on="i", right_on="k"))


def test_groups(run):
    result = run(Scan("left"), OrderBy("id", True), GroupBy(["key", "j"]), AGGREGATE)
    groups = LEFT.sort_values("id", ascending=False).groupby(["key", "j"], dropna=False)
    rows = [{"key": key, "j": j, **summarize(group)} for (key, j), group in groups]
    assert_frames_match(result, pd.DataFrame(rows))


@pytest.mark.parametrize("table", ["left", "none"])
def test_aggregate_without_group_by(run, table):
    assert_frames_match(run(Scan(table), AGGREGATE), pd.DataFrame([summarize(TABLES[table])]))


def test_empty_tables(run):
    counts = [Scan("none"), GroupBy("key"), Aggregate({"n": col("x").count()})]
    assert_frames_match(run(Scan("right"), Join(counts, "key", "left")), RIGHT.assign(n=np.nan))
    assert_frames_match(run(Scan("left"), Filter(col("i") > 99), OrderBy("x")), LEFT[:0])


def test_concatenation_pairs_rows_by_position(run):
    branches = ConcatFeatures(
        Project(["id"]),
        Map({"twice": col("i") * 2}),
        [OrderBy("id"), Project(["x"])],
        [Scan("left"), Project(["key"])],
    )
    expected = LEFT[["id"]].assign(
        twice=LEFT.i * 2, x=LEFT.sort_values("id").x.to_numpy(), key=LEFT.key
    )
    assert_frames_match(run(Scan("left"), branches), expected)


def test_concatenation_of_unequal_lengths_fails(backend):  # noqa: F811
    branches = ConcatFeatures([Scan("left"), Project("id")], [Scan("right"), Project("x")])
    with pytest.raises(Exception, match="needs tables of equal length"):
        run_prepare(branches, TABLES, backend)


def test_special_characters_in_names(run):
    names = ["a.b", "A.B", "a b", "select", "c1", "c0", "*", "^a.*$", *SPECIAL_STRINGS]
    frame = pd.DataFrame(np.arange(5 * len(names)).reshape(5, -1) % 7, columns=names)
    result = run(
        Scan(SPECIAL_STRINGS[0]),
        Join("t1", names[1:]),
        GroupBy(names),
        Aggregate({f"{name}`": (col(name) + col("a.b_t1")).max() for name in names}),
        tables={SPECIAL_STRINGS[0]: frame, "t1": frame},
    )
    sums = frame.add(frame["a.b"], axis=0).add_suffix("`")
    assert_frames_match(result, frame.join(sums).sort_values(names))


def test_nan_and_null_form_one_group(run):
    table = pa.table({"x": [1.0, float("nan"), None, -0.0, 0.0, float("nan")]})
    result = run(GroupBy("x"), Aggregate({"n": col("x").len()}), tables={"t": table})
    assert_frames_match(result, pd.DataFrame({"x": [0, 1, None], "n": [2, 1, 3]}))


def test_file_types_widen_after_first_rows(backend, tmp_path):  # noqa: F811
    """Only the last rows show that `zip` is text and that `n` has missing values."""
    frame = pd.DataFrame({"zip": ["2116"] * 2999 + ["02116"], "n": ["1"] * 2998 + ["NA", "5"]})
    frame[:0].to_csv(tmp_path / "0.csv", index=False, sep=";")
    frame[:1500].to_csv(tmp_path / "1.csv", index=False, sep=";")
    frame[1500:].to_csv(tmp_path / "2.csv.gz", index=False, sep=";")
    steps = GroupBy("zip"), Aggregate({"n": col("n").sum(), "first": col("zip").first()})
    result = run_prepare(steps, {"t": tmp_path}, backend, rows=1000)
    expected = pd.DataFrame({"zip": ["02116", "2116"], "n": [5, 2998], "first": ["02116", "2116"]})
    assert_frames_match(result, expected)


def test_spark_input_returns_lazy_spark_frame(spark):  # noqa: F811
    table = pa.Table.from_pandas(LEFT.rename(columns={"i": "a.`b", "j": "A.`B"}))
    table = table.set_column(3, "x", pa.array(LEFT.x.to_numpy()))  # NaN, where the others have null
    table = table.append_column("day", table["naive"].cast(pa.date32(), safe=False))
    table = table.append_column("wait", pa.array(LEFT.naive - LEFT.offset.dt.tz_localize(None)))
    index_names = [str(index) for index in range(table.num_columns)]
    numbered = table.rename_columns(index_names)
    types = pytest.importorskip("pyspark.sql.pandas.types")
    schema = types.from_arrow_schema(numbered.schema, prefer_timestamp_ntz=True)
    frame = spark.createDataFrame(numbered, schema).toDF(*table.column_names)
    frame = frame.limit(0).union(frame).union(frame.where("id < 0"))
    steps = [Scan("t"), Join("right", "key", "left"), OrderBy("x", descending=True)]
    spark.sparkContext.setJobGroup("planning", "")
    result = prepare(steps, {"t": frame, "right": RIGHT})
    assert not spark.sparkContext.statusTracker().getJobIdsForGroup("planning")
    expected = merge_with_pandas(fw.read(table).to_pandas(), RIGHT, ["key"], "left")
    expected = expected.sort_values("x", ascending=False, kind="stable")
    assert_frames_match(fw.read(result.toArrow()).to_pandas(), expected)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([], r"start from, as with Scan\('left'\)"),
        ([Scan("lefty")], "no table 'lefty'; did you mean 'left'"),
        ([Scan("left"), Join("right", "id")], "no column 'id'"),
        ([Scan("left"), Join("right", {"key": "x"})], "join with 'right'.*mixes text with float"),
        ([Scan("left"), Join("right", "key", "outer")], "how='outer' is not"),
        ([Scan("left"), Join("right", [])], "needs keys"),
        ([Scan("left"), *[Join("right", "key")] * 2], "Two columns would be named 'code_right'"),
        ([Scan("left"), GroupBy("key")], "put an Aggregate after it"),
        ([Scan("left"), Aggregate({"x": col("x")})], "has many values in a group"),
        ([Scan("left"), Aggregate({"x": col("x").sum().max()})], "depends on other rows"),
        ([Scan("left"), Aggregate({"x": col("key").mean()})], "not text"),
        ([Scan("left"), Aggregate({"x": col("x").skew()})], "'skew' is not supported"),
        ([Scan("left"), Aggregate([col("x").sum()])], "takes expressions by name"),
        ([Scan("left"), Filter(col("x"))], "filter by a comparison"),
        ([Scan("left"), OrderBy(["x", "y"], [True])], "one for each key"),
        ([Scan("left"), Project(categorical(3))], "put that Project in the pipeline"),
        ([Scan("left"), Project([])], "leave no columns"),
        ([Scan("left"), StandardScaler()], "StandardScaler is not a relational step"),
        ([Scan("left")] * 200, "more than 128 steps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_steps_raise_one_line_error(steps, message):
    with pytest.raises(fw.FoldwiseError, match=message) as caught:
        run_prepare(steps, TABLES)
    assert "\n" not in str(caught.value)


def test_unsupported_column_type_raises_only_if_used():
    frame = RIGHT.assign(extra=[{"a": 1}] * len(RIGHT))
    assert_frames_match(run_prepare(Project(drop_columns="extra"), {"t": frame}), RIGHT)
    with pytest.raises(fw.DataError, match=r"'extra' of 't'.*leave it out with Project"):
        run_prepare([], {"t": frame})
