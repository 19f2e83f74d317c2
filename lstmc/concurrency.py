"""What keeps lstmc safe when threads and forks meet."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Held while a model is loaded or compiled, around every use of LLVM, and across a fork. A child therefore
# never inherits LLVM in the middle of a call, nor the lock of a module that another thread was importing.
COMPILER_LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILER_LOCK.acquire, after_in_parent=COMPILER_LOCK.release, after_in_child=COMPILER_LOCK.release
    )


class cached_property(Generic[T]):
    """Before Python 3.12, the one in functools takes a lock, which a forked child may inherit held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
        return value
