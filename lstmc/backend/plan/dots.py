"""The ways in which a product's innermost loop adds to a vector of sums. All are exact on integers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lstmc.backend.target import Target
from lstmc.ir.types import INT8, UINT8, DType


@dataclass(frozen=True)
class Dot:
    """Each lane gains the products of `depth` neighbouring values of k.

    left: the type in which it reads the left operand; None for that of the sums. As uint8 it is raised by 128.
    is_fused: whether it needs no register between the multiplication and the addition.
    """

    name: str
    depth: int = 1
    left: DType | None = None
    is_fused: bool = False

    @property
    def is_raised(self) -> bool:
        """Each sum then starts from minus 128 times its column's total, which is stored ahead of the weights."""
        return self.left == UINT8


FMA = Dot("fma", is_fused=True)
MULTIPLY_ADD = Dot("multiply and add")
VNNI = Dot("vpdpbusd", 4, UINT8, is_fused=True)
SDOT = Dot("sdot", 4, INT8, is_fused=True)
# x86's multiplication of bytes, vpmaddubsw, is quicker, but saturates its 16-bit sums.
WORD_PAIRS = Dot("pmaddwd", 2, np.dtype("int16"))
# VNNI's sums from VNNI's layout, for the older CPUs that portable code serves.
SPLIT_QUADS = Dot("two pmaddwd", 4, UINT8)
BYTE_PAIRS = Dot("smull", 2, INT8)


def plain_dot(target: Target, dtype: DType) -> Dot:
    """One k at a time, which suits a right operand in any layout."""
    return FMA if target.has_fma and dtype != INT8 else MULTIPLY_ADD


def fastest_dot(target: Target, dtype: DType, depth: int) -> Dot:
    """For a right operand of `depth` rows that is packed at compile time."""
    if dtype != INT8 or depth < 4:
        return plain_dot(target, dtype)
    if target.features & {"avx512vnni", "avxvnni"}:
        return VNNI
    if target.packs_like:
        return SPLIT_QUADS
    return SDOT if "dotprod" in target.features else WORD_PAIRS if target.features & {"sse2", "simd128"} else BYTE_PAIRS
