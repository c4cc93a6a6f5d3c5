"""Allocation of the temporary boolean masks of byte scans."""

import numpy as np
import pyarrow as pa

from foldwise.backends.columnar.columns import Array


def allocate_mask(length: int) -> Array:
    """Return an uninitialized boolean array of `length` elements from Arrow's memory pool.

    NumPy would map new pages, and their page faults cost more than filling the array.
    """
    return np.frombuffer(pa.allocate_buffer(length), bool)
