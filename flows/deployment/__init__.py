"""Unattended jobs: commands, job files, parameter models and model publishing."""
