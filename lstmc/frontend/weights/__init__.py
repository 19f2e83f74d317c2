"""Files of arrays and weights, and the layers that they hold."""
