"""Compiled models and everything that calls them."""
