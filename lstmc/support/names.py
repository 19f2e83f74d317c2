"""Names that must not clash with the user's."""

from __future__ import annotations

from collections.abc import Container


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def calls_symbol(symbols: Container[str]) -> str:
    """The size that counts the calls of `run_many`."""
    return unused("calls", symbols)
