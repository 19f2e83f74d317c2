"""The one module that pickles of modules, models, streams and pools name. It must never move.

A pickle names each class and function by its module. These name only `restore`, so all other code is free to move.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from lstmc.support.lazy import imported

# What makes each kind of object again. A kind keeps the arguments that it has had in a release.
_MAKERS = {
    "accelerated": "torch.accelerated.unpickle",
    "constraint": "ir.sizes.Constraint",
    "dim": "ir.shapes.dims.SymbolicDim",
    "dim application": "ir.shapes.dims.Application",
    "library": "runtime.library.unpickle",
    "model": "compiler.compilation.unpickle",
    "module": "ir.module.unpickle",
    "options": "compiler.options.Options",
    "pacing": "ir.calling.pacing.Pacing",
    "type": "ir.types.TensorType",
}
# Pickles of release 0.1 name these modules, which are gone.
_MOVED = {
    "ir.dims": {name: f"ir.shapes.dims.{name}" for name in ("Application", "SymbolicDim", "as_dim")},
    "ir.flat": {"unflatten": "ir.module.unpickle"},
    "runtime.options": {"Options": "compiler.options.Options"},
}


def restore(kind: str, /, *args: Any, **kwargs: Any) -> Any:
    return _found(_MAKERS[kind])(*args, **kwargs)


def _found(place: str) -> Any:
    module, _, name = place.rpartition(".")
    return getattr(imported(f"lstmc.{module}"), name)


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if place := _MOVED[self.__name__.removeprefix("lstmc.")].get(name):
            return _found(place)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def keep_old_names(package: str) -> None:
    """Called as `package` is imported, which Python does before it looks for a module within it."""
    for name in (f"lstmc.{old}" for old in _MOVED):
        if name.startswith(f"{package}."):
            sys.modules[name] = _MovedModule(name)
