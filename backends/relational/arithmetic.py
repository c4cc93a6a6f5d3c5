"""Translation of arithmetic with pandas' semantics. NaN propagates like null, so operands may be NaN."""

from collections.abc import Callable
from functools import partial

from foldwise.backends.relational.conversions import to_float, to_number, unify
from foldwise.backends.relational.kinds import DURATION, FLOAT, INTEGER
from foldwise.backends.relational.query import Query, Term

_INFINITY = "CAST('Infinity' AS DOUBLE)"


def _make_term(sql: str, *operands: Term) -> Term:
    is_float = operands[0].type == FLOAT
    return Term(sql, operands[0].type, is_float or any(t.nullable for t in operands), is_float)


def _apply_operator(operator: str, query: Query, left: Term, right: Term) -> Term:
    if operator != "*" and right.type == DURATION and left.type.kind in ("datetime", "duration"):
        return _make_term(f"({left} {operator} {right})", left, right)
    if operator == "-" and left.type.kind == "datetime":
        left, right = unify(left, right)
        return Term(f"({left} - {right})", DURATION, left.nullable or right.nullable)
    left, right = unify(to_number(left), to_number(right))
    return _make_term(f"({left} {operator} {right})", left, right)


def _divide(query: Query, left: Term, right: Term) -> Term:
    # Adding zero turns -0.0 into 0.0, because Spark ignores the sign of zero.
    left, right = to_float(left), to_float(right)
    return _make_term(query.render("divide", left, f"({right} + 0)"), left)


def translate_modulo(query: Query, left: Term, right: Term) -> Term:
    """Return the remainder with the divisor's sign, as in Python. Both engines use the dividend's."""
    left, right = unify(to_number(left), to_number(right))
    remainder = f"({left} % nullif({right}, 0))"
    sql = f"CASE WHEN sign({remainder}) * sign({right}) < 0 THEN {remainder} + {right} ELSE {remainder} END"
    return Term(sql, left.type, may_be_nan=left.type == FLOAT)


def _floor_divide(query: Query, left: Term, right: Term) -> Term:
    left, right = unify(to_number(left), to_number(right))
    multiple, divisor = f"({left} - {translate_modulo(query, left, right)})", f"nullif({right}, 0)"
    if left.type == INTEGER:
        return Term(query.render("quotient", multiple, divisor), INTEGER)
    return _make_term(query.render("round", f"({multiple} / {divisor})"), left)


def _raise_to_power(query: Query, left: Term, right: Term) -> Term:
    base, exponent = (to_float(query.replace_nan(operand)) for operand in (left, right))
    # Only Java returns NaN for 1 to an infinite power.
    undefined = f"abs({base}) = 1 AND abs({exponent}) = {_INFINITY}"
    return _make_term(f"CASE WHEN {undefined} THEN 1 ELSE power({base}, {exponent}) END", base)


def _apply_numeric(template: str, query: Query, term: Term) -> Term:
    return _make_term(template.format(to_number(term)), to_number(term))


def _apply_float(template: str, query: Query, term: Term) -> Term:
    return _make_term(template.format(to_float(query.replace_nan(term))), to_float(term))


def _take_logarithm(query: Query, term: Term, base: float) -> Term:
    template = f"CASE WHEN {{0}} > 0 THEN ln({{0}}) WHEN {{0}} = 0 THEN -{_INFINITY} END"
    return _divide(query, *map(partial(_apply_float, template, query), (term, query.bind(base))))


def _round_to_integer(function: str, query: Query, term: Term) -> Term:
    """Apply floor or ceil. Spark's return BIGINT, so larger floats, which are integral, bypass them."""
    if (term := to_number(term)).type == INTEGER:
        return term
    rounded = f"CAST({function}({term}) AS DOUBLE)"
    return _make_term(f"CASE WHEN abs({term}) < 1E18 THEN {rounded} ELSE {term} END", term)


def _round(query: Query, term: Term, decimals: int) -> Term:
    """Round half to even, with the same floating-point operations as NumPy."""
    if (term := to_number(term)).type == INTEGER and decimals >= 0:
        return term
    scale = query.bind(10.0 ** abs(decimals))
    scale_operator, unscale_operator = "*/" if decimals >= 0 else "/*"
    rounded = query.render("round", f"({to_float(term)} {scale_operator} {scale})")
    return _make_term(f"({rounded} {unscale_operator} {scale})", to_float(term))


def _swap_operands(rule: Callable[..., Term], query: Query, right: Term, left: Term) -> Term:
    return rule(query, left, right)


_BINARY_RULES: dict[str, Callable[..., Term]] = {
    "add": partial(_apply_operator, "+"),
    "sub": partial(_apply_operator, "-"),
    "mul": partial(_apply_operator, "*"),
    "truediv": _divide,
    "floordiv": _floor_divide,
    "mod": translate_modulo,
    "pow": _raise_to_power,
}
RULES: dict[str, Callable[..., Term]] = {
    **{f"__{name}__": rule for name, rule in _BINARY_RULES.items()},
    **{f"__r{name}__": partial(_swap_operands, rule) for name, rule in _BINARY_RULES.items()},
    "__neg__": partial(_apply_numeric, "(- {0})"),
    "abs": partial(_apply_numeric, "abs({0})"),
    "exp": partial(_apply_float, "exp({0})"),
    "sqrt": partial(_apply_float, "CASE WHEN {0} >= 0 THEN sqrt({0}) END"),
    "log": _take_logarithm,
    "floor": partial(_round_to_integer, "floor"),
    "ceil": partial(_round_to_integer, "ceil"),
    "round": _round,
}
