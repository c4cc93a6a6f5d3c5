"""Maximization of concave functions of one variable, in one pass per Newton step."""

from collections.abc import Callable

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.requests import FitGenerator

# Newton's method converges quadratically, so the error after such a step is about its square.
_LAST_STEP = 1e-4
_MAX_STEPS = 100


def maximize_concave(
    differentiate: Callable[[Array], FitGenerator[tuple[Array, Array]]],
    start: Array,
    bounds: tuple[Array, Array],
    scale: Array,
) -> FitGenerator[Array]:
    """Return the maximum of each function within `bounds`, to about 1e-8 of its `scale`.

    `differentiate` gives the first and second derivative of each function at its point.
    """
    point = np.clip(start, *bounds)
    low, high = np.full_like(point, -np.inf), np.full_like(point, np.inf)
    for _ in range(_MAX_STEPS):
        slope, curvature = yield from differentiate(point)
        low, high = np.where(slope > 0, point, low), np.where(slope < 0, point, high)
        with np.errstate(all="ignore"):
            step = np.nan_to_num(slope / np.maximum(-curvature, 0))
            trial = np.clip(point + step, *bounds)
            is_last = np.abs(trial - point) <= _LAST_STEP * scale
            # A step that leaves the interval known to hold the maximum is replaced by bisection.
            point = np.where(is_last | ((low < trial) & (trial < high)), trial, (low + high) / 2)
        if (is_last | (high - low <= _LAST_STEP**2 * scale)).all():
            break
    return point
