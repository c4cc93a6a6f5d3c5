"""Loading of objects by import path, and loading and saving of model files."""

import importlib
import inspect
import pickle
import re
import sys
from pathlib import Path
from typing import Any

import joblib

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.deployment.publishing import resolve_model_url
from foldwise.storage.output.atomic_write import open_atomic
from foldwise.storage.remote.remote_file import open_url
from foldwise.storage.remote.urls import redact
from foldwise.storage.sources import read
from foldwise.storage.sources.source import Source

_added_paths: list[str] = []


def load_object(import_path: str) -> Any:
    """Import `file.py:name` or `package.module:name`. If it is a function or class, call it."""
    location, _, name = import_path.rpartition(":")
    if not location or not name.isidentifier():
        raise FoldwiseError(f"{import_path!r} is not an import path such as my.py:pipeline.")
    is_file, path = location.endswith(".py"), Path(location)
    directory, module_name = (path.parent, path.stem) if is_file else (Path(), location)
    if is_file and not path.is_file():
        raise FoldwiseError(f"There is no file {location}; check the path.")
    _add_import_path(directory)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        message = f"Cannot import {location}: {error}; check the name, or install it."
        raise FoldwiseError(message) from error
    if is_file and Path(module.__file__ or "").resolve() != path.resolve():
        raise FoldwiseError(f"Another module is already called {module_name!r}; rename {location}.")
    if not hasattr(module, name):
        raise FoldwiseError(f"{location} defines no {name!r}; check the name.")
    value = getattr(module, name)
    return value() if inspect.isfunction(value) or inspect.isclass(value) else value


def load_data(data: Any, read_options: dict[str, Any] | None = None) -> Source:
    """Open `data`. A single import path such as `my.py:table` is replaced by its object."""
    match data:
        case str(path) | [str(path)] if re.search(r"\.py:\w+$", path):
            data = load_object(path)
    return read(data, **(read_options or {}))


def load_validation(value: Any, read_options: dict[str, Any] | None = None) -> float | Source:
    """Return `value` as a fraction if it is a number or the text of one, and otherwise open it."""
    match value:
        case float(text) | [str(text)] if re.fullmatch(r"-?\d*\.?\d+(e-?\d+)?", str(text)):
            return float(text)
        case Source():
            return value
    return load_data(value, read_options)


def require_picklable(pipeline: Any) -> None:
    """Raise FoldwiseError if `pipeline` cannot be pickled, so that training is not wasted."""
    try:
        pickle.dumps(pipeline)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        message = f"The pipeline cannot be pickled ({error}); use named, top-level functions."
        raise FoldwiseError(message) from error


def save_model(model: Any, url: str) -> None:
    """Write `model` to `url` with joblib, replacing any existing file atomically."""
    with open_atomic(url) as file:
        joblib.dump(model, file)


def load_model(url: str) -> Any:
    """Load a model file or `DIRECTORY/latest`. Like any pickle, the file can execute code."""
    _add_import_path(Path())
    label = redact(url := resolve_model_url(url))
    try:
        with open_url(url) as file:
            return joblib.load(file)
    except FileNotFoundError:
        raise FoldwiseError(f"There is no model {label}; train one with foldwise fit.") from None
    except FoldwiseError:
        raise
    except ModuleNotFoundError as error:
        message = f"The model needs the module {error.name!r}; run where it can be imported."
        raise FoldwiseError(message) from error
    except (AttributeError, TypeError) as error:
        raise FoldwiseError(
            f"{label} was saved with other versions of its classes ({error}); "
            "train it again, or load it with those versions."
        ) from error
    except (pickle.UnpicklingError, EOFError, KeyError, IndexError, ValueError) as error:
        message = f"{label} is not a model file; pass the model first, then the data."
        raise FoldwiseError(message) from error


def _add_import_path(directory: Path) -> None:
    # Search it after installed packages, which a user's `flows` or `random.py` must not shadow,
    # and before the directories that were added earlier.
    path = str(directory.resolve())
    if path in _added_paths or path not in sys.path:
        sys.path[:] = [entry for entry in sys.path if entry not in _added_paths]
        _added_paths[:] = dict.fromkeys([path, *_added_paths])
        sys.path.extend(_added_paths)
