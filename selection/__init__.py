"""Preprocessor selection by metalearning."""
