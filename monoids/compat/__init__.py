"""The private APIs that foldwise uses, in one module per library.

Each module re-exports the private names that foldwise imports and lists the private attributes
that it reads or writes. If a release of the library drops one, an `ImportError` names it before
any data is read. Review these modules before raising a library's upper version bound.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

#: Replacements for the methods of an object, by method name.
type MethodOverrides = Mapping[str, Callable[..., Any]]


def check_attributes(attributes: Mapping[str, str]) -> None:
    """Raise `ImportError` if a class lacks one of its private attributes.

    `attributes` maps "module:Class" to space-separated names. A name may be defined on the class
    or assigned to `self` in a method. Modules that are not loaded are skipped, not imported.
    """
    for path, names in attributes.items():
        if path.partition(":")[0] in sys.modules:
            cls = pkgutil.resolve_name(path)
            assigned = (vars(base).get("__static_attributes__", ()) for base in cls.__mro__)
            if missing := set(names.split()).difference(dir(cls), *assigned):
                raise _make_missing_error(cls, ", ".join(sorted(missing)))


@contextmanager
def override_methods(instance: Any, methods: MethodOverrides) -> Iterator[None]:
    """Temporarily replace methods of `instance`, by name.

    Raises `ImportError` if its class has no such method, because the library would then ignore
    the replacement and silently fit the dummy data.
    """
    for name in methods:
        if not hasattr(type(instance), name):
            raise _make_missing_error(type(instance), name)
    vars(instance).update(methods)
    try:
        yield
    finally:
        for name in methods:
            delattr(instance, name)


def _make_missing_error(cls: type, name: str) -> ImportError:
    library = cls.__module__.partition(".")[0]
    version = getattr(sys.modules[library], "__version__", "")
    return ImportError(
        f"foldwise needs {cls.__name__}.{name}, which {library} {version} does not have. "
        f"Install a version of {library} that foldwise supports."
    )
