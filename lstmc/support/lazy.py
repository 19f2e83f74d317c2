"""Names that a module loads on first use. `import lstmc` loads this, so it imports nothing that Python has not."""

import sys

from lstmc.support.compiler_lock import COMPILER_LOCK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any


def lazy_names(module: str, names: "Container[str]", find: "Callable[[str], Any]") -> "Callable[[str], Any]":
    """Returns the `__getattr__` of a module, which finds each of `names` once, under the compiler's lock."""

    def __getattr__(name: str) -> "Any":
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        with COMPILER_LOCK:
            return vars(sys.modules[module]).setdefault(name, find(name))

    return __getattr__


def imported(module: str) -> "Any":
    """Imports a module of lstmc's by its name within the package."""
    with COMPILER_LOCK:
        __import__(f"lstmc.{module}")
    return sys.modules[f"lstmc.{module}"]
