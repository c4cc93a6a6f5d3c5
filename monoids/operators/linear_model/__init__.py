"""Operators for `sklearn.linear_model`."""
