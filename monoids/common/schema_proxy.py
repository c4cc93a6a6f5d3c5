"""A stand-in for a table, which shows whether a function reads its values."""

from typing import Any


class SchemaProxy:
    """A DataFrame proxy that exposes column names and dtypes, and raises on any other access."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame

    def __getattr__(self, name: str) -> Any:
        if name in ("columns", "dtype", "dtypes", "keys", "name", "ndim"):
            return getattr(self._frame, name)
        if name in ("drop", "filter", "select_dtypes"):
            method = getattr(self._frame, name)
            return lambda *args, **kwargs: SchemaProxy(method(*args, **kwargs))
        if name == "shape":
            return None, *self._frame.shape[1:]
        raise TypeError(name)

    def __getitem__(self, key: Any) -> SchemaProxy:
        if self._frame.ndim == 1:
            raise TypeError(key)
        return SchemaProxy(self._frame[key])

    def __iter__(self) -> Any:
        return iter(self._frame.columns)

    def __eq__(self, other: object) -> bool:
        raise TypeError(other)
