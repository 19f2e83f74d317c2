"""The one helper that LLVM calls in WebAssembly, which has no product of 128 bits."""

from __future__ import annotations

from llvmlite import ir

from lstmc.backend.llvm.code import Code
from lstmc.backend.llvm.vector import I64

_I128 = ir.IntType(128)
_HALF = 2**32 - 1


def supply_wide_product(module: ir.Module) -> None:
    """It is weak, so that a C toolchain's own copy may take its place."""
    code = Code(module, "__multi3", _I128, [_I128, _I128])
    code.function.linkage, b = "weak hidden", code.b
    x, y = (code.integer(b.trunc(arg, I64)) for arg in code.args)
    x_top, y_top = (code.integer(b.trunc(b.lshr(arg, _I128(64)), I64)) for arg in code.args)
    (x_low, x_high), (y_low, y_high) = ((word & _HALF, word // 2**32) for word in (x, y))
    first = x_high * y_low + x_low * y_low // 2**32
    second = x_low * y_high + (first & _HALF)
    top = x_high * y_high + first // 2**32 + second // 2**32 + x_top * y + x * y_top
    b.ret(b.or_(b.shl(b.zext(top.value, _I128), _I128(64)), b.zext((x * y).value, _I128)))
