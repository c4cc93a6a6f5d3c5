"""The `Source` interface: one schema, and ordered partitions that can be read repeatedly."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from foldwise.backends.columnar import table
from foldwise.backends.columnar.schema import Schema
from foldwise.backends.columnar.table import Table
from foldwise.storage.hashing.keys import compute_lenient_fingerprint
from foldwise.storage.store.store import StoreNamespace

_MAX_REPR_COLUMNS = 8

type PartitionReader = Callable[[Sequence[Hashable]], Table]


@dataclass(frozen=True, eq=False)
class Partition:
    """A row range whose bounds depend only on the data, never on the budget or the schedule.

    `key` changes whenever the rows or the read settings do. `read` returns the named columns in
    that order; it can be called from any thread, any number of times, without keeping the
    partition. `size` estimates the decoded bytes of all columns, and `buffered_bytes` counts the
    bytes that the partition keeps in memory until its first read. `is_expensive` is True if loading
    a spilled batch is faster than a second read.
    """

    key: str
    read: PartitionReader
    size: int
    buffered_bytes: int = 0
    is_expensive: bool = False
    #: The partition as consecutive pieces, each with a name that adding files does not change.
    pieces: Sequence[tuple[str, PartitionReader]] = ()


class SchemaChangedError(Exception):
    """A partition does not fit the inferred schema. Call `Source.widen_schema` and restart."""


class Source(ABC):
    """A data set that is read in batches. Create one with `read`.

    Attributes
    ----------
    target : hashable, list or None
        The name of the column, or the names of the columns, passed as the y of `(X, y)`.
    form : {"frame", "array"}
        "array" if the features were passed as an array, so that their names are their indices.
    backend : {"pandas", "spark"}
        The default backend of a job that reads this source.

    Examples
    --------
    >>> import pandas as pd
    >>> import foldwise as fw
    >>> source = fw.read(pd.DataFrame({"city": ["Oslo", "Lima"], "price": [1.5, 2.0]}))
    >>> source
    <Source a table of 2 rows (city: str, price: float64)>
    >>> source.schema.dtypes
    {'city': 'str', 'price': 'float64'}
    """

    target: Hashable | list[Hashable] | None = None
    form: Literal["frame", "array"] = "frame"
    backend: Literal["pandas", "spark"] = "pandas"
    #: Whether another machine that sees the same files can read a pickled partition.
    reads_files = False

    def __repr__(self) -> str:
        columns = [f"{name}: {dtype}" for name, dtype in self.schema.dtypes.items()]
        if (hidden_count := len(columns) - _MAX_REPR_COLUMNS) > 1:
            columns[_MAX_REPR_COLUMNS:] = [f"{hidden_count:,} more"]
        return f"<Source {self.name} ({', '.join(columns)})>"

    @property
    @abstractmethod
    def schema(self) -> Schema:
        """The columns: `schema.dtypes` has their types, and `schema.notes` how they were parsed.

        For files, the types are inferred from the first rows and can widen as more are read.
        """

    @property
    @abstractmethod
    def name(self) -> str:
        """A short description for messages, without credentials."""

    @property
    def identity(self) -> str:
        """A key that identifies the data set, so that a job resumes only its own earlier runs."""
        return compute_lenient_fingerprint(self.name, self.head())

    @abstractmethod
    def head(self) -> Table:
        """Return the first rows, at most 1,000, with the dtypes of `schema`."""

    @abstractmethod
    def estimate_rows(self) -> int | None:
        """Return the approximate row count, or None if that requires reading all rows."""

    @abstractmethod
    def iter_partitions(self) -> Iterator[Partition]:
        """Yield the partitions lazily and in order. Each call starts from the first."""

    def attach(self, metadata: StoreNamespace, scratch: StoreNamespace) -> None:  # noqa: B027
        """Bind the source to a job: `metadata` persists across jobs, and `scratch` does not."""

    def set_read_limits(self, worker_count: int, memory_limit: int) -> None:  # noqa: B027
        """Set the number of reader threads, and the `memory_limit` in bytes of an open file."""

    def infer_full_schema(self) -> None:  # noqa: B027
        """Make `schema` fit every row, so that no read raises SchemaChangedError again."""

    def discover_columns(self) -> bool:
        """Read all rows if later ones can add columns to `schema`, and return whether they did."""
        return False

    def require_columns(self, names: Sequence[Hashable], role: str) -> None:
        """Raise DataError unless all of `names` are columns, in the sample or after it."""
        if any(name not in self.schema.dtypes for name in names):
            self.discover_columns()
        self.schema.require_columns(names, role)

    def describe_files(self) -> list[dict[str, Any]]:
        """Return the URL, size and fingerprint of each file that the last job read, if any."""
        return []

    def widen_schema(self, worker_count: int) -> None:
        """Make `schema` fit the rows that raised SchemaChangedError, on `worker_count` threads."""
        self.infer_full_schema()

    def recipe(self) -> dict[str, Any]:
        """Return how the columns were read, so that new data can be read the same way.

        Returns
        -------
        dict
            A JSON-compatible description, for the `like` parameter of `read`.

        Examples
        --------
        >>> import pandas as pd
        >>> import foldwise as fw
        >>> recipe = fw.read(pd.DataFrame({"store": ["12", "B7"]})).recipe()
        >>> fw.read(pd.DataFrame({"store": [12]}), like=recipe).schema.dtypes
        {'store': 'str'}
        """
        return {}

    def with_recipe(self, recipe: Mapping[str, Any]) -> Source:
        """Return a source of the same data that follows `recipe`, if this source supports it."""
        return self

    def to_pandas(self) -> pd.DataFrame:
        """Load the whole data set into memory.

        Returns
        -------
        pandas.DataFrame
            The table on which scikit-learn gives the same result as a job on this source.

        Examples
        --------
        >>> import pandas as pd
        >>> import foldwise as fw
        >>> fw.read([pd.DataFrame({"x": [1]}), pd.DataFrame({"x": [2.5]})]).to_pandas()
             x
        0  1.0
        1  2.5
        """
        try:
            parts = [part.read(tuple(self.schema.dtypes)) for part in self.iter_partitions()]
        except SchemaChangedError:
            self.infer_full_schema()
            return self.to_pandas()
        frame = table.concatenate(parts or [self.head()]).to_pandas()
        return frame.set_index(list(names)) if (names := self.schema.index_names) else frame
