"""Lossless packing of numeric arrays into smaller types, which shrinks most spills."""

from typing import NamedTuple

import numpy as np

from foldwise.backends.columnar.columns import Array

_MIN_LENGTH = 1024
_SAMPLE_SIZE = 64
_SCALES = 10.0 ** np.arange(8)


class PackedDecimals(NamedTuple):
    """Floats stored as `integers / scale`, except for `outliers`, such as NaN, at `outlier_indices`."""

    integers: Array
    scale: float
    outlier_indices: Array
    outliers: Array

    def to_floats(self) -> Array:
        values = self.integers / self.scale
        values[self.outlier_indices] = self.outliers
        return values


def downcast_integers(values: Array) -> Array:
    """Cast a long signed integer array to the smallest dtype that holds its values."""
    if values.dtype.kind != "i" or len(values) < _MIN_LENGTH:
        return values
    bound = max(-int(values.min()), int(values.max()) + 1)
    return values.astype(np.min_scalar_type(-bound), copy=False)


def pack_decimals(values: Array) -> PackedDecimals | None:
    """Pack a float64 column with few decimal digits, as is common in text files, or return None."""
    if values.dtype != np.float64 or values.ndim != 1 or len(values) < _MIN_LENGTH:
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        sample = values[:: len(values) // _SAMPLE_SIZE, None]
        is_exact = ((np.rint(sample * _SCALES) / _SCALES == sample) | np.isnan(sample)).all(axis=0)
        if not is_exact.any():
            return None
        scale = float(_SCALES[is_exact.argmax()])
        buffer = values * scale
        integers = np.rint(buffer, out=buffer).astype(np.int32)
    np.divide(integers, scale, out=buffer)
    outlier_indices = np.flatnonzero(buffer.view(np.int64) != values.view(np.int64))
    if len(outlier_indices) > len(values) // 3:
        return None
    integers[outlier_indices] = 0
    return PackedDecimals(integers, scale, outlier_indices, values[outlier_indices])
