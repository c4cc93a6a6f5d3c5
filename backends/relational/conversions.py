"""Implicit type promotion of operands, and explicit casts."""

from dataclasses import replace
from typing import Any

import narwhals as nw

from foldwise.backends.errors import OperandTypeError
from foldwise.backends.relational import kinds
from foldwise.backends.relational.kinds import BOOLEAN, FLOAT, INTEGER, MISSING, TEXT, Kind, Type
from foldwise.backends.relational.query import Query, Term

_NUMERIC_TYPES = (BOOLEAN, INTEGER, FLOAT)
_CAST_TARGETS = (nw.String, TEXT), (nw.Boolean, BOOLEAN), (nw.Datetime(), kinds.DATETIME)
# The formats that a cast from text accepts. Each engine accepts different additional ones.
_TEXT_PATTERNS = {
    INTEGER: r"[-+]?[0-9]+",
    FLOAT: r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?",
    kinds.DATETIME: r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ]([01][0-9]|2[0-3])(:[0-9]{2}){2}(\.[0-9]{1,6})?)?",
}


def require_kind(term: Term, *allowed: Kind) -> Term:
    """Return `term`, or raise `OperandTypeError` if its type is not in `allowed`."""
    if term.type == MISSING:
        return widen(term, Type(allowed[0]))
    if term.type.kind not in allowed:
        expected = " or ".join(allowed)
        raise OperandTypeError(f"it takes {expected}, not {term.type}; cast the value first.")
    return term


def widen(term: Term, target: Type) -> Term:
    if term.type.kind == target.kind:
        return replace(term, type=target)
    sql = f"CAST({'NULL' if term.type == MISSING else term} AS {target.sql})"
    return Term(sql, target, term.nullable)


def unify(*terms: Term) -> list[Term]:
    """Cast `terms` to their common type."""
    first, *others = dict.fromkeys([t.type for t in terms if t.type != MISSING] or [MISSING])
    for other in others:
        if first in _NUMERIC_TYPES and other in _NUMERIC_TYPES:
            first = max(first, other, key=_NUMERIC_TYPES.index)
        elif not (first.zone and other.zone):
            raise OperandTypeError(f"it mixes {first} with {other}; give both one type.")
    if first.kind == "list":
        raise OperandTypeError("a list is not a valid operand; use the values before collect_set.")
    return [widen(term, first) for term in terms]


def to_number(term: Term) -> Term:
    term = require_kind(term, "float", "integer", "boolean")
    return widen(term, INTEGER) if term.type == BOOLEAN else term


def to_float(term: Term) -> Term:
    return widen(to_number(term), FLOAT)


def cast(query: Query, term: Term, dtype: Any) -> Term:
    target = _convert_dtype(dtype)
    if term.type in (target, MISSING):
        return widen(term, target)
    if target == TEXT:
        return to_text(query, term)
    if term.type == TEXT and target in _TEXT_PATTERNS:
        return _parse(query, term, target)
    if term.type not in _NUMERIC_TYPES or target not in _NUMERIC_TYPES:
        raise OperandTypeError(f"{term.type} cannot be cast to {target}; leave the cast out.")
    if target == BOOLEAN:
        return Term(f"({term} <> 0)", target, term.nullable)
    if term.type == FLOAT:
        return Term(query.render("truncate", term), target, term.nullable)
    return widen(term, target)


def to_text(query: Query, term: Term) -> Term:
    """Cast `term` to text. An integral float has no fraction, as in a column without nulls."""
    term = require_kind(term, "text", "integer", "float", "boolean")
    if term.type != FLOAT:
        return widen(term, TEXT)
    # Outside these bounds the engines use different exponent notations.
    error = query.fail("A float is too large or too small to be written as text; round it first.")
    integral = f"abs({term}) < 9E18 AND {term} % 1 = 0 THEN CAST(CAST({term} AS BIGINT) AS STRING)"
    fractional = f"abs({term}) >= 1E-3 AND abs({term}) < 1E7 THEN CAST({term} AS STRING)"
    sql = f"CASE WHEN {integral} WHEN {fractional} WHEN {term} IS NOT NULL THEN {error} END"
    return Term(sql, TEXT, term.nullable)


def _parse(query: Query, term: Term, target: Type) -> Term:
    is_valid = query.render("matches", term, query.bind(rf"\A(?:{_TEXT_PATTERNS[target]})\z"))
    parsed = widen(term, target).sql
    if target == kinds.DATETIME:
        parsed = query.render("microseconds", query.render("parse_timestamp", term))
    error = query.fail(f"Some text cannot be cast to {target}; replace it or filter it out first.")
    sql = f"CASE WHEN {is_valid} THEN {parsed} WHEN {term} IS NOT NULL THEN {error} END"
    return Term(sql, target, term.nullable)


def _convert_dtype(dtype: Any) -> Type:
    if dtype.is_integer() or dtype.is_float():
        return INTEGER if dtype.is_integer() else FLOAT
    for supported, target in _CAST_TARGETS:
        if dtype == supported:
            return target
    choices = "Int64, Float64, String, Boolean or Datetime"
    raise OperandTypeError(f"there is no cast to {dtype}; use {choices}.")
