"""Parsing of numbers with decimal commas, thousands separators, currency symbols and units."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from foldwise.backends.columnar.columns import Array
from foldwise.storage.sources.masks import allocate_mask

POINT, COMMA = "decimal point", "decimal comma"
# Formats of a column with no decimal mark so far. The first accepts a point, the second no mark.
DEFAULT_FORMAT, DIGITS = "", "digits"
# A decimal comma that is known only from training, so that 1.125 must not be taken for 1125.
UNGROUPED_COMMA = "ungrouped decimal comma"
MARKS = {".": POINT, ",": COMMA}
# By format, a pattern for the values that it cannot parse unambiguously.
AMBIGUOUS_MARKS = {DEFAULT_FORMAT: ",", DIGITS: "[,.]", UNGROUPED_COMMA: r"\.[^,]*$"}
EXACT_INTEGER_LIMIT = 2**53  # float64 holds every integer below this
# Programs write 1e+05 or 1.0E5. Without a sign or a decimal mark, 1E5 may be a code.
BARE_EXPONENT = r"^\d+[eE]\d+$"
# 1,10 may be a list of two integers, unlike 1,05 or -1,5.
INTEGER_PAIR = r"^(?:\d+,(?:0|[1-9]\d*)|0\d+,\d+)$"

_SPACE = " \u00a0\u202f\u2009"
_GROUPING = _SPACE + "'\u2019"
_FORMATTED_NUMBER = (
    rf"^(?P<open>\(?)(?P<sign>[-+]?)(?:(?P<before>\p{{Sc}})[{_SPACE}]?)?(?P<inner>-?)"
    rf"(?P<digits>[.,]?\d(?:[\d.,{_GROUPING}]*\d)?\.?(?:[eE][-+]?\d+)?|(?i:inf|infinity))"
    rf"(?P<after>[{_SPACE}]?[%\p{{Sc}}]|[{_SPACE}][A-Za-zµ°][A-Za-z/²³]{{0,5}})?"
    r"(?P<minus>-?)(?P<close>\)?)$"
)


def _build_pattern(mark: str, other: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{other}{_GROUPING}]\d{{3}})+"
    lakhs = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if other == "," else ""
    fixed = rf"(?:\d+|{grouped}{lakhs})(?:[{mark}]\d*)?|[{mark}]\d+"
    return rf"^(?:(?:{fixed})(?:[eE][-+]?\d+)?|(?i:inf|infinity))$"


PATTERNS = {POINT: _build_pattern(".", ","), COMMA: _build_pattern(",", ".")}


class NumberParts:
    """The components of formatted numbers. `digits` and `units` are null for other values."""

    def __init__(self, values: pa.Array) -> None:
        parts = pc.extract_regex(pc.replace_substring(values, "\u2212", "-"), _FORMATTED_NUMBER)
        opening, sign, before, inner, digits, after, minus, closing = parts.flatten()
        signs = pc.binary_join_element_wise(opening, sign, inner, minus, closing, "")
        is_valid = pc.is_in(signs, pa.array(["", "+", "-", "()"]))
        units = pc.utf8_trim(pc.binary_join_element_wise(before, after, ""), _SPACE)
        self.digits, self.units = (pc.if_else(is_valid, part, None) for part in (digits, units))
        self.is_negative = pc.is_in(signs, pa.array(["-", "()"]))

    def normalize(self, value_format: str) -> pa.Array:
        """Return the numbers in Arrow's syntax, or null where they do not match `value_format`."""
        is_match = pc.match_substring_regex(self.digits, PATTERNS[value_format])
        grouping = _GROUPING + ("," if value_format == POINT else ".")
        digits = pc.if_else(is_match, self.digits, None)
        ungrouped = pc.replace_substring_regex(digits, f"[{grouping}]", "")
        sign = pc.if_else(self.is_negative, "-", "")
        return pc.binary_join_element_wise(sign, pc.replace_substring(ungrouped, ",", "."), "")


def try_cast(values: pa.Array, arrow_type: pa.DataType) -> pa.Array | None:
    """Cast `values` to `arrow_type`, or return None if any value fails."""
    try:
        values[:8].cast(arrow_type)  # a failing cast is slow, and most fail at once
        return values.cast(arrow_type)
    except pa.ArrowInvalid:
        return None


def has_bare_exponent(text: bytes) -> bool:
    """Return whether `text` has an E between two digits, as in the code 1E5."""
    if len(text) < 3 or (b"e" not in text and b"E" not in text):
        return False
    codes = np.frombuffer(text, np.uint8)
    matches, mask = allocate_mask(len(codes) - 2), allocate_mask(len(codes) - 2)
    scratch = allocate_mask(len(codes) - 2).view(np.uint8)
    lowercase: Array = np.bitwise_or(codes[1:-1], 32, out=scratch)
    np.equal(lowercase, ord("e"), out=matches)
    for neighbors in (codes[:-2], codes[2:]):
        digit_values: Array = np.subtract(neighbors, ord("0"), out=scratch)
        matches &= np.less(digit_values, 10, out=mask)
        if not matches.any():
            return False
    return True
