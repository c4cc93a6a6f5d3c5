"""Cache keys for data, parameters and code."""
