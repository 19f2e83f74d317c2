"""What an executable needs from a backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ContextDecorator
from typing import Any, Protocol

from lstmc.errors import Error
from lstmc.ir.types import Array

Shortcut = Callable[[Any], dict[str, Array] | None]


class within_memory(ContextDecorator):  # a generator would cost each call a microsecond more
    def __init__(self, remedy: str = "pass the inputs in smaller pieces") -> None:
        self._remedy = remedy

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, MemoryError):
            raise Error(f"there is not enough memory{f' ({error})' if str(error) else ''}; {self._remedy}") from None


class Executor(Protocol):
    def execute(self, inputs: Mapping[str, Array], sizes: Mapping[str, int]) -> dict[str, Array]:
        """Makes one call on checked inputs."""

    def shortcut(self) -> Shortcut:
        """Returns a quick way to make one call, which gives None, having changed nothing, if anything is amiss."""
        return lambda inputs: None
