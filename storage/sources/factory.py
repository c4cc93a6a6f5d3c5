"""`read`, which chooses the `Source` class for the user's data."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from foldwise.backends.errors import DataError
from foldwise.backends.runtime.signatures import expose_options
from foldwise.backends.spark import is_spark_frame
from foldwise.storage.sources.files import FileSource
from foldwise.storage.sources.frames import FrameSource, is_table
from foldwise.storage.sources.inference.column_spec import ReadConfig
from foldwise.storage.sources.options import ReadKeywords, ReadOptions
from foldwise.storage.sources.source import Source
from foldwise.storage.sources.stream import StreamSource
lazy from foldwise.storage.sources.spark import SparkSource


@expose_options(ReadOptions)
def read(
    data: Any, *, like: Mapping[str, Any] | None = None, **options: Unpack[ReadKeywords]
) -> Source:
    """Open a data set without loading it into memory.

    An option that is None is detected from the data.

    Parameters
    ----------
    data : path, list of paths, table, iterable of tables, Spark DataFrame or Source
        A path can be a file, a directory, a glob or an fsspec URL. A table is a pandas DataFrame,
        an Arrow table, a two-dimensional array or an `(X, y)` tuple.
    like : dict, optional
        The result of another source's `recipe()`. The columns get the types that they had there.
    $options

    Returns
    -------
    Source
        The data set, which every job accepts in place of a path.

    Raises
    ------
    DataError
        If an option is invalid, there is no data file, or the first rows cannot be parsed.

    Examples
    --------
    >>> from pathlib import Path
    >>> import foldwise as fw
    >>> _ = Path("sales.csv").write_text("store;amount\\n007;1,25\\n012;3,05\\n")
    >>> fw.read("sales.csv").schema.dtypes
    {'store': 'str', 'amount': 'float64'}
    >>> fw.read("sales.csv", dtypes={"amount": "float32"}).schema.dtypes
    {'store': 'str', 'amount': 'float32'}
    """
    read_options = ReadOptions.from_mapping(options)
    if isinstance(data, Source):
        if names := list(read_options.to_dict()):
            raise DataError(f"data is already open; pass {names} to the read() that opened it.")
        return data.with_recipe(like) if like else data
    config = ReadConfig.from_recipe(read_options, like or {})
    if is_spark_frame(data):
        return SparkSource(data, config)
    paths = data if isinstance(data, list | tuple) else [data]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        return FileSource([os.fspath(path) for path in paths], config)
    if is_table(data):
        return FrameSource(data, config)
    if isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        return StreamSource(data, config)
    raise DataError(
        f"Cannot read a {type(data).__name__}; data must be a path, a URL, a table, (X, y), "
        "or an iterable of tables."
    )
