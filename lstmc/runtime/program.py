"""What a model asks of whatever made it. The compiler and a loaded library each give these answers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from lstmc.ir.calling.pacing import Pacing
from lstmc.runtime.executable import Executable, Variant

if TYPE_CHECKING:
    from lstmc.ir import Module
    from lstmc.runtime.reports import Export, KernelTime


class Program(Protocol):
    """The source of a model's executables. Its `str` says where they run or lie, as in "on llvm"."""

    @property
    def carry(self) -> Mapping[str, str] | None:
        """The state that it was made to carry, if it was made for streams."""

    @property
    def pacing(self) -> Pacing | None:
        """How it takes time, if it was derived for one block of a stream."""

    @property
    def compiler(self) -> CompilerInterface:
        """What has the graph. Asking for it loads the compiler, or raises where there is no graph."""

    def executable(self, variant: Variant) -> Executable:
        """Makes a variant when it is first needed, and from then on shares it."""

    def for_blocks(self, along: str, carry: Mapping[str, str]) -> Program:
        """The program for one block of the size `along`."""

    def stateful(self) -> Program | None:
        """The program that takes and gives the model's variables, if it has any."""

    def pickled(self, model: Any) -> tuple[Any, ...]:
        """What `__reduce__` returns for a model of this program."""


class CompilerInterface(Protocol):
    """All that needs a model's graph. `Model` has a member of each name, which describes it."""

    module: Module

    @property
    def optimized(self) -> Module: ...

    def dump(self, stage: str) -> str: ...

    def export(self, path: Any, carry: Mapping[str, str], along: str | None, **settings: Any) -> Export: ...

    def profile(self, inputs: Mapping[str, Any], seconds: float) -> list[KernelTime]: ...

    def workspace_bytes(self, inputs: Mapping[str, Any]) -> int: ...
