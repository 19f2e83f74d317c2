"""One emitter for each kind of kernel."""
