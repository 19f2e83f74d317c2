"""Random modules, and the search for faults in them."""
