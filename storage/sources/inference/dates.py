"""Parsing of dates and times in common formats."""

from collections.abc import Sequence

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from foldwise.storage.sources.inference.column_spec import ColumnSpec
from foldwise.storage.sources.inference.numbers import try_cast

ISO, ZONED, DAY_FIRST, MONTH_FIRST = "year first", "with time zone", "day first", "month first"
FORMATS = (ISO, ZONED, DAY_FIRST, MONTH_FIRST)

_MONTH_NAME = "[A-Za-z]{3,9}"
_WITH_MONTH_NAME = rf"\d\d?[-/ ]{_MONTH_NAME}[-/ ]\d\d(?:\d\d)?|{_MONTH_NAME} \d\d?,? \d{{4}}"
# Two-digit years need slashes: 1.2.10 is more often a version than a day.
_NUMERIC = r"\d\d?[-/]\d\d?[-/]\d{4}|\d\d?/\d\d?/\d\d"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?"
_DAY_FIRST = rf"{_NUMERIC}|\d\d?\.\d\d?\.\d{{4}}|{_WITH_MONTH_NAME}"
_MONTH_NAME_FORMATS = ["%d-%b-%Y", "%d-%B-%Y", "%d-%b-%y", "%b-%d-%Y", "%B-%d-%Y"]
_DATE_FORMATS = {
    ISO: (_YEAR_FIRST, ["%Y-%m-%d"]),
    DAY_FIRST: (_DAY_FIRST, ["%d-%m-%Y", "%d-%m-%y", *_MONTH_NAME_FORMATS]),
    MONTH_FIRST: (_NUMERIC, ["%m-%d-%Y", "%m-%d-%y"]),
}
_TIME = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
_TIME_FORMATS = ["%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S%p", "%I:%M%p"]
_WITH_ZONE = rf"^\d{{4}}-\d\d-\d\d[T ]{_TIME} ?(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$"
DATE_PREFIX_PATTERN = rf"^(?:{_YEAR_FIRST}|{_DAY_FIRST})(?:$|[T ,])"


def get_format(spec: ColumnSpec) -> str:
    """Return `spec.format`, or the ISO 8601 format of `spec.dtype` if that is empty."""
    return spec.format or (ZONED if spec.has_time_zone else ISO)


def get_arrow_type(value_format: str) -> pa.DataType:
    return pa.timestamp("us", "UTC" if value_format == ZONED or "%z" in value_format else None)


def parse(values: pa.Array, value_format: str) -> pa.Array:
    """Parse `values` in one of `FORMATS` or a strptime format. A mismatch becomes null."""
    arrow_type = get_arrow_type(value_format)
    if value_format in (ISO, ZONED) and (timestamps := try_cast(values, arrow_type)) is not None:
        return timestamps
    if value_format == ZONED:
        zoned = pc.if_else(pc.match_substring_regex(values, _WITH_ZONE), values, None)
        zoned = pc.replace_substring_regex(zoned, " ?UTC", "Z")
        return _parse_timestamps(zoned, ["ISO8601"]).cast(arrow_type)
    if value_format not in _DATE_FORMATS:
        return _parse_timestamps(values, [value_format]).cast(arrow_type)
    pattern, formats = _DATE_FORMATS[value_format]
    full_pattern = rf"^(?P<day>{pattern})(?:(?:T|,? )(?P<time>{_TIME}(?: ?[APap][Mm])?))?$"
    day, time = pc.extract_regex(values, full_pattern).flatten()
    days = _parse_timestamps(pc.replace_substring_regex(day, "[-/., ]+", "-"), formats)
    time = pc.if_else(pc.equal(time, ""), "0:00", pc.replace_substring(time, " ", ""))
    midnight = _parse_timestamps(pa.array(["0:00"]), _TIME_FORMATS)[0]
    time_of_day = pc.subtract(_parse_timestamps(time, _TIME_FORMATS), midnight)
    return pc.add(days, time_of_day).cast(arrow_type)


def _parse_timestamps(values: pa.Array, formats: Sequence[str]) -> pa.Array:
    """Parse each value with the first of `formats` that matches it, in UTC."""
    encoded = values.dictionary_encode()
    texts = encoded.dictionary.to_pandas()
    parsed = pd.Series(pd.NaT, texts.index, "datetime64[us, UTC]")
    for date_format in formats:
        if (is_unparsed := parsed.isna()).any():
            unparsed = texts[is_unparsed]
            times = pd.to_datetime(unparsed, format=date_format, errors="coerce", utc=True)
            parsed[is_unparsed] = times.dt.as_unit("us")
    return pa.array(parsed).take(encoded.indices)
