"""Operators for `sklearn.preprocessing`."""
