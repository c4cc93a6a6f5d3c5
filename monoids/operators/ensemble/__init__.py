"""Operators for `sklearn.ensemble`."""
