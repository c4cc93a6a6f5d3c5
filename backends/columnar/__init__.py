"""In-memory batches, tables and columns."""
