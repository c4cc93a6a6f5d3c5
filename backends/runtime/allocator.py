"""Controls when the memory allocators reuse freed pages, and when they release them."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa

from foldwise.backends.runtime.process_settings import ReferenceCounted

_FULL_GC_THRESHOLD = 500
# The range of sizes from which glibc maps a block on its own, and the `mallopt` parameters.
_MIN_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD = 128 << 10, 32 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def raise_mmap_threshold() -> None:
    """Make glibc reuse freed arrays, since new pages cost more than the arithmetic on them.

    glibc raises its thresholds to the size of the largest freed block, so this frees a large one.
    """
    np.empty(_MAX_MMAP_THRESHOLD - _MIN_MMAP_THRESHOLD, np.uint8)  # a larger one is ignored


def lower_mmap_threshold(scale: float) -> None:
    """Make glibc retain a freed array only if it would for `scale` times the rows.

    Otherwise a sample's peak includes freed arrays that the fit on all rows returns to the system.
    An array may grow with the square of `scale`. This cannot be undone: call it in a child process.
    """
    threshold = max(int(_MAX_MMAP_THRESHOLD / scale**2), _MIN_MMAP_THRESHOLD)
    with suppress(AttributeError):  # only glibc has mallopt
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, threshold)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2 * threshold)


@ReferenceCounted
@contextmanager
def reduce_gc_frequency() -> Iterator[None]:
    """Run full garbage collections less often.

    With scikit-learn imported, one takes 0.1 s, and every wide batch would trigger it.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _FULL_GC_THRESHOLD))
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def release_free_memory() -> None:
    """Return free pages to the operating system."""
    pa.default_memory_pool().release_unused()
    with suppress(AttributeError):  # only glibc has or needs malloc_trim
        ctypes.CDLL(None).malloc_trim(0)
