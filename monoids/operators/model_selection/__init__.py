"""Operators for `sklearn.model_selection`."""
