"""The ways in which a product's innermost loop adds to a vector of sums. All are exact on integers."""

from __future__ import annotations

from dataclasses import dataclass

from lstmc.backend.target import BFLOAT_DOT_FEATURE, Target
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BFLOAT16, INT8, INT16, UINT8, DType, is_float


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
WORD_PAIRS = Dot("pmaddwd", 2, INT16)
# VNNI's sums from VNNI's layout, for the older CPUs that portable code serves.
SPLIT_QUADS = Dot("two pmaddwd", 4, UINT8)
WORD_VNNI = Dot("vpdpwssd", 2, INT16, is_fused=True)
BFLOAT_DOT = Dot("vdpbf16ps", 2, BFLOAT16, is_fused=True)  # it flushes denormals whatever the mode
BYTE_PAIRS = Dot("smull", 2, INT8)


def plain_dot(target: Target, dtype: DType) -> Dot:
    """One k at a time, which suits a right operand in any layout."""
    return FMA if target.has_fma and is_float(dtype) else MULTIPLY_ADD


def fastest_dot(target: Target, dtype: DType, depth: Dim) -> Dot:
    """For a right operand of `depth` rows that is packed for it."""
    has_vnni, has_pmaddwd = target.features & {"avx512vnni", "avxvnni"}, target.features & {"sse2", "simd128"}
    if dtype == INT16 and (depth % 2 == 0 or (isinstance(depth, int) and depth > 1)):
        return WORD_VNNI if has_vnni else WORD_PAIRS
    # An odd depth would multiply an input again, by zero, and so make NaN of an infinity.
    if dtype == BFLOAT16 and depth % 2 == 0 and BFLOAT_DOT_FEATURE in target.features:
        return BFLOAT_DOT
    if dtype != INT8 or not isinstance(depth, int) or depth < 4:
        return plain_dot(target, dtype)
    if has_vnni:
        return VNNI
    if target.packs_like:
        return SPLIT_QUADS
    return SDOT if "dotprod" in target.features else WORD_PAIRS if has_pmaddwd else BYTE_PAIRS
