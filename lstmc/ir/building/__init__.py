"""The builder, which type-checks every node, and the tools that rebuild a graph through it."""
