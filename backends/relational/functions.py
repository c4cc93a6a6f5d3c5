"""Translation of comparisons, conditionals and string functions. Operands have null in place of NaN."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from foldwise.backends.errors import FoldwiseError
from foldwise.backends.relational.conversions import cast, require_kind, to_text, unify
from foldwise.backends.relational.kinds import BOOLEAN, INTEGER, MISSING, TEXT, Type
from foldwise.backends.relational.query import Query, Term

# 52 bits, which float64 represents exactly. A column with missing values is converted to float64.
_HASH_DIGITS = 13


def _make_term(sql: str, result_type: Type, *operands: Term) -> Term:
    return Term(sql, result_type, any(operand.nullable for operand in operands))


def compare(operator: str, query: Query, left: Term, right: Term) -> Term:
    left, right = unify(left, right)
    return _make_term(f"({left} {operator} {right})", BOOLEAN, left, right)


def combine_conditions(
    operator: str, query: Query, *terms: Term, ignore_nulls: bool = False
) -> Term:
    parts = [require_kind(term, "boolean") for term in terms]
    if ignore_nulls:
        parts = [_coalesce(query, part, query.bind(operator == "AND")) for part in parts]
    return _make_term(f"({f' {operator} '.join(map(str, parts))})", BOOLEAN, *parts)


def _negate(query: Query, term: Term) -> Term:
    return _make_term(f"(NOT {require_kind(term, 'boolean')})", BOOLEAN, term)


def _is_missing(query: Query, term: Term) -> Term:
    return _make_term(f"({term} IS NULL)", BOOLEAN)


def _is_between(query: Query, term: Term, lower: Term, upper: Term, closed: str) -> Term:
    above = compare(">=" if closed in ("both", "left") else ">", query, term, lower)
    below = compare("<=" if closed in ("both", "right") else "<", query, term, upper)
    return combine_conditions("AND", query, above, below)


def _is_in(query: Query, term: Term, other: Sequence[Any]) -> Term:
    term, *values = unify(term, *(item for item in map(query.bind, other) if item.type != MISSING))
    sql = f"({term} IN ({', '.join(map(str, values))}))" if values else f"({term} <> {term})"
    return _make_term(sql, BOOLEAN, term)


def _choose(query: Query, condition: Term, result: Term, other: Term | None = None) -> Term:
    result, other = unify(result, other or query.bind(None))
    sql = f"CASE WHEN {require_kind(condition, 'boolean')} THEN {result} ELSE {other} END"
    return _make_term(sql, result.type, result, other)


def _coalesce(query: Query, *terms: Term) -> Term:
    parts = unify(*terms)
    sql = f"coalesce({', '.join(map(str, parts))})"
    return Term(sql, parts[0].type, all(part.nullable for part in parts))


def _fill(query: Query, term: Term, *value: Term, strategy: str | None, **_: Any) -> Term:
    if strategy:
        raise FoldwiseError(f"{strategy=} reads other rows; pass a value, or use SimpleImputer.")
    return _coalesce(query, term, *value)


def _clip_one_side(operator: str, query: Query, term: Term, bound: Term) -> Term:
    result = _choose(query, compare(operator, query, term, bound), bound, term)
    return replace(result, nullable=term.nullable)


def _clip(query: Query, term: Term, lower: Term, upper: Term) -> Term:
    return _clip_one_side("<", query, _clip_one_side(">", query, term, upper), lower)


def _replace(query: Query, term: Term, *default: Term, return_dtype: Any, **options: Any) -> Term:
    term, *keys = unify(term, *map(query.bind, options["old"]))
    other, *values = unify(*(default or [query.bind(None)]), *map(query.bind, options["new"]))
    cases = [
        f"WHEN {term} {'IS NULL' if key.nullable else f'= {key}'} THEN {value}"
        for key, value in zip(keys, values, strict=True)
    ]
    if not default:
        failure = query.fail("replace_strict met a value that it does not list; give it a default.")
        cases.append(f"WHEN {term} IS NOT NULL THEN {failure}")
    sql = f"CASE {' '.join(cases)} ELSE {other} END" if cases else other.sql
    result = _make_term(sql, other.type, *(default or [term]), *values)
    return cast(query, result, return_dtype) if return_dtype else result


def _hash(query: Query, term: Term) -> Term:
    digits = f"substring(md5({to_text(query, term)}), 1, {_HASH_DIGITS})"
    return _make_term(query.render("from_hex", digits), INTEGER, term)


def _match_affix(function: str, query: Query, term: Term, affix: Term) -> Term:
    sql = query.render(function, require_kind(term, "text"), require_kind(affix, "text"))
    return _make_term(sql, BOOLEAN, term, affix)


def _match_substring(query: Query, term: Term, substring: Term, literal: bool) -> Term:
    if not literal:
        raise FoldwiseError("the engines read patterns differently; pass literal=True.")
    sql = f"contains({require_kind(term, 'text')}, {require_kind(substring, 'text')})"
    return _make_term(sql, BOOLEAN, term, substring)


def _count_characters(query: Query, term: Term) -> Term:
    return _make_term(f"CAST(length({require_kind(term, 'text')}) AS BIGINT)", INTEGER, term)


def _concatenate(query: Query, *terms: Term, separator: str, ignore_nulls: bool) -> Term:
    parts, separator_term = [to_text(query, term).sql for term in terms], query.bind(separator)
    if ignore_nulls:
        return _make_term(f"concat_ws({separator_term}, {', '.join(parts)})", TEXT)
    return _make_term(f"({f' || {separator_term} || '.join(parts)})", TEXT, *terms)


_COMPARISONS = {"eq": "=", "ne": "<>", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
RULES: dict[str, Callable[..., Term]] = {
    **{f"__{name}__": partial(compare, operator) for name, operator in _COMPARISONS.items()},
    **dict.fromkeys(("__and__", "all_horizontal"), partial(combine_conditions, "AND")),
    **dict.fromkeys(("__or__", "any_horizontal"), partial(combine_conditions, "OR")),
    **dict.fromkeys(("is_null", "is_nan"), _is_missing),
    "__invert__": _negate,
    "alias": lambda query, term, name: term,
    "is_between": _is_between,
    "is_in": _is_in,
    "when_then": _choose,
    "coalesce": _coalesce,
    "fill_null": _fill,
    "fill_nan": lambda query, term, value: _coalesce(query, term, query.bind(value)),
    "clip": _clip,
    "clip_lower": partial(_clip_one_side, "<"),
    "clip_upper": partial(_clip_one_side, ">"),
    "replace_strict": _replace,
    "cast": cast,
    "hash": _hash,
    "str.starts_with": partial(_match_affix, "starts_with"),
    "str.ends_with": partial(_match_affix, "ends_with"),
    "str.contains": _match_substring,
    "str.len_chars": _count_characters,
    "concat_str": _concatenate,
}
