"""Disables the usage telemetry of Prefect's client during a job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from foldwise.backends.runtime.process_settings import ReferenceCounted

_VARIABLE = "DO_NOT_TRACK"


@ReferenceCounted
@contextmanager
def disable_telemetry() -> Iterator[None]:
    """Set DO_NOT_TRACK, which Prefect reads from the environment on import and after each flow."""
    original_value = os.environ.get(_VARIABLE)
    os.environ[_VARIABLE] = "1"
    try:
        yield
    finally:
        if original_value is None:
            os.environ.pop(_VARIABLE, None)
        else:
            os.environ[_VARIABLE] = original_value
