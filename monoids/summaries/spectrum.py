"""Square roots and principal axes of a scatter matrix, as precise as a decomposition of the rows."""

import numpy as np
from scipy import linalg

from foldwise.backends.columnar.columns import Array

# Eigenvalues of a correlation matrix below this fraction of the largest are rounding error.
_EIGENVALUE_RTOL = 1e-13


def compute_square_root(scatter: Array) -> Array:
    """Return a matrix `R` with the fewest rows such that `R.T @ R` equals `scatter`.

    Columns are scaled to unit norm first; otherwise the rounding error of a large column would
    exceed the values of a small one.
    """
    norms = np.sqrt(np.maximum(np.diag(scatter), 0))
    inverse = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)
    values, vectors = linalg.eigh(scatter * np.outer(inverse, inverse), driver="evd")
    mask = values > _EIGENVALUE_RTOL * values[-1]
    return np.asarray((vectors[:, mask] * np.sqrt(values[mask])).T * norms)


def compute_principal_axes(scatter: Array) -> tuple[Array, Array]:
    """Return the descending singular values of data with this `scatter`, and the axes as rows."""
    root = compute_square_root(scatter)
    _, values, axes = linalg.svd(np.pad(root, ((0, len(scatter) - len(root)), (0, 0))))
    return values, normalize_signs(axes)


def normalize_signs(axes: Array) -> Array:
    """Make each row's largest entry positive. Near ties go to the first, to ignore rounding."""
    sizes = np.abs(axes)
    largest = (sizes >= sizes.max(axis=1, keepdims=True) * (1 - 1e-9)).argmax(axis=1)
    return np.asarray(axes * np.sign(axes[np.arange(len(axes)), largest])[:, None])
