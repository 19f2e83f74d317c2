"""Symbolic sizes, and what can be proved about them."""
