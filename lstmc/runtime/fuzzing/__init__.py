"""Random modules, and the reduction of one that shows a fault."""
