"""Monoids that are independent of any estimator: counts, moments, Gram matrices, samples."""
