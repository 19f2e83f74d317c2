"""Rewrite rules: a pattern and its replacement, each written as a small function of a builder."""
