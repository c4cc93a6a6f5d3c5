"""Relational steps, and the planner that translates a list of them into one SQL statement."""
