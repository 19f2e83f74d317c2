"""What keeps lstmc safe when threads and forks meet."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from lstmc.support.lazy import COMPILER_LOCK

__all__ = ["COMPILER_LOCK", "cached_property", "compiling", "setting"]

T = TypeVar("T")

# Python's default is 700, at which the collector walks each graph, and all that PyTorch has loaded, again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextmanager
def compiling() -> Iterator[None]:
    """Hold the compiler's lock, and collect garbage seldom. It is for work that builds large graphs."""
    with COMPILER_LOCK:
        youngest, *older = gc.get_threshold()
        try:
            gc.set_threshold(youngest and max(youngest, _OBJECTS_BETWEEN_COLLECTIONS))
            yield
        finally:
            gc.set_threshold(youngest, *older)


@contextmanager
def setting(variable: ContextVar[Any], value: T) -> Iterator[T]:
    """Give a context variable a value for the length of a block, which receives that value."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


class cached_property(Generic[T]):
    """Before Python 3.12, the one in functools takes a lock, which a forked child may inherit held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
        return value
