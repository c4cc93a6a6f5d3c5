"""Removal of the rows whose target is missing."""

from dataclasses import replace

import numpy as np
import pandas as pd

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Column
from foldwise.backends.columnar.table import Table


def drop_unlabeled_rows(batch: Batch) -> Batch:
    """Return the rows of `batch` that have a value in every target column."""
    if not isinstance(batch.y, Table):
        return batch
    missing_mask = np.any([columns.get_missing_mask(column) for column in batch.y.columns], axis=0)
    if missing_mask.any():
        batch = batch.take(np.flatnonzero(~missing_mask))
    assert isinstance(batch.y, Table)
    return replace(batch, y=replace(batch.y, columns=tuple(map(_narrow_booleans, batch.y.columns))))


def _narrow_booleans(column: Column) -> Column:
    """Convert booleans that are stored in a nullable dtype, which scikit-learn rejects as labels."""
    if not isinstance(column, pd.Series) or column.dtype == "category":
        return column
    # An empty object column must not turn the other batches into objects when they are joined.
    is_boolean = pd.api.types.infer_dtype(column) in ("boolean", "empty")
    return column.to_numpy(bool) if is_boolean else column
