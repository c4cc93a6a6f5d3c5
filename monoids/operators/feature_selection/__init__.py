"""Operators for `sklearn.feature_selection`."""
