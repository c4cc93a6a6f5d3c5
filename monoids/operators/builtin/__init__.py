"""Operators for the estimators that foldwise defines."""
