"""Timing, profiles and the machine's limits."""
