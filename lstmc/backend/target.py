"""What the planner and the emitters need to know about a CPU."""

from __future__ import annotations

from dataclasses import dataclass

from lstmc.ir.types import DType, computation_dtype


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]  # LLVM's names, of the enabled features only
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    l1_bytes: int = 32 * 1024  # data caches, per core
    l2_bytes: int = 512 * 1024

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def lanes(self, dtype: DType) -> int:
        """How many values of a type one vector register computes on."""
        return self.vector_bytes // max(4, computation_dtype(dtype).itemsize)
