"""Passes that remove work and change no structure of their own."""
