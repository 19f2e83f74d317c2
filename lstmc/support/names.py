"""Names that must not clash with the user's."""

from __future__ import annotations

from collections.abc import Container


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name
