"""The private API of SciPy."""

import numpy as np
from scipy.sparse._sparsetools import csr_todense

from foldwise.backends.columnar.columns import Array


def scatter_add(totals: Array, indices: Array, addends: Array) -> None:
    """Do `np.add.at(totals.ravel(), indices, addends)`, faster and without the GIL.

    `totals` must be contiguous and have the dtype of `addends`. `indices` are not checked.
    """
    indptr = np.array([0, len(addends)], indices.dtype)
    for row in np.atleast_2d(indices):
        csr_todense(1, totals.size, indptr, row, addends, totals)
