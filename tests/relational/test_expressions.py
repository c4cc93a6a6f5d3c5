"""Every expression gives pandas' values: on both backends, and in a pipeline."""

import hashlib
from datetime import UTC, date, datetime, timedelta
from functools import cache, reduce
from operator import add

import narwhals as nw
import numpy as np
import pandas as pd
import pytest
from support.relational import SPECIAL_STRINGS, assert_columns_match, make_typed_frame, run_prepare
from support.spark import spark  # noqa: F401

import foldwise as fw
from foldwise.relational import Map, col, hashed, lit, nth, replace, when

T = make_typed_frame()
i, j, x, y, code, flag, key, text = map(col, ["i", "j", "x", "y", "code", "flag", "key", "text"])
naive, zoned = col("naive"), col("zoned")
NOON = datetime(2013, 11, 3, 12)


def mask_missing(result, *inputs):
    """Mask `result` where an input is missing. pandas evaluates such comparisons as false."""
    return result.astype(object).where(pd.concat(inputs, axis=1).notna().all(axis=1))


def compute_md5(values):
    digest = lambda value: int(hashlib.md5(value.encode()).hexdigest()[:13], 16)  # noqa: E731
    return values.map(digest, na_action="ignore")


def format_numbers(values):
    return values.map(lambda value: str(value + 0).removesuffix(".0"), na_action="ignore")


with np.errstate(all="ignore"):
    CASES = {
        "add": (i + x + 1, T.i + T.x + 1),
        "subtract": (1 - i - j, 1 - T.i - T.j),
        "multiply": (2 * i * y * flag, 2 * T.i * T.y * T.flag),
        "past 32 bits": (lit(2**30) * 8 + i, 2**33 + T.i),
        "long sum": (reduce(add, [x] * 60), 60 * T.x),
        "negate": (-(-i) - x.abs(), T.i - T.x.abs()),  # noqa: B002
        "divide integers": (i / j, T.i / T.j),
        "divide by zero": (x / y, T.x / (T.y + 0)),
        "divide into": (1 / j, 1 / T.j),
        "floor divide": (i // j, (T.i // T.j).where(T.j != 0)),
        "floor divide floats": (x // y, (T.x // T.y).where(T.y != 0)),
        "modulo": (i % j, T.i % T.j),
        "modulo floats": (x % y, T.x % T.y),
        "power": (i**y, (T.i**T.y).where(T.y.notna())),
        "power of": (2**j, 2.0**T.j),
        "root": (x.sqrt(), np.sqrt(T.x)),
        "log": (y.log(), np.log(T.y)),
        "log 10": (i.log(10), np.log10(T.i)),
        "exp": (y.exp(), np.exp(T.y)),
        "floor": ((x / j).floor(), np.floor(T.x / T.j)),
        "ceil": (x.ceil() + i.ceil(), np.ceil(T.x) + T.i),
        "round": (y.round(), T.y.round()),
        "round to tenths": ((x / j).round(1), (T.x / T.j).round(1)),
        "round to tens": (i.round(-1), T.i.round(-1)),
        "clip": (x.clip(-3, 4.5) + i.clip(0), T.x.clip(-3, 4.5) + T.i.clip(0)),
        "less": (x < i, mask_missing(T.x < T.i, T.x)),
        "equal": (y == 0, mask_missing(T.y == 0, T.y)),
        "unequal text": (key != "a", mask_missing(T.key != "a", T.key)),
        "text order": (key >= "\uff5e", mask_missing(T.key >= "\uff5e", T.key)),
        "between": (i.is_between(-1, 3, "left"), T.i.between(-1, 3, "left")),
        "logic": (~flag & (i > 0) | (j <= -2), ~T.flag & (T.i > 0) | (T.j <= -2)),
        "three values": ((x > 0) | flag, mask_missing(T.x > 0, T.x).mask(T.flag, True)),
        "in": (code.is_in([2115, 2116.0, None]), mask_missing(T.code.isin([2115, 2116]), T.code)),
        "in nothing": (key.is_in([]), mask_missing(T.key.isin([]), T.key)),
        "NaN is null": ((i / j).is_null(), (T.i / T.j).isna()),
        "null is NaN": (x.is_nan(), T.x.isna()),
        "NaN is not large": (i / j > 1e9, mask_missing(T.i / T.j > 1e9, T.i / T.j)),
        "NaN constant": (lit(np.nan).fill_null(i), T.i),
        "infinite constant": (i / j == -np.inf, mask_missing(T.i / T.j == -np.inf, T.i / T.j)),
        "fill": ((i / j).fill_null(x).fill_nan(7), (T.i / T.j).fillna(T.x).fillna(7)),
        "coalesce": (nw.coalesce("key", "text"), T.key.fillna(T.text)),
        "if": (when(x > 0).then("i").otherwise(y), T.i.where(T.x > 0, T.y)),
        "if without else": (when(flag, i > 0).then(key), T.key.where(T.flag & (T.i > 0))),
        "else if": (
            when(i < 0).then(-1).when(i > 0).then(1).otherwise(None),
            np.sign(T.i).where(T.i != 0),
        ),
        "replace": (replace("key", {"a": "b", None: "?"}), T.key.replace("a", "b").fillna("?")),
        "replace all": (flag.replace_strict({True: "y", False: "n"}), T.flag.map("ny".__getitem__)),
        "to integer": (x.cast(nw.Int64), np.trunc(T.x)),
        "to boolean": (j.cast(nw.Boolean), T.j != 0),
        "from boolean": (flag.cast(nw.Float64), T.flag.astype(float)),
        "integer to text": (i.cast(nw.String), T.i.astype(str)),
        "float to text": (x.cast(nw.String), format_numbers(T.x)),
        "boolean to text": (flag.cast(nw.String), T.flag.astype(str).str.lower()),
        "parse": (col("digits").cast(nw.Int64), T.digits.astype(float)),
        "parse float": (lit("-1.5e2").cast(nw.Float64) + i, T.i - 150),
        "parse time": (lit("2013-11-03T12:00:00").cast(nw.Datetime) - naive, NOON - T.naive),
        "hash text": (hashed("text"), compute_md5(T.text)),
        "hash integers": (hashed(i) % 16, compute_md5(T.i.astype(str)) % 16),
        "hash nullable integers": (hashed(code), compute_md5(format_numbers(T.code))),
        **{
            f"{name} {part}": (getattr(col(name).dt, part)(), getattr(T[name].dt, part))
            for name in ("naive", "zoned", "offset")
            for part in ("year", "month", "day", "hour", "minute", "second")
        },
        "weekday": (zoned.dt.weekday(), T.zoned.dt.day_of_week + 1),
        "day of year": (zoned.dt.ordinal_day(), T.zoned.dt.day_of_year),
        "date": (zoned.dt.date(), T.zoned.dt.tz_localize(None).dt.normalize()),
        "other zone": (
            zoned.dt.convert_time_zone("Asia/Tokyo").dt.hour(),
            T.zoned.dt.tz_convert("Asia/Tokyo").dt.hour,
        ),
        "later": (zoned + timedelta(hours=5), T.zoned + timedelta(hours=5)),
        "after": (naive > date(2013, 11, 3), mask_missing(T.naive > "2013-11-03", T.naive)),
        "same moment": (zoned == col("offset"), mask_missing(T.zoned == T.offset, T.zoned)),
        "seconds": (
            (zoned - NOON.replace(tzinfo=UTC)).dt.total_seconds(),
            (T.zoned - NOON.replace(tzinfo=UTC)).dt.total_seconds(),
        ),
        "starts": (text.str.starts_with("'"), mask_missing(T.text.str.startswith("'"), T.text)),
        "ends": (text.str.ends_with("\\"), mask_missing(T.text.str.endswith("\\"), T.text)),
        "contains": (
            text.str.contains("%", literal=True),
            mask_missing(T.text.str.contains("%"), T.text),
        ),
        "length": (text.str.len_chars(), T.text.str.len()),
        "join text": (nw.concat_str(key, i, separator="'"), T.key + "'" + T.i.astype(str)),
        "position": (nth(1) + nth(-11), T.i + T.j),
        "NumPy constant": (i + np.int8(3), T.i + 3),
        "text like SQL": (
            text.replace_strict({value: index for index, value in enumerate(SPECIAL_STRINGS)}),
            T.text.map(SPECIAL_STRINGS.index, na_action="ignore"),
        ),
        **{
            f"constant {index}": (lit(value), pd.Series([value] * len(T)))
            for index, value in enumerate(SPECIAL_STRINGS)
        },
    }
STEP = Map({name: expression for name, (expression, _) in CASES.items()})


@cache
def compute_results(mode):
    if mode == "pipeline":
        return STEP.fit_transform(T)
    return run_prepare(STEP, {"t": T}, mode, rows=50)


@pytest.mark.parametrize("mode", ["pandas", "spark", "pipeline"])
def test_values(mode, request, subtests):
    if mode == "spark":
        request.getfixturevalue("spark")
    for name, (_, expected) in CASES.items():
        with subtests.test(name):
            assert_columns_match(compute_results(mode)[name], expected)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (x - x.mean(), r"col\(x\).mean\(\) depends on other rows.*StandardScaler"),
        (x.mean().over("key"), "depends on other rows"),
        (when(flag).then(x.cum_sum()), "depends on other rows"),
        (x.rank(), "depends on other rows"),
        (x.map_batches(abs), "depends on other rows"),
        (x.fill_null(strategy="forward"), "other rows"),
        (col("kee"), "no column 'kee'; did you mean 'key'"),
        (col("i", "j"), "several columns"),
        (nth(99), "past the table's 13 columns"),
        (key + 1, "not text; cast"),
        (key == 1, "mixes text with integer"),
        (naive < zoned, "mixes datetime with datetime in America/New_York"),
        (x.dt.year(), "takes datetime, not float"),
        (zoned.dt.convert_time_zone("Mars"), "no zone"),
        (key.str.to_titlecase(), "'str.to_titlecase' is not supported"),
        (key.str.contains("a"), "literal=True"),
        (i + 2**70, "64-bit"),
        (3, "not an expression"),
        (reduce(add, [x] * 300), "200 operations deep"),
        (reduce(lambda a, _: a % 7, range(40), i), "too long"),
        (key.cast(nw.Int64), "cannot be cast to integer"),
        ((x * 1e-9).cast(nw.String), "round it first"),
        (key.replace_strict({"a": 1}), "give it a default"),
        (i + (2**63 - 1), "Overflow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_expression_raises_one_line_error(expression, message):
    with pytest.raises(fw.FoldwiseError, match=message) as caught:
        run_prepare(Map({"bad": expression}), {"t": T})
    assert "\n" not in str(caught.value)
