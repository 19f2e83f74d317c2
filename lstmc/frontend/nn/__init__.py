"""Recurrent layers over traced values, and their weights in other frameworks' layouts and files."""
