"""Grouping of short columns into one stored part, which amortizes the overhead per part."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np

_MAX_ROWS = 4096
_GROUP_ELEMENTS = 1 << 16


def group_columns(parts: Mapping[str, Any]) -> tuple[dict[str, Any], list[list[str]]]:
    """Return `parts` with each group stored under its first member's name, and the groups."""
    names_by_layout: defaultdict[tuple[Any, int], list[str]] = defaultdict(list)
    result = {}
    for name, part in parts.items():
        is_column = type(part) is np.ndarray and part.ndim == 1 and part.dtype.kind in "biuf"
        if is_column and 0 < len(part) < _MAX_ROWS:
            names_by_layout[part.dtype, len(part)].append(name)
        else:
            result[name] = part
    groups: list[list[str]] = []
    for (_, row_count), names in names_by_layout.items():
        groups += map(list, batched(names, _GROUP_ELEMENTS // row_count, strict=False))
    return result | {g[0]: np.concatenate([parts[name] for name in g]) for g in groups}, groups


def split_groups(parts: dict[str, Any], groups: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Split each of `groups` that is in `parts` into its columns, in place."""
    for names in groups:
        if names[0] in parts:
            parts.update(zip(names, parts[names[0]].reshape(len(names), -1), strict=True))
    return parts
