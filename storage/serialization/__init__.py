"""The binary format of stored entries."""
