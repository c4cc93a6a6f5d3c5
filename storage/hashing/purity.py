"""Analysis of whether code depends only on its arguments and on the values that its key covers.

Code can read external state (a file, the environment, the clock) only through an object that it
refers to, and a fingerprint visits all of those. The code is pure if every library definition among
them is on an allowlist. Anything unknown counts as impure, which costs reuse but never correctness.
"""

import dis
import functools
import re
import sys
import types
from typing import Any

from foldwise.storage.hashing.normalize import find_references
from foldwise.storage.hashing.package_versions import get_package_version, is_user_extension

# Dotted prefixes of the allowlist. An accelerator module such as `_operator` counts as `operator`.
_PURE_PREFIXES = """
    abc bisect builtins cmath collections contextlib copy copyreg dataclasses datetime decimal enum
    fractions functools hashlib heapq itertools json logging math numbers operator re reprlib
    statistics string textwrap time.sleep types typing unicodedata urllib.parse warnings zoneinfo
    category_encoders dateutil foldwise narwhals numpy pandas pyarrow.compute pyarrow.lib pytz scipy
    sklearn lightgbm.basic.Booster lightgbm.sklearn xgboost.callback xgboost.core.Booster
    xgboost.sklearn
"""
_ALLOWLIST = re.compile(rf"_?({'|'.join(map(re.escape, _PURE_PREFIXES.split()))})(\.|$)")
# The members of those packages, and the methods of their classes, that read external state.
_IO_NAME = re.compile(
    r"io|datasets|(read|load|scan|fetch|open)_\w+|read|load(txt)?|(gen)?from(file|regex|txt)"
    r"|memmap|memory_map|input_stream|\w+File|HDFStore|DataSource|get_(option|config)|options"
    r"|now|today|utcnow|fromtimestamp|astimezone|tzlocal"
)
_GLOBAL_RANDOM_STATE = re.compile(r"numpy\.random\.(?!default_rng)[a-z_]+")
# Allowed as the constructor of a pickled value, but not as a name in the user's code.
_IMPURE_GLOBALS = frozenset({"Booster", "getattr", "hash", "id", "input", "locals", "vars"})
_ATTRIBUTE_OPERATIONS = ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM")
# LightGBM's parameters that name a file.
_FORCED_SPLITS_ALIASES = ("forced_splits", "forced_splits_file", "forced_splits_filename", "fs")
_FILE_PARAMETERS = ("forcedbins_filename", "forcedsplits_filename", *_FORCED_SPLITS_ALIASES)


class PurityAnalysis:
    """Receives each object that a fingerprint visits; `is_pure` then gives the result."""

    def __init__(self) -> None:
        self._has_impure_value = False
        self._library_modules: set[str] = set()
        self._attribute_names: set[str] = set()

    def visit(self, value: Any) -> None:
        self._has_impure_value = self._has_impure_value or not self._check_value(value)

    def is_pure(self) -> bool:
        has_io = self._has_impure_value or any(map(_IO_NAME.fullmatch, self._attribute_names))
        return not has_io and all(map(self._check_module_members, self._library_modules))

    def _check_value(self, value: Any) -> bool:
        if type(value) is dict:
            return not _has_file_parameter(value)
        if isinstance(value, types.ModuleType):
            if get_package_version(value.__name__):
                self._library_modules.add(value.__name__)
            return not is_user_extension(value.__name__)
        if type(value) is types.FunctionType:
            # `functools.wraps` replaces `__module__` and `__qualname__`.
            if get_package_version(module := value.__globals__.get("__name__", "")):
                return _is_allowed(f"{module}.{value.__code__.co_qualname}")
            self._attribute_names.update(_find_attribute_names(value.__code__))
            return _IMPURE_GLOBALS.isdisjoint(find_references(value.__code__)[0])
        if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
            if not (module := getattr(value, "__module__", None)):  # a method of a built-in type
                return not _IO_NAME.fullmatch(name)
            if get_package_version(module):
                return _is_allowed(f"{module}.{name}")
            return not is_user_extension(module)
        return True

    def _check_module_members(self, module: str) -> bool:
        """Any attribute that the user's code names may be looked up in `module`, via an alias."""
        for name in self._attribute_names:
            if (member := f"{module}.{name}") in sys.modules:
                if not self._check_module_members(member):
                    return False
            elif not _is_allowed(member) and hasattr(sys.modules.get(module), name):
                return False
        return True


@functools.lru_cache(4096)
def _is_allowed(dotted_name: str) -> bool:
    if not _ALLOWLIST.match(dotted_name) or _GLOBAL_RANDOM_STATE.fullmatch(dotted_name):
        return False
    return not any(map(_IO_NAME.fullmatch, dotted_name.split(".")))


def _has_file_parameter(attributes: dict[Any, Any]) -> bool:
    """Whether these are the attributes of an estimator that opens files, as a vectorizer can."""
    input_mode = attributes.get("input")
    reads_files = isinstance(input_mode, str) and input_mode in ("file", "filename")
    return reads_files or any(isinstance(attributes.get(name), str) for name in _FILE_PARAMETERS)


@functools.lru_cache(4096)
def _find_attribute_names(code: types.CodeType) -> frozenset[str]:
    """Return the attribute names in `code`, and the names that pandas resolves in its strings."""
    instructions = dis.get_instructions(code)
    names = {step.argval for step in instructions if step.opname in _ATTRIBUTE_OPERATIONS}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= _find_attribute_names(constant)
        elif isinstance(constant, str) and ("@" in constant or constant in ("now", "today")):
            names.update(re.findall(r"\w+", constant))
    return frozenset(names)
