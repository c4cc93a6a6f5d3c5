"""Imported by every Python process that a test starts, through `PYTHONPATH`."""

import atexit
import gc

# With scikit-learn and Prefect imported, the garbage collections at exit take almost a second.
atexit.register(gc.freeze)
