"""What a traced function sees in place of a size that is known only at run time."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.tracing.frames import TraceFrame, current
from lstmc.frontend.tracing.tracer import Tracer, as_size, strong
from lstmc.frontend.tracing.updates import OPERATIONS
from lstmc.ir import TensorType, Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import INT64

# What gives a size, and so can be part of a shape, when it is applied to sizes.
_SIZE_FUNCTIONS: dict[str, Callable[[Any, Any], Dim]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": dims.floor_divide,
    "remainder": operator.mod,
    "minimum": dims.minimum,
    "maximum": dims.maximum,
}


def _size_comparison(name: str, margin: Callable[[Dim], Dim]) -> Callable[..., Any]:
    """A comparison that holds where `margin(self - other)` is not negative."""

    def method(self: Size, other: Any) -> Any:
        if (dim := as_size(other)) is not None:
            sizes, excess = self._frame.builder.sizes, margin(self.dim - dim)
            if (holds := sizes.at_least(excess, 0)) or sizes.at_least(-1, excess):
                return holds
        return OPERATIONS[name](self, other)

    return method


class Size(Tracer):
    """A size that is known only at run time. It acts as a Python integer would, and can also be part of a shape.

    Comparing it gives a bool where the answer is the same for all sizes, and otherwise a traced value.
    """

    __slots__ = ("dim",)

    def __init__(self, dim: Dim, frame: TraceFrame, *, weak: bool = True) -> None:
        self._frame, self.dim, self.weak, self._place = frame.root, dim, weak, None

    @property
    def value(self) -> Value:
        self._check_in_scope(self._frame)
        return current().builder.dim(self.dim)

    @property
    def type(self) -> TensorType:
        return TensorType((), INT64)

    @property
    def is_number(self) -> bool:
        return True

    def strong(self) -> Size:
        return Size(self.dim, self._frame, weak=False)

    def as_size(self) -> Dim:
        self._check_in_scope(self._frame)
        return self.dim

    __ge__ = _size_comparison("greater_equal", lambda excess: excess)
    __gt__ = _size_comparison("greater", lambda excess: excess - 1)
    __le__ = _size_comparison("less_equal", lambda excess: -excess)
    __lt__ = _size_comparison("less", lambda excess: -excess - 1)

    def __neg__(self) -> Any:
        return self * -1

    def __eq__(self, other: object) -> Any:
        if other is None or isinstance(other, str):
            return repr(self) == other
        return (self >= other) & (self <= other) if self._is_comparable(other) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        equal = self == other
        return not equal if isinstance(equal, bool) else OPERATIONS["logical_not"](equal)

    def _is_comparable(self, other: object) -> bool:
        if (dim := as_size(other)) is None:
            return False
        sizes = self._frame.builder.sizes
        return sizes.equal(self.dim, dim) or sizes.at_least(self.dim, dim + 1) or sizes.at_least(dim, self.dim + 1)

    if not TYPE_CHECKING:

        @property
        def __class__(self) -> type:
            """To the user's `isinstance` it is the integer that it stands for."""
            is_ours = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "lstmc"
            return Size if is_ours else int if self.weak else np.int64

    def __repr__(self) -> str:
        return str(self.dim)

    def __format__(self, specification: str = "") -> str:
        return _Symbol(self.dim)

    __str__ = __format__

    def _not_concrete(self, *args: object, **kwargs: object) -> NoReturn:
        raise Error(
            f"the size {self} is dynamic, so Python cannot branch on it, count to it or look it up while tracing; "
            "use lstmc.ops (zeros, arange, scan, where) in place of NumPy, range and `if`, or leave the axis out of "
            "`dynamic`"
        )

    __array__ = __bool__ = __complex__ = __float__ = __hash__ = __index__ = __int__ = __round__ = _not_concrete


class _Symbol(str):
    """The text of a dynamic size. It can be printed, but is not the digits that Python would compare or look up."""

    def _refuse(self, *_: object) -> NoReturn:
        raise Error(f"the size {self} is dynamic, so its text is not known while tracing; leave it out of `dynamic`")

    __eq__ = __ne__ = __hash__ = _refuse


def sized(dim: Dim, frame: TraceFrame) -> int | Size:
    """A dimension as a traced function sees it."""
    dim = frame.builder.sizes.simplify(dim)
    return dim if isinstance(dim, int) else Size(dim, frame)


def is_traced_array(leaf: object) -> bool:
    """A size holds in every frame, and could not be part of a shape once it had been a function's result."""
    return isinstance(leaf, Tracer) and not isinstance(leaf, Size)


def of_sizes(name: str, left: Any, right: Any) -> Any:
    """The operation's result as a size, if both operands are sizes and one is dynamic. Otherwise None."""
    dynamic = next((x for x in (left, right) if isinstance(x, Size)), None)
    if dynamic is None or name not in _SIZE_FUNCTIONS or None in (pair := (as_size(left), as_size(right))):
        return None
    result = sized(_SIZE_FUNCTIONS[name](*pair), dynamic._frame)
    is_weak = all(x.weak if isinstance(x, Size) else not hasattr(x, "dtype") for x in (left, right))
    return result if is_weak else strong(result)


OPERATIONS["_sized"] = sized
