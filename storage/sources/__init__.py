"""Data sources for files, tables, iterables and Spark. This module imports no numerical library."""

from foldwise.storage.sources.options import ReadOptions
lazy from foldwise.storage.sources.factory import read

__all__ = ["ReadOptions", "read"]
