"""Names that must not clash with the user's."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Sequence


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def calls_symbol(symbols: Container[str]) -> str:
    """The size that counts the calls of `run_many`."""
    return unused("calls", symbols)


def numbered(letter: str) -> Iterator[str]:
    """The symbols for a file's unnamed sizes, as in T, T2, T3."""
    return (f"{letter}{count}" if count > 1 else letter for count in itertools.count(1))


def distinct(names: Sequence[str]) -> list[str]:
    """Give a number to each repeat of a name, as in `y`, `y_1`, `y_2`."""
    taken, found = set(names), dict[str, None]()
    numbers = {name: itertools.count(1) for name in taken}
    for name in names:
        if name in found:
            name = next(new for number in numbers[name] if (new := f"{name}_{number}") not in taken)
        taken.add(name)
        found[name] = None
    return list(found)
