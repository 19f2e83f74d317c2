"""Choosing the narrowest weights that stay within an error budget."""
