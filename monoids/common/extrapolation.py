"""Extrapolation of sizes that were measured on samples, each twice as large as the one before."""

import math
from collections.abc import Sequence

# A difference of resident sizes below this many bytes may be noise.
_NOISE_BYTES = 4_000_000
# Below this many bytes per pair of rows, curvature is not that of a square matrix.
_MIN_BYTES_PER_PAIR = 1


def extrapolate_peak(sizes: Sequence[int], sample_rows: int, row_count: int) -> int:
    """Continue the peak bytes at 1/4, 1/2 and all of `sample_rows` to `row_count` rows.

    The growth is linear, or quadratic if the curvature is significant. Without a size for 1/4, it
    is linear, and only the part of it that exceeds the noise counts.
    """
    scale = row_count / sample_rows
    if len(sizes) < 3:
        return extrapolate_linearly([sizes[0] + _NOISE_BYTES, sizes[-1]], scale)
    quarter, half, full = sizes
    growth = full - half
    # A parabola grows at least a quarter as much in the previous doubling, so less is noise.
    curvature = (2 * growth - max(4 * (half - quarter), growth)) * 4 / 3
    slope = max(full - quarter, 0) * 4 / 3
    if curvature > max(_MIN_BYTES_PER_PAIR * sample_rows**2, 2 * _NOISE_BYTES):
        slope = 2 * growth + curvature * (scale - 0.5)
    elif growth < _NOISE_BYTES:
        slope = min(slope, 2 * max(growth, 0))
    return int(full + slope * (scale - 1))


def extrapolate_linearly(sizes: Sequence[int], scale: float) -> int:
    """Continue the bytes at half and all of a sample, the last two `sizes`, to `scale` times it.

    A single size stays constant.
    """
    half, full = sizes[-2:][0], sizes[-1]
    return int(full + 2 * max(full - half, 0) * (scale - 1))


def extrapolate_saturating(sizes: Sequence[int], scale: float) -> int:
    """Continue the bytes at 1/4, 1/2 and all of a sample to `scale` times its rows.

    As in a count of distinct values, the bytes that a row adds decay exponentially.
    """
    quarter, half, full = sizes
    early_slope, late_slope = 4 * (half - quarter), 2 * (full - half)
    if min(early_slope, late_slope) <= 0:
        return full
    remaining = scale - 1
    # The slopes are those at 3/8 and 3/4 of the sample.
    if (decay := math.log(early_slope / late_slope) * 8 / 3) > 0:
        remaining = math.exp(-decay / 4) * -math.expm1(-decay * remaining) / decay
    return int(full + late_slope * remaining)
