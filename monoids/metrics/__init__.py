"""Metrics that are computed from monoid summaries."""
