"""Column type inference and conversion."""
