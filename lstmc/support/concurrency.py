"""What keeps lstmc safe when threads and forks meet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from lstmc.support.compiler_lock import COMPILER_LOCK

__all__ = ["COMPILER_LOCK", "cached_property"]

T = TypeVar("T")


class cached_property(Generic[T]):
    """Before Python 3.12, the one in functools takes a lock, which a forked child may inherit held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
        return value
