"""Data sources and the result store, both through fsspec."""
