"""What the planner and the emitters need to know about a CPU."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lstmc.ir.types import Array, DType, computation_dtype

ALIGNMENT = 64  # of the weights, the workspace and each buffer in them

BYTE_DOT_FEATURES = frozenset({"avx512vnni", "avxvnni", "dotprod"})
BFLOAT_DOT_FEATURE = "avx512bf16"


@dataclass(frozen=True)
class Target:
    """A CPU and its system."""

    triple: str
    cpu: str
    features: frozenset[str]  # LLVM's names, of the enabled features only
    vector_bytes: int
    vector_registers: int
    has_fma: bool
    l1_bytes: int = 32 * 1024  # data caches, per core
    l2_bytes: int = 512 * 1024
    fma_ports: int = 2
    # Weights come from L2 and L3 faster as one stream, with no prefetches just ahead, than as several side by side.
    reads_one_stream_fastest: bool = False
    # A float16 conversion is slower if it also loads.
    widens_faster_from_registers: bool = False
    # A fused multiply-add takes denormals at full speed, though a plain multiplication does not.
    has_quick_denormal_fma: bool = False
    architecture: str = "x86_64"
    pointer_bytes: int = 8
    has_float64_fma: bool = False
    has_rounding: bool = False  # to whole numbers
    has_nan_extrema: bool = False  # a minimum and a maximum that keep NaN, and are as quick as any
    converts_float16: bool = False
    # In portable code, the variant whose layout of constant weights all share.
    packs_like: Target | None = None

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def lanes(self, dtype: DType) -> int:
        """How many values of a type one vector register computes on."""
        return self.vector_bytes // max(4, computation_dtype(dtype).itemsize)


def aligned_bytes(size: int, alignment: int = ALIGNMENT) -> Array:
    block = np.empty(size + alignment, np.uint8)
    skip = -block.ctypes.data % alignment
    return block[skip : skip + size]
