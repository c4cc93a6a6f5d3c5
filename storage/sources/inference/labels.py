"""Normalization of text values, and their matching with the labels of a fitted model."""

import unicodedata
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc


def normalize_text(values: pa.Array) -> pa.Array:
    """Trim `values` and convert them to NFC, so that a decomposed accent makes no new category."""
    values = pc.utf8_trim_whitespace(values)
    if not pc.string_is_ascii(values).false_count:
        return values
    is_decomposed = pc.match_substring_regex(values, r"[\pM\x{1160}-\x{11FF}]")
    composed = [unicodedata.normalize("NFC", v) for v in values.filter(is_decomposed).to_pylist()]
    return pc.replace_with_mask(values, is_decomposed, pa.array(composed, pa.string()))


def get_padding_width(labels: pa.Array) -> int | None:
    """Return the length to which the integers among `labels` are padded with zeros.

    The result is 0 if none has a leading zero, and None if they differ in length.
    """
    trimmed = pc.utf8_trim_whitespace(labels)
    integers = trimmed.filter(pc.ascii_is_decimal(trimmed))
    if not pc.match_substring_regex(integers, r"^0\d").true_count:
        return 0
    lengths = pc.utf8_length(integers).unique()
    return int(lengths[0].as_py()) if len(lengths) == 1 else None


def match_labels(values: pa.Array, labels: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Replace each value that is not in `labels` by its equivalent label, if any.

    A value is equivalent to a label that differs from it only in surrounding spaces, Unicode form
    or zero padding. Any other value becomes null if it is in `missing`, and is unchanged if not.
    """
    is_label = pc.is_in(values, labels)
    if not is_label.false_count:
        return values
    keys, label_keys = normalize_text(values), normalize_text(labels)
    unmatched = pc.if_else(pc.is_in(keys, pa.array(missing, pa.string())), None, values)
    if width := get_padding_width(label_keys):
        integers = pc.extract_regex(keys, r"^(?P<digits>\d+)(?:\.0)?$").flatten()[0]
        keys = pc.coalesce(pc.utf8_lpad(integers, width, "0"), keys)
    matched = labels.take(pc.index_in(keys, label_keys))
    return pc.if_else(is_label, values, pc.coalesce(matched, unmatched))
