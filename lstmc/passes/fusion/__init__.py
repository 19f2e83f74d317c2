"""Grouping nodes into kernels."""
