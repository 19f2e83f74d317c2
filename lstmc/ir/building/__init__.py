"""Making whole modules, and making them again."""
