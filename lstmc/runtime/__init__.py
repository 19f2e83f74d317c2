"""Compiled models and everything that calls them."""

from lstmc.support.old_names import keep_old_names

keep_old_names(__name__)
