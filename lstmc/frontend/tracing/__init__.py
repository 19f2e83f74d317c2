"""NumPy-style Python functions as graphs.

Each op is written once, over the builder. Under a trace it adds nodes to the graph being built. Outside one it
builds a graph of its own and evaluates it, so the eager and the compiled meaning cannot drift apart.
"""

# A traced value finds the op behind each operator by name, so these must be loaded before one is made.
from lstmc.frontend.tracing import creation, elementwise, indexing, modules, products, reductions, shapes

__all__ = ["creation", "elementwise", "indexing", "modules", "products", "reductions", "shapes"]
