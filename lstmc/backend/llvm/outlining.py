"""Vector code that is emitted once, as a function, and called wherever it is needed."""

from __future__ import annotations

from collections.abc import Callable

from lstmc.backend.llvm.code import Code
from lstmc.backend.llvm.vector import Vector, mangled
from lstmc.ir.types import DType


def called(function: Callable[..., Vector], result: DType, *operands: Vector) -> Vector:
    """`function(*operands)`, as a call to the module's one copy for vectors of this type."""
    x = operands[0]
    module, name = x.builder.module, f"{function.__name__.lstrip('_')}.{mangled(x.value.type)}"
    if name not in module.globals:
        code = Code(module, name, x.type_of(result), [operand.value.type for operand in operands])
        code.function.attributes.add("noinline")
        params = [Vector(code.b, x.target, arg, like.dtype) for arg, like in zip(code.args, operands, strict=True)]
        code.b.ret(function(*params).value)
    return x.wrap(x.builder.call(module.globals[name], [operand.value for operand in operands]), result)
