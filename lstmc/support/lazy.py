"""Imports that wait until they are needed, and the lock that makes them safe.

`import lstmc` loads this, so it imports nothing that Python has not.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

# Held for a late import, while a model is loaded or compiled, around every use of LLVM, and across a fork. A child
# therefore never inherits LLVM in the middle of a call, nor the lock of a module that another thread was importing.
COMPILER_LOCK = _thread.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILER_LOCK.acquire, after_in_parent=COMPILER_LOCK.release, after_in_child=COMPILER_LOCK.release
    )


def imported(module: str) -> "Any":
    """Imports a module that would slow start-up, or that only some models need."""
    with COMPILER_LOCK:
        __import__(module)
    return sys.modules[module]


def lazy_names(module: str, names: "Container[str]", find: "Callable[[str], Any]") -> "Callable[[str], Any]":
    """Returns the `__getattr__` of a module, which finds each of `names` once."""

    def __getattr__(name: str) -> "Any":
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return vars(sys.modules[module]).setdefault(name, find(name))

    return __getattr__
