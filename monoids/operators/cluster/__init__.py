"""Operators for `sklearn.cluster`."""
