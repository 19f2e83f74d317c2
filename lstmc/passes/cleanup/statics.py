"""What small values, such as shapes, counters and conditions, hold as far as that is known at compile time.

The nodes behind a value are evaluated on demand. An element is then a number, an expression in the sizes, or None
where it is unknown. A condition on sizes is an expression too, whose value is 0 or 1.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmc.ir import ops
from lstmc.ir.graph import Node, Value
from lstmc.ir.ops import Kind
from lstmc.ir.ops.elementwise import convert
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, SymbolicDim
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType, is_float

_MOST_NUMBERS = 2**12
_MOST_EXPRESSIONS = 2**8

# A size times 0.75 is exact. Times the float nearest to 0.1 it is rounded, which no size expression can follow.
_EXACT_DENOMINATORS = [2**power for power in range(9)]

# Up to here each type holds every integer exactly. No size comes near the limits of the 64-bit types.
_EXACT_UP_TO = {INT32: 2**31 - 1, FLOAT32: 2**24, INT64: None, FLOAT64: None, BOOL: None}


@dataclass(frozen=True)
class _Ratio:
    """A float quotient. Rounding cannot carry it across an integer, so its floor is known, though it is not."""

    numerator: Dim
    denominator: int


class Statics:
    """`captures` maps a body's stand-ins to the outer values. `seeds` gives the contents of chosen scalars.

    A size that passes through int32 or float32 must fit there. With `assume`, that becomes a size constraint.
    """

    def __init__(
        self,
        sizes: Sizes,
        captures: Mapping[Value, Value],
        seeds: Mapping[Value, Dim] | None = None,
        *,
        assume: bool = True,
    ) -> None:
        self._sizes, self._captures = sizes, captures
        self._at_least = sizes.assume_at_least if assume else self._proves
        self._known: dict[Value, Array | None] = {
            value: np.full(self._shape(value) or (), seed, object) for value, seed in (seeds or {}).items()
        }

    def contents(self, value: Value) -> Array | None:
        """An array of the value's own type if it is all numbers, else of objects. None if any part is unknown."""
        pending = [value]
        while pending:
            if pending[-1] in self._known:
                pending.pop()
            elif waiting := [source for source in self._sources(pending[-1]) if source not in self._known]:
                pending += waiting
            else:
                self._known[pending[-1]] = self._evaluate(pending[-1])
        known = self._settled(self._known[value], value.dtype)
        if known is not None and known.dtype == object and not all(isinstance(x, Dim) for x in known.flat):
            return None
        return known

    def integer(self, value: Value) -> Dim | None:
        """Return the one element of `value`, if that is known and is a whole number. A bool is 0 or 1."""
        known = self.contents(value) if self._sizes.simplify(value.type.size) == 1 else None
        element = None if known is None else _elements(known).item()
        return element if isinstance(element, Dim) else None

    def causes(self, value: Value) -> tuple[list[Value], list[str]]:
        """The parameters whose contents, and the symbols whose values, keep `value` from being plain numbers."""
        params: list[Value] = []
        symbols: list[str] = []
        pending, seen = [value], {value}
        while pending:
            current = pending.pop()
            known = self.contents(current)
            if known is not None:
                symbols += [name for x in known.flat for name in dims.symbols(x)] if known.dtype == object else []
                continue
            symbols += [name for size in current.shape for name in dims.symbols(self._sizes.simplify(size))]
            if current in self._captures or current.producer:
                sources = current.producer.operands if current.producer else [self._captures[current]]
                pending += [source for source in sources if source not in seen]
                seen.update(sources)
            else:
                params.append(current)
        return list(dict.fromkeys(params)), list(dict.fromkeys(symbols))

    def _shape(self, value: Value) -> tuple[int, ...] | None:
        """The shape, if it is static and small enough to evaluate."""
        shape = tuple(size for size in self._sizes.simplify_type(value.type).shape if isinstance(size, int))
        return shape if len(shape) == value.rank and math.prod(filter(None, shape)) <= _MOST_NUMBERS else None

    def _sources(self, value: Value) -> tuple[Value, ...]:
        if value in self._captures:
            return (self._captures[value],)
        node = value.producer
        if not node or not node.op.evaluate or self._shape(value) is None:
            return ()
        return node.operands[1:] if node.op is ops.CHECK else node.operands

    def _evaluate(self, value: Value) -> Array | None:
        node, sources = value.producer, self._sources(value)
        if value in self._captures or (node and node.op is ops.CHECK and sources):
            # A check stays in the module, so a run that gets past it has this value.
            return self._known[sources[0]]
        if value.constant is not None:
            return value.constant
        shape = self._shape(value)
        if not node or not node.op.evaluate or shape is None:
            return None
        attrs = {name: self._simplified(attribute) for name, attribute in node.attrs.items()}
        if node.op is ops.DIM:
            return self._settled(np.array(attrs["size"], object), INT64)
        operands = [self._settled(self._known[source], source.dtype) for source in sources]
        if any(isinstance(attribute, SymbolicDim) for attribute in attrs.values()):
            return None
        if all(x is not None and x.dtype != object for x in operands):
            with np.errstate(all="ignore"):
                return convert(np.asarray(node.op.evaluate(*operands, **attrs)), value.dtype)
        shapes = [self._shape(source) for source in sources]
        if all(x is None for x in operands) or any(
            s is None or math.prod(s) > _MOST_EXPRESSIONS for s in [shape, *shapes]
        ):
            return None
        elements = [
            np.full(s or (), None) if x is None else _elements(x) for x, s in zip(operands, shapes, strict=True)
        ]
        return self._symbolic(node, elements, operands, attrs)

    def _symbolic(self, node: Node, elements: list[Array], operands: list[Array | None], attrs: Any) -> Array | None:
        assert node.op.evaluate
        if node.op.kind in (Kind.VIEW, Kind.CONCATENATION):
            return np.asarray(node.op.evaluate(*elements, **attrs), object)
        if node.op is ops.GATHER and operands[1] is not None and operands[1].dtype != object:
            return np.asarray(node.op.evaluate(elements[0], operands[1], **attrs), object)
        if node.op.kind is Kind.ELEMENTWISE:
            element = functools.partial(self._element, node.op, node.result.dtype)
            return np.asarray(np.frompyfunc(element, len(elements), 1)(*elements), object)
        if node.op.kind is Kind.REDUCTION and elements[0].size:
            fold = np.frompyfunc(functools.partial(self._element, ops.FOLDS[node.op][0], node.result.dtype), 2, 1)
            return functools.reduce(
                lambda x, axis: np.asarray(fold.reduce(x, axis), object), reversed(attrs["axes"]), elements[0]
            )
        return None

    def _element(self, op: ops.Op, dtype: DType, *xs: Any) -> Dim | _Ratio | None:
        if op is ops.SELECT and isinstance(xs[0], int):
            return xs[2 - xs[0]]  # type: ignore[no-any-return]
        if None in xs:
            return None
        if op in (ops.DIV, ops.REM) and isinstance(xs[1], int) and xs[1] < 0 and not isinstance(xs[0], _Ratio):
            xs = -xs[0] if op is ops.DIV else xs[0], -xs[1]
        if any(isinstance(x, _Ratio) for x in xs):
            result = self._with_ratio(op, dtype, *xs)
        elif op is ops.CAST:
            result = 1 - self._equal(xs[0], 0) if dtype == BOOL else xs[0]
        elif op in (ops.LT, ops.LE, ops.EQ):
            result = self._equal(*xs) if op is ops.EQ else self._less(xs[0], xs[1] + int(op is ops.LE))
        elif op is ops.DIV and is_float(dtype):
            result = _Ratio(*xs) if isinstance(xs[1], int) and xs[1] > 0 else None
        elif op in (ops.DIV, ops.REM):
            quotient = self._truncated(*xs)
            result = quotient if op is ops.DIV or quotient is None else xs[0] - quotient * xs[1]
        elif op in _LOGIC:
            result = _LOGIC[op](*xs) if dtype == BOOL else None
        else:
            result = _ARITHMETIC[op](*xs) if op in _ARITHMETIC else None
        if result is None or not self.fits(result.numerator if isinstance(result, _Ratio) else result, dtype):
            return None
        return result if isinstance(result, _Ratio) else self._sizes.simplify(result)

    def _proves(self, larger: Dim, smaller: Dim) -> bool:
        return self._sizes.at_least(larger, smaller)

    def _less(self, x: Dim, y: Dim) -> Dim:
        if self._proves(y, x + 1):
            return 1
        return 0 if self._proves(x, y) else dims.minimum(dims.maximum(y - x, 0), 1)

    def _equal(self, x: Dim, y: Dim) -> Dim:
        below, above = self._less(x, y), self._less(y, x)
        return 0 if 1 in (below, above) else 1 - below - above

    def _with_ratio(self, op: ops.Op, dtype: DType, *xs: Any) -> Dim | _Ratio | None:
        ratio, other = xs[0], xs[-1]
        if not isinstance(ratio, _Ratio):
            ratio, other = other, ratio
        if op is ops.MUL and not isinstance(other, _Ratio) and ratio.denominator in _EXACT_DENOMINATORS:
            return _Ratio(ratio.numerator * other, ratio.denominator)
        if op is ops.NEG:
            return _Ratio(-ratio.numerator, ratio.denominator)
        if op is ops.FLOOR:
            return dims.floor_divide(ratio.numerator, ratio.denominator)
        if op is ops.CAST and dtype != BOOL:
            return ratio if is_float(dtype) else self._truncated(ratio.numerator, ratio.denominator)
        return None

    def _truncated(self, dividend: Dim, divisor: Dim) -> Dim | None:
        """The quotient rounded toward zero. The dividend may have either sign."""
        if divisor == 0 or not self._sizes.at_least(divisor, 0):
            return None
        if (exact := dims.exact_quotient(dividend, divisor)) is not None and self._at_least(divisor, 1):
            return exact
        return dims.maximum(dividend, 0) // divisor - dims.maximum(-dividend, 0) // divisor

    def fits(self, size: Dim, dtype: DType) -> bool:
        """Tell whether `dtype` holds `size` exactly."""
        if dtype not in _EXACT_UP_TO:
            return False
        limit = _EXACT_UP_TO[dtype]
        if limit is None:
            return all(abs(factor) < 2**53 for _, factor in dims.terms(size))
        return self._at_least(limit, size) and self._at_least(size, -limit)

    def _settled(self, known: Array | None, dtype: DType) -> Array | None:
        """`known` in the light of the latest constraints, which may have turned its expressions into numbers."""
        if known is None or known.dtype != object:
            return known
        known = np.asarray(np.frompyfunc(self._simplified, 1, 1)(known), object)
        return known.astype(dtype) if all(isinstance(x, int) for x in known.flat) else known

    def _simplified(self, item: Any) -> Any:
        return dims.map_within(item, self._sizes.simplify)


def _elements(array: Array) -> Array:
    def element(number: Any) -> Dim | _Ratio | None:
        if not isinstance(number, float):
            return int(number)
        if not math.isfinite(number):
            return None
        return int(number) if number.is_integer() else _Ratio(*number.as_integer_ratio())

    if array.dtype == object:
        return array
    numbers = array.astype(FLOAT64) if is_float(array.dtype) else array
    return np.asarray(np.frompyfunc(element, 1, 1)(numbers.astype(object)), object)


_ARITHMETIC: dict[ops.Op, Callable[..., Dim]] = {
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.NEG: operator.neg,
    ops.ABS: lambda x: dims.maximum(x, -x),
    ops.MINIMUM: dims.minimum,
    ops.MAXIMUM: dims.maximum,
    ops.FLOOR: lambda x: x,
    ops.ROUND: lambda x: x,
    ops.SELECT: lambda condition, x, y: y + condition * (x - y),
}
_LOGIC: dict[ops.Op, Callable[..., Dim]] = {
    ops.AND: dims.minimum,
    ops.OR: dims.maximum,
    ops.XOR: lambda x, y: dims.maximum(x - y, y - x),
    ops.NOT: lambda x: 1 - x,
}
