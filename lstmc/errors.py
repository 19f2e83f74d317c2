"""The exceptions that lstmc raises."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence


class Error(Exception):
    """A failure that the caller can mend. The message gives the cause and the remedy."""


class ArgumentError(Error, TypeError):
    """A call with an argument of the wrong Python type, or one that the function does not take."""


class IRError(Error):
    """A node that breaks its op's type rule, or a graph that is not well formed."""


class CheckError(Error):
    """A `check` node whose condition was false at run time."""


class NotStatic(Error):
    """A model that can be read only with more options. A call can stand in for each of them.

    constants: the inputs whose values must be known.
    shapes: the inputs whose sizes must be known, each with a flag for every axis.
    max_steps: whether a loop, or a size from data, needs a bound.
    """

    def __init__(
        self,
        message: str,
        constants: Sequence[str] = (),
        shapes: Mapping[str, Sequence[bool]] | None = None,
        max_steps: bool = False,
    ) -> None:
        super().__init__(message)
        self.constants, self.shapes, self.max_steps = constants, shapes or {}, max_steps


@contextlib.contextmanager
def within(place: str) -> Iterator[None]:
    """Start the message of an error with where it arose."""
    try:
        yield
    except Error as error:
        raise Error(str(error) if str(error).startswith(place) else f"{place}: {error}") from None


def suggestion(name: object, known: Iterable[str]) -> str:
    """A clause to append to a message about an unknown name; empty if nothing is close."""
    import difflib

    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    return f" (did you mean {by_lower_case[close[0]]!r}?)" if close else ""
