"""Running a function for many rows at once. What that means for each op is in its record."""
