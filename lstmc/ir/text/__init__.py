"""The text form of the IR: printing, parsing and `.lir` files."""
