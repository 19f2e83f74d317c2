"""LLVM vectors with Python's operators, so that math reads as arithmetic.

A value in registers is always `<n x T>`, for any n. Nothing here becomes a library call on any target.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from llvmlite import ir

from lstmc.backend.target import Target
from lstmc.ir.types import BOOL, FLOAT64, INT32, NARROW_FLOATS, UINT8, Array, DType, computation_dtype, is_float

I32, I64 = ir.IntType(32), ir.IntType(64)
UINT16 = np.dtype("uint16")

Operand: TypeAlias = "Vector | float"


@functools.cache
def register_type(dtype: DType) -> ir.Type:
    """The type of one lane. Narrow floats are held as the float32 of the same value."""
    if is_float(dtype):
        return ir.DoubleType() if dtype == FLOAT64 else ir.FloatType()
    return ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)


@functools.cache
def storage_dtype(dtype: DType) -> DType:
    """The type of one element in memory, where a bool is a byte and a narrow float is its bits."""
    return UINT8 if dtype == BOOL else UINT16 if dtype in NARROW_FLOATS else dtype


def storage_type(dtype: DType) -> ir.Type:
    return register_type(storage_dtype(dtype))


def constant_vector(value: Array | float, dtype: DType, lanes: int) -> ir.Constant:
    element = register_type(dtype)
    if is_float(dtype):
        with np.errstate(over="ignore"):
            scalar = element(float(np.asarray(value).astype(computation_dtype(dtype)).astype(dtype)))
    else:
        scalar = element(int(value))
    return _Splat(ir.VectorType(element, lanes), scalar)


class _Splat(ir.Constant):  # type: ignore[misc]
    """Printed once and not lane by lane, since printing and parsing are much of the compile time."""

    def _get_reference(self) -> str:
        return f"splat ({self.constant[0]})"


def call(builder: ir.IRBuilder, name: str, result_type: ir.Type, args: Sequence[ir.Value]) -> ir.Value:
    """Call an intrinsic by its full name, declaring it on first use."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result_type, [arg.type for arg in args]), name)
    return builder.call(function, args)


def intrinsic(builder: ir.IRBuilder, name: str, result_type: ir.Type, args: Sequence[ir.Value]) -> ir.Value:
    """Call an intrinsic that is overloaded on its result type, such as "llvm.fmuladd"."""
    return call(builder, f"{name}.{mangled(result_type)}", result_type, args)


@functools.lru_cache(maxsize=1024)
def _mask(lanes: tuple[int, ...]) -> ir.Constant:
    return ir.VectorType(I32, len(lanes))(lanes if any(lanes) else None)


def mangled(type: ir.Type) -> str:
    if isinstance(type, ir.VectorType):
        return f"v{type.count}{mangled(type.element)}"
    return str(type.intrinsic_name)


@dataclass(frozen=True, eq=False)
class Vector:
    """A value, with the place where operations on it are emitted. A Python number beside it takes its type."""

    builder: ir.IRBuilder
    target: Target
    value: ir.Value
    dtype: DType  # never a narrow float

    @property
    def lanes(self) -> int:
        return int(self.value.type.count)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_signed(self) -> bool:
        return self.dtype.kind == "i"

    @property
    def width(self) -> int:
        return 8 * self.dtype.itemsize

    def wrap(self, value: ir.Value, dtype: DType | None = None) -> Vector:
        return Vector(self.builder, self.target, value, self.dtype if dtype is None else dtype)

    def like(self, other: Operand) -> Vector:
        return other if isinstance(other, Vector) else self.wrap(constant_vector(other, self.dtype, self.lanes))

    def type_of(self, dtype: DType) -> ir.VectorType:
        return ir.VectorType(register_type(dtype), self.lanes)

    def apply(self, instruction: str, other: Operand) -> Vector:
        return self.wrap(getattr(self.builder, instruction)(self.value, self.like(other).value))

    def intrinsic(self, name: str, *others: Operand) -> Vector:
        args = [self.value, *(self.like(other).value for other in others)]
        return self.wrap(intrinsic(self.builder, f"llvm.{name}", self.value.type, args))

    def view(self, dtype: DType) -> Vector:
        """The same bits as another type, in as many lanes as they fill."""
        result = ir.VectorType(register_type(dtype), self.lanes * self.dtype.itemsize // dtype.itemsize)
        return self.wrap(self.builder.bitcast(self.value, result), dtype)

    def pick(self, places: Iterable[int], second: Vector | None = None) -> Vector:
        """The lanes at `places`, which count through this vector and then `second`."""
        if (places := tuple(places)) == tuple(range(self.lanes)):
            return self
        other = second.value if second else self.value.type(ir.Undefined)
        return self.wrap(self.builder.shuffle_vector(self.value, other, _mask(places)))

    def lane(self, number: int) -> ir.Value:
        return self.builder.extract_element(self.value, I32(number))

    @property
    def bits(self) -> Vector:
        return self.view(np.dtype(f"i{self.dtype.itemsize}"))

    def astype(self, dtype: DType) -> Vector:
        """Integers wrap. Floats become integers by truncation, saturating, with NaN as zero."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return ~self.equals(0)
        result = self.type_of(dtype)
        if result == self.value.type:
            return self.wrap(self.value, dtype)
        if self.is_float and not is_float(dtype) and dtype.itemsize < 4 and self.target.is_x86:
            # LLVM would convert lane by lane. The second clamp lets it narrow by packing.
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            inside = where(self.is_nan(), 0, self.clamp(low, high))
            whole = self.wrap(self.builder.fptosi(inside.value, self.type_of(INT32)), INT32)
            return whole.clamp(low, high).astype(dtype)
        if self.is_float and not is_float(dtype):
            name = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat.{mangled(result)}.{mangled(self.value.type)}"
            return self.wrap(call(self.builder, name, result, [self.value]), dtype)
        if self.is_float:
            instruction = "fpext" if dtype == FLOAT64 else "fptrunc"
        elif is_float(dtype):
            instruction = "sitofp" if self.is_signed else "uitofp"
        else:
            instruction = "trunc" if dtype.itemsize < self.dtype.itemsize else "sext" if self.is_signed else "zext"
        return self.wrap(getattr(self.builder, instruction)(self.value, result), dtype)

    def __add__(self, other: Operand) -> Vector:
        return self.apply("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Vector:
        return self.apply("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Operand) -> Vector:
        if self.is_float and self.target.has_quick_denormal_fma:
            # Adding -0 changes no bit. The fence keeps LLVM from dropping it for that reason.
            return self.intrinsic("fma", other, self.like(-0.0).intrinsic("arithmetic.fence"))
        return self.apply("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Operand) -> Vector:
        return self.apply("fdiv", other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Vector:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Vector:
        return self.like(other) / self

    def __neg__(self) -> Vector:
        return self.wrap(self.builder.fneg(self.value)) if self.is_float else 0 - self

    def __abs__(self) -> Vector:
        if self.is_float:
            return self.intrinsic("fabs")
        return where(self < 0, -self, self) if self.is_signed else self

    def __and__(self, other: Operand) -> Vector:
        return self.apply("and_", other)

    def __or__(self, other: Operand) -> Vector:
        return self.apply("or_", other)

    def __xor__(self, other: Operand) -> Vector:
        return self.apply("xor", other)

    def __invert__(self) -> Vector:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __lshift__(self, count: Operand) -> Vector:
        return self.apply("shl", count)

    def __rshift__(self, count: Operand) -> Vector:
        return self.apply("ashr" if self.is_signed else "lshr", count)

    def _compare(self, relation: str, other: Operand) -> Vector:
        """False where either side is NaN."""
        b = self.builder
        compare = b.fcmp_ordered if self.is_float else b.icmp_signed if self.is_signed else b.icmp_unsigned
        return self.wrap(compare(relation, self.value, self.like(other).value), BOOL)

    def equals(self, other: Operand) -> Vector:
        return self._compare("==", other)

    def __lt__(self, other: Operand) -> Vector:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Vector:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Vector:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Vector:
        return self._compare(">=", other)

    @property
    def fuses(self) -> bool:
        return self.target.has_float64_fma if self.dtype == FLOAT64 else self.target.has_fma

    def any(self) -> ir.Value:
        """Whether any lane of a bool vector is true, as a condition to branch on."""
        return call(self.builder, f"llvm.vector.reduce.or.{mangled(self.value.type)}", ir.IntType(1), [self.value])

    def is_nan(self) -> Vector:
        return ~self.equals(self)

    def at_least(self, bound: Operand) -> Vector:
        """One instruction, which keeps a NaN in `self`. A NaN in the bound may be lost."""
        if self.is_float and self.target.has_nan_extrema:
            return self.intrinsic("maximum", bound)
        return where(self < bound, bound, self)

    def at_most(self, bound: Operand) -> Vector:
        if self.is_float and self.target.has_nan_extrema:
            return self.intrinsic("minimum", bound)
        return where(self > bound, bound, self)

    def clamp(self, low: float, high: float) -> Vector:
        # In the other order, AVX-512 code for a product with a value clamped to 1 takes two more instructions.
        return self.at_most(high).at_least(low)

    def with_sign_of(self, other: Vector) -> Vector:
        return self.intrinsic("copysign", other)


def where(condition: Vector, chosen: Operand, other: Operand) -> Vector:
    model = chosen if isinstance(chosen, Vector) else other
    assert isinstance(model, Vector), "one of the choices must give the type"
    return model.wrap(model.builder.select(condition.value, model.like(chosen).value, model.like(other).value))


def multiply_add(x: Vector, factor: Operand, addend: Operand) -> Vector:
    """Rounds once where the CPU can. That is decided here, so that it cannot vary with LLVM's choices."""
    return x.intrinsic("fma", factor, addend) if x.fuses else x * factor + addend
