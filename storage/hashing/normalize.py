"""Decomposition of values for hashing: data by content, user code by everything that it references."""

import copyreg
import dis
import enum
import functools
import importlib
import re
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from foldwise.backends.columnar.table import Table
from foldwise.storage.hashing import package_versions
from foldwise.storage.hashing.package_versions import get_package_version, is_importable

_CACHED_FUNCTION = type(functools.cache(int))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
# Attributes of a class or module that are interpreter metadata, caches or derived from the others.
_IGNORED_ATTRIBUTES = re.compile(
    "_abc_impl|__(abstractmethods|annotate.*|annotations.*|builtins|cached|dataclass_.*|dict|doc|file"
    "|firstlineno|loader|orig_bases|parameters|path|slotnames|spec|type_params|warningregistry|weakref)__"
)
_CHUNK_SIZE = 250_000  # bounds the number of objects that are copied at a time
_OPAQUE_BUILTINS = {"eval", "exec", "globals", "__import__"}

type Import = tuple[str, Any, int]


def iter_components(value: Any) -> Iterator[Any]:
    """Yield the values that determine the hash of `value`."""
    cls = type(value)
    if cls in (tuple, list):
        yield from value
    elif cls in (dict, frozendict, types.MappingProxyType):
        # Decomposing a large vocabulary term by term would be too slow.
        is_flat = {*map(type, value), *map(type, value.values())} <= {str, int}
        yield from [repr(value)] if is_flat else value.items()
    elif cls is np.ndarray:
        yield value.shape, str(value.dtype)
        chunks = np.array_split(value.ravel(), value.size // _CHUNK_SIZE + 1)
        yield from map(_convert_objects, chunks)
    elif isinstance(value, pa.Array):
        yield pa.record_batch([value], [""]).serialize().to_pybytes(), str(value.type)
        yield value.dictionary if pa.types.is_dictionary(value.type) else None
    elif cls is pd.CategoricalDtype and value.categories is not None:
        # By value, because equal categories can differ in the layout of their Arrow buffers.
        yield value.categories.to_numpy(), str(value.categories.dtype), value.ordered
    elif cls is Table:
        yield value.columns, value.names, value.row_count, value.form, value.dtype
    elif isinstance(value, types.ModuleType):
        yield (name := value.__name__)
        yield get_package_version(name) or (_get_namespace(value), _read_extension(name))
    elif isinstance(value, type):
        yield from _iter_class_components(value)
    elif cls is types.FunctionType:
        yield from _iter_function_components(value)
    elif cls is types.CodeType:
        yield value.co_code, value.co_consts, value.co_exceptiontable, value.co_flags
        yield value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        yield value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
    elif cls is types.CellType:
        with suppress(ValueError):  # not assigned yet
            yield value.cell_contents
    elif cls is types.MethodType:
        yield value.__func__, value.__self__
    elif cls in (staticmethod, classmethod, _CACHED_FUNCTION):
        yield value.__wrapped__
    elif cls is property:
        yield value.fget, value.fset
    elif cls is functools.cached_property:
        yield value.func
    elif cls is np.vectorize:  # `_ufunc` is a cache
        yield {key: item for key, item in vars(value).items() if key != "_ufunc"}
    elif isinstance(value, enum.Enum):
        yield cls, vars(value)
    else:
        yield from _reduce_object(value)


def _convert_objects(values: Any) -> Any:
    if values.dtype == object and pd.api.types.infer_dtype(values, skipna=False) == "string":
        with suppress(UnicodeError):
            return pa.array(values, pa.large_string())
    return values.tolist()


def _reduce_object(value: Any) -> Iterator[Any]:
    """Yield the values from which pickle would reconstruct `value`."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if not isinstance(reduced, str):
        yield from (list(part) if isinstance(part, Iterator) else part for part in reduced)
        return
    modules = (getattr(value, "__module__", ""), "builtins", "numpy", "scipy.special")
    module = next((name for name in modules if is_importable(value, name, reduced)), None)
    if not module:
        raise TypeError(f"{reduced} is pickled by name, but cannot be imported by that name.")
    yield module, reduced
    version = get_package_version(module)
    yield version or (type(value), getattr(value, "__dict__", None), _read_extension(module))


def _iter_class_components(cls: type) -> Iterator[Any]:
    """Identify a library class by name and version, and a user class by its attributes."""
    yield cls.__module__, cls.__qualname__, (version := get_package_version(cls.__module__))
    if cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:
        yield _read_extension(cls.__module__)
    elif not (version and is_importable(cls, cls.__module__, cls.__qualname__)):
        yield type(cls), cls.__bases__, _get_namespace(cls), _read_extension(cls.__module__)


def _iter_function_components(function: types.FunctionType) -> Iterator[Any]:
    scope, module, name = function.__globals__, function.__module__, function.__qualname__
    library = get_package_version(scope.get("__name__"))
    yield module, name, get_package_version(module), library
    if library and get_package_version(module) and is_importable(function, module, name):
        return
    yield function.__code__, function.__defaults__, function.__kwdefaults__
    yield function.__closure__, _get_namespace(function)
    if not library:
        names, imports = find_references(function.__code__)
        if _OPAQUE_BUILTINS.intersection(names) - scope.keys():
            raise TypeError(f"{name} uses eval, exec, globals or __import__.")
        yield {key: _resolve_lazy_import(scope[key]) for key in names if key in scope}
        for target, members, level in imports:
            with suppress(ImportError):
                yield importlib.__import__(target, scope, None, members or (), level)


def _get_namespace(owner: Any) -> dict[str, Any]:
    members = vars(owner).copy().items()
    return {k: _resolve_lazy_import(v) for k, v in members if not _IGNORED_ATTRIBUTES.fullmatch(k)}


def _resolve_lazy_import(item: Any) -> Any:
    """Resolve a `lazy import`, so that a key is the same before and after its first use."""
    if type(item) is not types.LazyImportType:
        return item
    with suppress(ImportError):
        return item.resolve()
    return None


def _read_extension(module: str) -> bytes | None:
    """Return the bytes of a user's extension module, whose functions cannot be decomposed."""
    if not package_versions.is_user_extension(module):
        return None
    return Path(str(sys.modules[module].__file__)).read_bytes()


@functools.lru_cache(4096)
def find_references(code: types.CodeType) -> tuple[list[str], list[Import]]:
    """Return the globals that `code` reads, including `@name` in pandas queries, and its imports."""
    names: list[str] = []
    imports: list[Import] = []
    instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            names.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            level, members = instructions[index - 2 : index]
            imports.append((instruction.argval, members.argval, level.argval))
    for constant in code.co_consts:
        if isinstance(constant, str):
            names += re.findall(r"@(\w+)", constant)
        elif isinstance(constant, types.CodeType):
            inner_names, inner_imports = find_references(constant)
            names += inner_names
            imports += inner_imports
    return names, imports
