"""The builder's constants and elementwise arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from lstmc.errors import IRError
from lstmc.ir.emitting.scope import Scope
from lstmc.ir.graph import Value
from lstmc.ir.shapes.dims import Dim, as_dim
from lstmc.ir.types import as_dtype, is_float
from lstmc.support.arguments import explained

# A Python number takes the element type of the value beside it.
Operand: TypeAlias = Value | float


def _unary(op: str) -> Callable[[Arithmetic, Value], Value]:
    def method(self: Arithmetic, x: Value) -> Value:
        return self.emit(op, (x,))[0]

    method.__name__ = op
    return explained(method)


def _binary(op: str, *, swapped_as: str = "") -> Callable[[Arithmetic, Operand, Operand], Value]:
    def method(self: Arithmetic, x: Operand, y: Operand) -> Value:
        operands = (y, x) if swapped_as else (x, y)
        return self.emit(op, operands if type(x) is type(y) is Value else self._values(operands))[0]  # type: ignore[arg-type]

    method.__name__ = swapped_as or op
    return explained(method)


class Arithmetic(Scope):
    @explained
    def constant(self, value: ArrayLike, dtype: object = None, *, name: str = "") -> Value:
        """A copy of `value`. Without `dtype`, it has the type that NumPy gives it."""
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(value, None if dtype is None else as_dtype(dtype))
        except (ValueError, TypeError, OverflowError) as error:
            raise IRError(f"cannot make a constant of {value!r}: {error}") from None
        return self.emit("constant", [], {"value": array}, name=name)[0]

    @explained
    def dim(self, size: Dim) -> Value:
        """A size as an int64 scalar."""
        size = self.sizes.simplify(as_dim(size))
        return self.constant(size, "int64") if isinstance(size, int) else self.apply("dim", size=size)

    @explained
    def iota(self, length: Dim) -> Value:
        """0, 1, ..., length - 1, as int64."""
        return self.apply("iota", length=length)

    @explained
    def cast(self, x: Value, dtype: object) -> Value:
        return x if x.dtype == as_dtype(dtype) else self.apply("cast", x, dtype=dtype)

    @explained
    def select(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        return self.apply("select", condition, *self._values((chosen, otherwise)))

    add = _binary("add")
    sub = _binary("sub")
    mul = _binary("mul")
    div = _binary("div")
    rem = _binary("rem")
    pow = _binary("pow")
    maximum = _binary("maximum")
    minimum = _binary("minimum")
    eq = _binary("eq")
    lt = _binary("lt")
    le = _binary("le")
    gt = _binary("lt", swapped_as="gt")
    ge = _binary("le", swapped_as="ge")
    and_ = _binary("and")
    or_ = _binary("or")
    xor = _binary("xor")
    shift_left = _binary("shift_left")
    shift_right = _binary("shift_right")

    not_ = _unary("not")
    neg = _unary("neg")
    abs = _unary("abs")
    floor = _unary("floor")
    round = _unary("round")
    sqrt = _unary("sqrt")
    tanh = _unary("tanh")
    sigmoid = _unary("sigmoid")
    exp = _unary("exp")
    expm1 = _unary("expm1")
    log = _unary("log")
    log1p = _unary("log1p")
    sin = _unary("sin")
    cos = _unary("cos")
    atan = _unary("atan")
    erf = _unary("erf")

    @explained
    def stop_gradient(self, x: Value) -> Value:
        """`x`, as a constant that no gradient flows through."""
        return self.apply("stop_gradient", x) if is_float(x.dtype) else x

    @explained
    def ne(self, x: Operand, y: Operand) -> Value:
        return self.not_(self.eq(x, y))

    @explained
    def ceil(self, x: Value) -> Value:
        return self.neg(self.floor(self.neg(x)))

    @explained
    def sign(self, x: Value) -> Value:
        """-1, 0 or 1, and NaN for NaN. Its derivative is zero everywhere."""
        sign = self.sub(self.cast(self.gt(x, 0), x.dtype), self.cast(self.lt(x, 0), x.dtype))
        return self.select(self.eq(x, x), sign, x) if is_float(x.dtype) else sign

    @explained
    def relu(self, x: Value) -> Value:
        """NaN stays NaN, and the derivative at zero is zero, as in PyTorch."""
        return self.select(self.le(x, 0), 0, x)

    @explained
    def clip(self, x: Value, low: Operand, high: Operand) -> Value:
        """NaN stays NaN, and the derivative at either bound is one, as in PyTorch."""
        raised = self.select(self.lt(x, low), low, x)
        return self.select(self.gt(raised, high), high, raised)

    def _values(self, operands: Sequence[Operand]) -> list[Value]:
        dtype = next((x.dtype for x in operands if isinstance(x, Value)), None)
        if dtype is None:
            raise IRError("at least one operand must be a Value, to give the element type")
        if not is_float(dtype) and any(isinstance(x, float) and not x.is_integer() for x in operands):
            raise IRError(f"a fraction cannot be combined with a value of type {dtype}; cast the value")
        return [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
