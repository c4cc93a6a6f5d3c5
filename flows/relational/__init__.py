"""Data preparation with relational steps, before a job."""
