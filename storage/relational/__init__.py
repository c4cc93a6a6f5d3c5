"""Sources as the inputs of a query, and its result as a source."""
