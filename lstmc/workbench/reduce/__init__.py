"""Making an example of a fault as small as it can be."""
