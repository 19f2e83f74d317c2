"""The code for each `Dot`: `(sums, factors, weights)` to the new sums. A factor is repeated in every lane."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from lstmc.backend.llvm.vector import UINT16, Vector, call, multiply_add
from lstmc.backend.plan import dots
from lstmc.ir.types import INT16, INT32


def _single(sums: Vector, factors: Vector, weights: Vector) -> Vector:
    return multiply_add(factors, weights, sums) if sums.is_float else sums + factors * weights.astype(INT32)


def _pairs(sums: Vector, factors: Vector, weights: Vector) -> Vector:
    """LLVM knows this pattern as pmaddwd on x86, and as smull and sadalp on Arm."""
    products = factors.astype(INT32) * weights.astype(INT32)
    even, odd = (products.pick(range(n, products.lanes, 2)) for n in (0, 1))
    return sums + (even + odd)


def _split_quads(sums: Vector, factors: Vector, weights: Vector) -> Vector:
    """Each 16-bit word holds two bytes, which shifts part without moving them between lanes."""
    left, right = factors.view(UINT16), weights.view(INT16)
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
    for x, y in ((left & 255, right << 8), (left >> 8, right)):
        if 4 * sums.lanes <= sums.target.vector_bytes:
            pair = x.value, (y >> 8).value
            sums += sums.wrap(call(sums.builder, f"llvm.x86.{name[sums.lanes]}", sums.value.type, pair))
        else:
            sums = _pairs(sums, x.bits, y >> 8)
    return sums


class _BFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


def _bfloat_dot(sums: Vector, factors: Vector, weights: Vector) -> Vector:
    b, pairs = sums.builder, ir.VectorType(_BFloat(), 2 * sums.lanes)
    operands = [sums.value, *(b.bitcast(x.value, pairs) for x in (factors, weights))]
    return sums.wrap(call(b, f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.lanes}", sums.value.type, operands))


def _instruction(name: str) -> Callable[[Vector, Vector, Vector], Vector]:
    def emit(sums: Vector, factors: Vector, weights: Vector) -> Vector:
        operands = [sums.value, factors.value, weights.value]
        return sums.wrap(call(sums.builder, name.format(bits=32 * sums.lanes), sums.value.type, operands))

    return emit


DOTS: dict[dots.Dot, Callable[[Vector, Vector, Vector], Vector]] = {
    dots.FMA: _single,
    dots.MULTIPLY_ADD: _single,
    dots.WORD_PAIRS: _pairs,
    dots.BYTE_PAIRS: _pairs,
    dots.SPLIT_QUADS: _split_quads,
    dots.VNNI: _instruction("llvm.x86.avx512.vpdpbusd.{bits}"),  # AVX-VNNI's too
    dots.WORD_VNNI: _instruction("llvm.x86.avx512.vpdpwssd.{bits}"),
    dots.BFLOAT_DOT: _bfloat_dot,
    dots.SDOT: _instruction("llvm.aarch64.neon.sdot.v4i32.v16i8"),
}
