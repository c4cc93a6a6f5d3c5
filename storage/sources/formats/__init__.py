"""File listing, format detection and the reader of each format."""
