"""The result store, which is also the spill cache."""
