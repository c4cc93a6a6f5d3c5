"""Translation of datetime components, in the column's time zone, and of duration totals."""

import re
import zoneinfo
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from foldwise.backends.errors import FoldwiseError, OperandTypeError
from foldwise.backends.relational.arithmetic import translate_modulo
from foldwise.backends.relational.conversions import require_kind
from foldwise.backends.relational.kinds import DATETIME, INTEGER, MICROSECONDS_PER_DAY, Type
from foldwise.backends.relational.query import Query, Term

_OFFSET = re.compile(r"([-+])(\d\d):(\d\d)")


def _to_local_time(query: Query, term: Term) -> Term:
    """Return the naive datetime that has the same wall-clock time as `term`."""
    term = require_kind(term, "datetime")
    zone, sql = term.type.zone, term.sql
    if offset := _OFFSET.fullmatch(zone or ""):
        minutes = 60 * int(offset[2]) + int(offset[3])
        sql = f"({term} {offset[1]} {query.bind(minutes * 60_000_000)})"
    elif zone not in (None, "UTC"):
        timestamp = query.render("to_local", query.render("timestamp", term), query.bind(zone))
        sql = query.render("microseconds", timestamp)
    return Term(sql, DATETIME, term.nullable)


def _extract_component(function: str, query: Query, term: Term) -> Term:
    timestamp = query.render("timestamp", _to_local_time(query, term))
    sql = query.render(function, timestamp) if function == "weekday" else f"{function}({timestamp})"
    return Term(f"CAST({sql} AS BIGINT)", INTEGER, term.nullable)


def _truncate_to_date(query: Query, term: Term) -> Term:
    local = _to_local_time(query, term)
    day = query.bind(MICROSECONDS_PER_DAY)
    since_midnight = translate_modulo(query, replace(local, type=INTEGER), day)
    return replace(local, sql=f"({local} - {since_midnight})")


def _convert_time_zone(query: Query, term: Term, time_zone: str) -> Term:
    if not require_kind(term, "datetime").type.zone:
        raise OperandTypeError("the datetime has no zone to convert from; give the column one.")
    if not _OFFSET.fullmatch(time_zone):
        try:
            zoneinfo.ZoneInfo(time_zone)
        except KeyError, ValueError, OSError:
            raise FoldwiseError(f"{time_zone=} is no zone such as Europe/Paris.") from None
    return replace(term, type=Type("datetime", time_zone))


def _count_units(unit: int, query: Query, term: Term) -> Term:
    sql = query.render("quotient", require_kind(term, "duration"), query.bind(unit))
    return Term(sql, INTEGER, term.nullable)


_COMPONENTS = ("year", "month", "day", "hour", "minute", "second", "weekday")
RULES: dict[str, Callable[..., Term]] = {
    **{f"dt.{name}": partial(_extract_component, name) for name in _COMPONENTS},
    "dt.ordinal_day": partial(_extract_component, "dayofyear"),
    "dt.date": _truncate_to_date,
    "dt.convert_time_zone": _convert_time_zone,
    "dt.total_seconds": partial(_count_units, 1_000_000),
    "dt.total_minutes": partial(_count_units, 60_000_000),
}
