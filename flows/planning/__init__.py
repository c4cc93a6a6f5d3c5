"""The step graph, tasks and backward-chaining rules. Nothing here does I/O."""
