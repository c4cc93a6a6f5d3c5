"""Spark's Python daemon, with the libraries imported once instead of in each forked worker.

It does not import foldwise, which the workers must load as they do on a user's cluster.
"""

import gc
import sys
from importlib import import_module

if __name__ == "__main__":
    # Use the installed pyspark: Spark's zipped copy has no bytecode cache.
    sys.path[:] = [path for path in sys.path if not path.endswith((".zip", ".jar"))]
    sys.path_importer_cache.clear()
    gc.disable()
    for name in ("pyspark.worker", "pyarrow.parquet", "pandas", "sklearn.compose"):
        import_module(name)
    gc.freeze()
    gc.enable()
    import_module("pyspark.daemon").manager()
