"""The graph IR, and the tools for building and rewriting it."""

import importlib
from typing import TYPE_CHECKING

from lstmc.pickles import keep_old_names
from lstmc.support.arguments import published
from lstmc.support.compiler_lock import COMPILER_LOCK

__all__ = ["Builder", "Function", "Kind", "Module", "Node", "Op", "TensorType", "Value", "rewrite"]

keep_old_names(__name__)

if TYPE_CHECKING:
    from lstmc.ir.facade import Builder, Function, Kind, Module, Node, Op, TensorType, Value, rewrite
else:
    # A model that is compiled already needs only types and sizes from here, and starts sooner without the rest.

    def __getattr__(name: str) -> object:
        if name not in (*__all__, "graph", "module", "ops", "types"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with COMPILER_LOCK:
            if name not in __all__:
                return importlib.import_module(f"{__name__}.{name}")
            found = getattr(importlib.import_module(f"{__name__}.facade"), name)
        return globals().setdefault(name, published(found, __name__))

    def __dir__() -> list[str]:
        return __all__
