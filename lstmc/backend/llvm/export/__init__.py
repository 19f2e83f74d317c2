"""A plan as an object file with a C interface, and the header that declares it."""
