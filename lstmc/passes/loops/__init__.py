"""Passes that move work into and out of scans."""
