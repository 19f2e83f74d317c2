"""Passes that change the types that a module computes in."""
