"""Warning filters that belong to one thread.

By default `warnings.catch_warnings` saves and restores process-wide filters. If two threads overlap
in it, as scikit-learn and pandas do in a job, one can leave the other's "ignore" in force. Python's
`-X context_aware_warnings` prevents that, but only for a whole process and from its start. This
module enables the same mechanism inside `isolate_filters`, and nowhere else.
"""

import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from foldwise.backends.runtime.process_settings import ReferenceCounted

_implementation = importlib.import_module("_py_warnings")
_FILTER_CONTEXT = vars(warnings)["_warnings_context"]


class _IsIsolated:
    def __bool__(self) -> bool:
        return _FILTER_CONTEXT.get(None) is not None


vars(_implementation)["_use_context"] = _implementation._use_context or _IsIsolated()

#: Restores the process-wide filters, which threads that libraries start may leave changed.
preserve_global_filters = ReferenceCounted(warnings.catch_warnings)


@contextmanager
def isolate_filters() -> Iterator[None]:
    """Give the calling thread a private copy of its warning filters."""
    token = _FILTER_CONTEXT.set(_implementation._get_context().copy())
    try:
        yield
    finally:
        _FILTER_CONTEXT.reset(token)


@contextmanager
def ignore_warnings(category: type[Warning] = Warning) -> Iterator[None]:
    """Ignore `category` in the calling thread, and in the workers that it starts."""
    with isolate_filters():
        warnings.simplefilter("ignore", category)
        yield


def capture_filters() -> Callable[[], object]:
    """Return a function that gives another thread the filters of the calling one."""
    return partial(_FILTER_CONTEXT.set, _implementation._get_context().copy())
