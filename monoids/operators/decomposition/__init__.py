"""Operators for `sklearn.decomposition`."""
