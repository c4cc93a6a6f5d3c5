"""Cache keys, which are equal for equivalent values and change with data, code or versions."""

import functools
import importlib
import sys
import types
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from foldwise.storage.hashing.normalize import iter_components
from foldwise.storage.hashing.purity import PurityAnalysis

_SCALAR_TYPES = (type(None), bool, int, float, complex, str, range, type(Ellipsis))
_DEFINITION_TYPES = (types.ModuleType, types.FunctionType, type)
_NUMERICAL_LIBRARIES = ("numpy", "pandas", "pyarrow", "scipy", "sklearn")


def combine_keys(*keys: object) -> str:
    """Hash a few keys, names and numbers by their `repr`. Much faster than `compute_fingerprint`."""
    return xxhash.xxh3_128_hexdigest(repr(keys).encode())


def compute_fingerprint(*values: Any) -> str:
    """Hash `values`, including the code of user functions and the objects that it references.

    A value that cannot be decomposed gets a random key, so it never matches a cached result.
    """
    try:
        return _Hasher(lenient=False).hash(values)
    except Exception:  # `__reduce__` may raise anything
        return uuid.uuid4().hex


class CodeFingerprint(NamedTuple):
    """Unless `is_pure`, the code may read external state, so `key` identifies it in one job only."""

    key: str
    is_pure: bool


def compute_code_fingerprint(*values: Any) -> CodeFingerprint:
    """Return the fingerprint of values whose code will run, and whether that code is pure."""
    analysis = PurityAnalysis()
    try:
        return CodeFingerprint(_Hasher(False, analysis.visit).hash(values), analysis.is_pure())
    except Exception:  # `__reduce__` may raise anything
        return CodeFingerprint(uuid.uuid4().hex, is_pure=False)


def compute_lenient_fingerprint(*values: Any) -> str:
    """Hash `values`, skipping what cannot be decomposed. Use it to identify a job, never a result."""
    return _Hasher(lenient=True).hash(values)


@functools.cache
def get_environment_key() -> str:
    """Return the hash of foldwise's source and of the Python and numerical library versions."""
    package = Path(str(sys.modules["foldwise"].__file__)).parent
    names = ("backends", "storage", "monoids", "flows", "selection")
    code = [path.read_bytes() for name in names for path in sorted((package / name).rglob("*.py"))]
    libraries = list(map(importlib.import_module, _NUMERICAL_LIBRARIES))
    return compute_fingerprint(code, libraries, sys.version_info[:3])


class _Hasher:
    """A recursive hasher. Definitions and objects on a reference cycle are hashed once. Other data
    is hashed by value, even if shared.
    """

    def __init__(self, lenient: bool, visit: Callable[[Any], None] = lambda value: None) -> None:
        self._lenient, self._visit = lenient, visit
        self._digest = xxhash.xxh3_128()
        self._ancestors: dict[int, int] = {}
        self._definitions: dict[int, tuple[int, Any]] = {}
        #: The least depth of an ancestor to which the current object leads back.
        self._cycle_depth = sys.maxsize

    def hash(self, value: Any) -> str:
        self._update(value)
        return self._digest.hexdigest()

    def _update(self, value: Any) -> None:
        cls, update = type(value), self._digest.update
        if cls in _SCALAR_TYPES:
            update(f"{value!r},".encode())
        elif cls is bytes:
            update(b"bytes %d:" % len(value))
            update(value)
        elif (cls is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            update(f"{value.dtype}{value.shape if cls is np.ndarray else None}".encode())
            if value.dtype.names:  # field by field, since the padding between fields is arbitrary
                self._update([value[name] for name in value.dtype.names])
            else:
                update(np.ravel(value).view(np.uint8).data)
        elif id(value) in self._definitions:
            update(b"again %d," % self._definitions[id(value)][0])
        elif id(value) in self._ancestors:
            update(b"cycle %d," % self._ancestors[id(value)])
            self._cycle_depth = min(self._cycle_depth, self._ancestors[id(value)])
        else:
            if isinstance(value, _DEFINITION_TYPES):
                self._definitions[id(value)] = len(self._definitions), value
            self._ancestors[id(value)] = depth = len(self._ancestors)
            outer_cycle_depth, self._cycle_depth = self._cycle_depth, sys.maxsize
            update(f"{cls.__name__}(".encode())
            try:
                self._visit(value)
                decompose = self._hash_members if cls in (set, frozenset) else iter_components
                for component in decompose(value):
                    self._update(component)
            except Exception:
                if not self._lenient:
                    raise
            update(b")")
            del self._ancestors[id(value)]
            if self._cycle_depth <= depth:
                self._definitions.setdefault(id(value), (len(self._definitions), value))
            self._cycle_depth = min(self._cycle_depth, outer_cycle_depth)

    def _hash_members(self, values: set[Any]) -> list[str]:
        """Return the sorted keys of a set's members, whose iteration order differs between processes."""
        keys = []
        for value in values:
            hasher = _Hasher(self._lenient, self._visit)
            hasher._ancestors, hasher._definitions = dict(self._ancestors), dict(self._definitions)
            keys.append(hasher.hash(value))
        return sorted(keys)
