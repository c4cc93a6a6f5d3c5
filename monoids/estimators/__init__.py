"""Estimators that foldwise defines."""
