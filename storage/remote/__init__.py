"""Access to fsspec file systems, with retries and without credentials in errors."""
