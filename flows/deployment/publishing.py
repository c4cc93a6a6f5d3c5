"""A directory of model versions. Each has a record, and `latest.json` is a copy of the newest."""

import json
import platform
import posixpath
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from foldwise.backends.errors import FoldwiseError
from foldwise.storage.output.atomic_write import open_atomic
from foldwise.storage.remote.filesystems import open_filesystem
from foldwise.storage.remote.remote_file import open_url
from foldwise.storage.remote.urls import redact

_LATEST_NAME = "latest"
_RECORD_FILE = "record.json"
_LIBRARIES = (
    *("foldwise", "scikit-learn", "numpy", "scipy", "pandas", "pyarrow", "joblib"),
    *("category_encoders", "lightgbm", "xgboost", "xgboost-cpu", "pyspark"),
)


@dataclass(frozen=True)
class ModelVersion:
    """A version's subdirectory. It is published once its record is written, after the model."""

    directory: str
    name: str

    @property
    def model_url(self) -> str:
        return self.get_url("model.joblib")

    def get_url(self, *parts: str) -> str:
        return posixpath.join(self.directory, self.name, *parts)

    def publish(self, details: Mapping[str, Any]) -> dict[str, Any]:
        """Write the record, made of `details` and the library versions, and return it."""
        record = {"version": self.name, **details, "libraries": _get_library_versions()}
        latest_url = posixpath.join(self.directory, f"{_LATEST_NAME}.json")
        for url in (self.get_url(_RECORD_FILE), latest_url):
            with open_atomic(url) as file:
                file.write(json.dumps(record, indent=2, allow_nan=False).encode())
        return record


@contextmanager
def create_version(directory: str) -> Iterator[ModelVersion]:
    """Yield a version whose name sorts by time. Delete it if the block fails before publishing."""
    version = ModelVersion(directory, f"{datetime.now(UTC):%Y%m%dT%H%M%S}Z-{secrets.token_hex(3)}")
    filesystem, path = open_filesystem(version.get_url())
    try:
        yield version
    except BaseException:
        with suppress(Exception):  # a client's error may contain a credential
            if not filesystem.exists(posixpath.join(path, _RECORD_FILE)):
                filesystem.rm(path, recursive=True)
        raise


def resolve_model_url(url: str) -> str:
    """Return the URL of the model file that `DIRECTORY/latest` refers to, or `url` unchanged."""
    directory, name = posixpath.split(url)
    if name != _LATEST_NAME:
        return url
    try:
        with open_url(f"{url}.json") as file:
            return ModelVersion(directory, json.load(file)["version"]).model_url
    except FileNotFoundError:
        raise FoldwiseError(
            f"No model is published in {redact(directory)} yet; run the job that trains it first."
        ) from None


def _get_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
