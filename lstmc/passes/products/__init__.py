"""Rewrites of matrix products with constant weights."""
