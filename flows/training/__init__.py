"""Training the steps of a pipeline: goals, requests, passes and reductions."""
