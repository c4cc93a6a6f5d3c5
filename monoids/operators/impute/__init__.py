"""Operators for `sklearn.impute`."""
