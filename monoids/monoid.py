"""The monoid base class, `combine`, and the fixed tree in which batch summaries are combined."""

import dataclasses
import threading
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, Self, dataclass_transform

from scipy import sparse

from foldwise.backends.columnar import features
from foldwise.storage.serialization.codec import register_dataclass


@dataclass_transform(frozen_default=True, eq_default=False)
class Monoid:
    """Base class of summaries that can be combined.

    Each subclass becomes a frozen dataclass, whose fields are numbers and arrays, and must define
    `combine`. The identity element, which summarizes zero rows, is None. A tuple of monoids is also
    a monoid.

    Examples
    --------
    >>> import foldwise as fw
    >>> class RowCount(fw.Monoid):
    ...     value: int
    ...
    ...     def combine(self, other):
    ...         return RowCount(self.value + other.value)
    >>> RowCount(2).combine(RowCount(3))
    RowCount(value=5)
    """

    def __init_subclass__(cls) -> None:
        register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))

    def combine(self, other: Self) -> Self:
        """Combine two summaries without modifying either.

        The operation must be associative. It need not be commutative.

        Parameters
        ----------
        other : Monoid
            The summary of the rows that follow this summary's rows.

        Returns
        -------
        Monoid
            The summary of both sets of rows.
        """
        raise NotImplementedError


def combine(left: Any, right: Any) -> Any:
    """Combine two summaries, each of which may be None, a `Monoid` or a tuple of summaries."""
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, tuple):
        return tuple(combine(*pair) for pair in zip(left, right, strict=True))
    return left.combine(right)


def combine_all(summaries: Iterable[Any]) -> Any:
    return reduce(combine, summaries, None)


def get_summary_size(summary: Any) -> int:
    """Return the total size in bytes of the arrays in `summary`."""
    if isinstance(summary, tuple | list):
        return sum(map(get_summary_size, summary))
    if isinstance(summary, Monoid):
        return sum(map(get_summary_size, vars(summary).values()))
    is_sparse = sparse.issparse(summary)
    return features.count_bytes(summary) if is_sparse else getattr(summary, "nbytes", 0)


class ReductionTree:
    """Combines one summary per batch in a fixed binary tree over the batch index.

    Floating-point addition is not associative, so combining in order of arrival would make the
    result depend on thread timing. `spill` receives each summary whose sibling is pending, and
    returns a function that loads it. `merge` replaces `combine`, for example to reserve memory
    first.
    """

    def __init__(
        self,
        spill: Callable[[Any], Callable[[], Any]] = lambda value: lambda: value,
        merge: Callable[[Any, Any], Any] = combine,
    ):
        self._spill, self._merge = spill, merge
        self._pending: dict[tuple[int, int], Callable[[], Any]] = {}
        self._lock = threading.Lock()

    def add(self, index: int, summary: Any) -> None:
        level = 0
        while True:
            with self._lock:
                sibling = self._pending.pop((level, index ^ 1), None)
                if sibling is None:
                    self._pending[level, index] = self._spill(summary)
                    return
            summary = self._merge(*((sibling(), summary) if index & 1 else (summary, sibling())))
            level, index = level + 1, index >> 1

    def pop_total(self) -> Any:
        """Return the summary of all batches and empty the tree."""
        order = sorted(self._pending, key=lambda node: node[1] << node[0])
        return reduce(self._merge, (self._pending.pop(node)() for node in order), None)
