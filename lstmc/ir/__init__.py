"""The graph IR, and the tools for building and rewriting it."""

from typing import TYPE_CHECKING

from lstmc.pickles import keep_old_names
from lstmc.support.lazy import imported, lazy_names

__all__ = ["Builder", "Function", "Kind", "Module", "Node", "Op", "TensorType", "Value", "rewrite"]

keep_old_names(__name__)

if TYPE_CHECKING:
    from lstmc.ir.facade import Builder, Function, Kind, Module, Node, Op, TensorType, Value, rewrite
else:
    # A model that is compiled already needs only types and sizes from here, and starts sooner without the rest.

    def _find(name: str) -> object:
        return getattr(imported("lstmc.ir.facade"), name) if name in __all__ else imported(f"lstmc.ir.{name}")

    __getattr__ = lazy_names(__name__, {*__all__, "graph", "module", "ops", "types"}, _find)

    def __dir__() -> list[str]:
        return __all__
