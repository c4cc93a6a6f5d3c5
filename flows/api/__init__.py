"""The public jobs: fit, predict, score, cross-validation, search and explain."""
