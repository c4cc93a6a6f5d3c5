"""Serialization of values between the driver and the executors."""

import io
import os
import pickle
import pkgutil
import sys
import types
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any

import sklearn
from pyspark import cloudpickle

from foldwise.backends.errors import ClusterError, FoldwiseError

# Cache keys include the driver's versions of these, so the executors must have the same.
_LIBRARIES = ("foldwise", "numpy", "pandas", "pyarrow", "scikit-learn", "scipy")


class SerializedPayload:
    """A pickled value with the driver's configuration. Each Python worker unpickles it once."""

    def __init__(self, value: Any, preamble: Any) -> None:
        try:
            self._pickled: bytes = cloudpickle.dumps((preamble, value))  # type: ignore[no-untyped-call]
        except (pickle.PicklingError, TypeError) as error:
            raise FoldwiseError(
                f"The pipeline or its scorer cannot be sent to Spark's executors ({error}); "
                'remove that object, or use backend="pandas".'
            ) from error
        self.sklearn_config: dict[str, Any] = sklearn.get_config()
        self._driver_versions = _get_library_versions()
        prefixes = (sys.prefix, sys.base_prefix)
        self._paths = [os.path.abspath(path) for path in sys.path if not path.startswith(prefixes)]

    @cached_property
    def value(self) -> Any:
        for name, executor_version in _get_library_versions().items():
            if executor_version != (driver_version := self._driver_versions[name]):
                raise ClusterError(
                    f"An executor has {name} {executor_version} and the driver {driver_version}; "
                    "install the same versions on both."
                )
        # Makes the user's modules importable if the executor shares the driver's file system.
        sys.path += [path for path in self._paths if path not in sys.path]
        try:
            return pickle.loads(self._pickled)[1]
        except ModuleNotFoundError as error:
            raise ClusterError(
                f"An executor cannot import {error.name}; install it there, or send it with "
                "sparkContext.addPyFile."
            ) from error


class _DriverPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        is_definition = isinstance(value, type | types.FunctionType)
        if is_definition and value.__module__ == "__main__" and "<" not in value.__qualname__:
            return pkgutil.resolve_name, (f"__main__:{value.__qualname__}",)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


def dump_for_driver(value: Any) -> bytes:
    """Pickle `value`, referring to the classes and functions of the driver's `__main__` by name."""
    file = io.BytesIO()
    _DriverPickler(file).dump(value)  # type: ignore[no-untyped-call]
    return file.getvalue()


@cache
def _get_library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}
