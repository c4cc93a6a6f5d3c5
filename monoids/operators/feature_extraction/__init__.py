"""Operators for `sklearn.feature_extraction`."""
