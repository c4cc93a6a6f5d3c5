"""Faster imports of large libraries."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module

from foldwise.backends.runtime.process_settings import ReferenceCounted


@ReferenceCounted
@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable garbage collection, which takes a quarter of an import's time and frees nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # Move all objects to the oldest generation without scanning them, unless that would undo
        # the host application's `gc.freeze()`.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@cache  # or each job would promote the previous job's garbage to the oldest generation
def import_modules(*module_names: str) -> None:
    """Import `module_names` with garbage collection paused."""
    with pause_gc():
        for name in module_names:
            import_module(name)
