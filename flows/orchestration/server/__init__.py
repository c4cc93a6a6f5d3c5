"""Prefect's server as a child process of foldwise, with authentication and lossless recording."""
