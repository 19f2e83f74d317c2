"""Composite operations over the builder. Every frontend maps its own names onto these."""
