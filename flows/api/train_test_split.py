"""`train_test_split`, which divides a data set without reading it."""

import secrets
from collections.abc import Hashable
from numbers import Integral, Real
from typing import Any

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.relational.leakage import copy_preparation
from foldwise.storage.sources import read
from foldwise.storage.sources.source import Source
from foldwise.storage.sources.split import HashedSplit, OrderedSplit, SplitSource
from foldwise.storage.sources.stream import StreamSource
lazy from foldwise.storage.sources.spark import SparkSource


@document_job
def train_test_split(
    data: Any,
    *,
    test_size: float = 0.25,
    random_state: int | None = 0,
    groups: Hashable | None = None,
    shuffle: bool = True,
) -> tuple[Source, Source]:
    """Divide `data` into training rows and test rows, without copying it.

    With `shuffle`, each row is assigned by a hash of its file's name and its position there, so it
    keeps its side when files are added. Both sides keep the order of the data.

    Parameters
    ----------
    $data
    test_size : float or int, default=0.25
        The expected fraction of test rows, or of test groups. Without `shuffle` it is exact, and
        may be a number of rows.
    random_state : int or None, default=0
        Seed of the hash. None draws one.
    groups : str or int, default=None
        Name of a column. Rows that are equal in it are on the same side.
    shuffle : bool, default=True
        If False, the test rows are the last ones, and the first job counts the rows.

    Returns
    -------
    train, test : Source
        The two sides, which every job accepts as its data.

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> train, test = fw.train_test_split(pd.DataFrame({"x": range(8)}), shuffle=False)
    >>> test.to_pandas()["x"].tolist()
    [6, 7]
    """
    source = read(data)
    if isinstance(source, StreamSource):
        raise FoldwiseError(
            "An iterable serves only one job, so it cannot be split; write it to files."
        )
    split = _create_split(test_size, random_state, groups, shuffle)
    source.require_columns([] if groups is None else [groups], "group column")
    if source.backend != "spark":
        return SplitSource(source, split, is_test=False), SplitSource(source, split, is_test=True)
    assert isinstance(source, SparkSource)
    if isinstance(split, OrderedSplit):
        raise FoldwiseError(
            "shuffle=False needs a fixed order of the rows, which a Spark DataFrame lacks. Filter "
            "it by a column such as a date, or split its files."
        )
    train, test = source.split(split.fraction, split.seed, groups)
    return copy_preparation(source, train), copy_preparation(source, test)


def _create_split(
    test_size: float, seed: int | None, groups: Hashable | None, shuffle: bool
) -> HashedSplit | OrderedSplit:
    is_count = isinstance(test_size, Integral) and not shuffle
    if not (isinstance(test_size, Real) and test_size > 0 and (is_count or test_size < 1)):
        raise FoldwiseError(
            f"test_size= takes a fraction above 0 and below 1, or with shuffle=False a number of "
            f"rows, got {test_size!r}."
        )
    if not isinstance(seed, Integral | None):
        raise FoldwiseError(f"random_state= takes an integer or None, got {type(seed).__name__}.")
    if shuffle:
        return HashedSplit(
            float(test_size), secrets.randbits(31) if seed is None else int(seed), groups
        )
    if groups is not None:
        raise FoldwiseError(f"groups={groups!r} requires shuffle=True.")
    return OrderedSplit(int(test_size) if is_count else float(test_size))
