"""Files of arrays, weights and test vectors."""
