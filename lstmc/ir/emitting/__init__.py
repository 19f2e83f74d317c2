"""Adding nodes to a function. The ops' rules are written with this, so it knows ops only by their names."""
