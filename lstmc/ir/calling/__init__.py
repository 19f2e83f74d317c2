"""Applying a module to arguments: checking them, and evaluating it in NumPy."""
