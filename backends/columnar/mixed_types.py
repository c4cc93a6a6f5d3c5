"""Dictionary values that mix numbers and strings, for which Arrow has no type.

Each value is encoded as JSON, so that Arrow can unify and store them like other values.
"""

import json
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from foldwise.backends.errors import DataError

# Arrow never infers this type from Python objects, so it identifies mixed values.
_MIXED_TYPE = pa.large_binary()


def is_mixed(values: pa.Array) -> bool:
    return bool(values.type == _MIXED_TYPE)


def can_encode(values: Iterable[Any]) -> bool:
    return all(isinstance(_normalize_number(value), str | int | float) for value in values)


def make_mixed_type_error(values: Iterable[Any], name: Hashable = None) -> DataError:
    type_names = " and ".join(sorted({type(value).__name__ for value in values}))
    subject = "A column" if name is None else f"Column {name!r}"
    return DataError(f"{subject} mixes {type_names} values; give it one type.")


def encode(values: Iterable[Any]) -> pa.Array:
    return pa.array([json.dumps(_normalize_number(value)) for value in values], _MIXED_TYPE)


def decode(values: pa.Array) -> NDArray[Any]:
    """Convert dictionary values of any type, mixed or not, to NumPy."""
    if is_mixed(values):
        return np.array(list(map(json.loads, values.to_pylist())), object)
    return np.asarray(values.to_numpy(zero_copy_only=False))


def _normalize_number(value: Any) -> Any:
    """Convert equal numbers, such as 1 and 1.0, to the same Python value."""
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value
