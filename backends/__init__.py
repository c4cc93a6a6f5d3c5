"""Batches, and the kernels that work on them."""
