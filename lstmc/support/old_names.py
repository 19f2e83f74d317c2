"""Keeps pickles loading after the code that they name has moved.

A pickle names each class and function by its module. When a public one moves, list it here under the module that it
had in a release, which must no longer exist.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

# For each module that is gone, its names with their present places. All are relative to `lstmc`.
_MOVED = {
    "ir.builder": {"Builder": "ir.Builder"},
    "ir.dims": {name: f"ir.shapes.dims.{name}" for name in ("Application", "SymbolicDim", "as_dim")},
    "ir.flat": {"unflatten": "ir.module.unpickle"},
    "ir.ops.record": {"Kind": "ir.Kind", "Op": "ir.Op", "Precision": "ir.op.Precision"},
    "ir.rewriting": {"rewrite": "ir.rewrite"},
    "ir.text.parser": {"parse": "parse"},
    "passes.gradient": {"gradient": "passes.gradient"},
    "passes.mixed_precision": {"mixed_precision": "passes.mixed_precision"},
    "runtime.batching": {"vmap": "vmap"},
    "runtime.checkpoints": {"load": "nn.load"},
    "runtime.compilation": {"compile": "compile"},
    "runtime.differentiation": {name: name for name in ("grad", "value_and_grad", "vjp")},
    "runtime.jit": {name: name for name in ("jit", "trace")},
    "runtime.loading": {"load": "load"},
    "runtime.comparison": {"Difference": "workbench.verify.comparison.Difference"},
    "runtime.profiling": {name: f"compiler.profiling.{name}" for name in ("KernelTime", "Profile")},
    "runtime.state_dicts": {"save": "nn.save"},
    "runtime.verification": {"Report": "workbench.verify.verification.Report", "verify": "verify"},
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        place = _MOVED[self.__name__.removeprefix("lstmc.")].get(name)
        if place is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, present_name = f"lstmc.{place}".rpartition(".")
        return getattr(importlib.import_module(module), present_name)


def keep_old_names(package: str) -> None:
    """Called as `package` is imported, which Python does before it looks for a module within it.

    An import hook would not do: Python would bind the module `gradient` in its package, over the function.
    """
    for name in (f"lstmc.{old}" for old in _MOVED):
        if name.startswith(f"{package}."):
            sys.modules[name] = _MovedModule(name)
