"""What a traced function sees in place of an array."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from lstmc.errors import Error, suggestion
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.aliasing import Place, Storage, stand_in
from lstmc.frontend.tracing.frames import TraceFrame, active, current
from lstmc.frontend.tracing.updates import OPERATIONS as OPERATIONS
from lstmc.frontend.tracing.updates import At
from lstmc.ir import Module, TensorType, Value
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import INT64, Array, DType, is_float, is_integer

_NUMPY_SYNONYMS = {
    "amax": "max",
    "amin": "min",
    "around": "round",
    "copy": "asarray",
    "fabs": "absolute",
    "matmul": "_numpy_matmul",
    "rint": "round",
}


# For the methods of PyTorch's and JAX's arrays whose names do not lead to ours.
_REMEDIES = {
    "chunk": "use lstmc.ops.split",
    "detach": "use lstmc.ops.stop_gradient",
    "permute": "use .transpose",
    "to": "use .astype",
    "unsqueeze": "use lstmc.ops.expand_dims",
    "view": "use .reshape or .astype",
}

# The functions of NumPy that give views.
_VIEWING = {"expand_dims", "ravel", "reshape", "squeeze"} | {"flip", "moveaxis", "swapaxes", "transpose"}
_VIEWING |= {"broadcast_to", "split", "unstack"}


class _NoAttribute(Error, AttributeError):
    """`hasattr` and NumPy's protocols need an AttributeError."""


def _method(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: OPERATIONS[name](*args, **kwargs)


def _operators(name: str) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    """An operator, its reflection, and its form in place."""

    def in_place(self: Tracer, other: Any) -> Any:
        if self.is_number or current().in_op:
            return NotImplemented
        result = OPERATIONS[name](self, other)
        if self.ndim and any(kind(self.dtype) and kind(result.dtype) for kind in (is_float, is_integer)):
            result = result.astype(self.dtype)
        result._place = self.place.updated(current())
        return result

    return _operator(name), _operator(name, reflected=True), in_place


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Tracer, other: Any) -> Any:
        if name == "multiply" and isinstance(other, list | tuple) and self.weak:
            self._not_concrete()  # Python would repeat the sequence
        return OPERATIONS[name](other, self) if reflected else OPERATIONS[name](self, other)

    return method


def _view(name: str, in_numpy: Callable[..., Any], x: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    """The operation's result, marked as the views that `in_numpy` would give. Taking one reads no elements."""
    is_copy = any(isinstance(leaf, Tracer) and leaf.ndim for leaf in trees.flatten(args)[0])
    if is_copy or x.is_number:
        return OPERATIONS[name](x, *args, **kwargs)
    x._check_in_scope(x._frame)
    result = OPERATIONS[name](Tracer(x._value), *args, **kwargs)

    def viewed(array: Array, size: int) -> Any:
        """For a single element too, which NumPy would copy."""
        given = [_with_sizes(argument, size) for argument in args]
        is_element = name == "getitem" and not result.ndim
        return array[(*np.index_exp[given[0]], ...)] if is_element else in_numpy(array, *given, **kwargs)

    if not isinstance(result, Tracer):
        for index, part in enumerate(result):
            part._place = x.place.viewed(lambda *args, index=index: viewed(*args)[index])
    elif result.ndim:
        result._place = x.place.viewed(viewed)
    else:
        x.place.viewed(viewed).read()
    return result


def _with_sizes(argument: Any, size: int) -> Any:
    """With `size` for each symbol."""
    if isinstance(argument, Tracer) and (dim := argument.as_size()) is not None:
        return stand_in(dim, size)
    if isinstance(argument, slice):
        return slice(*_with_sizes((argument.start, argument.stop, argument.step), size))
    return type(argument)(_with_sizes(x, size) for x in argument) if type(argument) in (tuple, list) else argument


def _viewing(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: _view(name, getattr(np, name), *args, **kwargs)


class Tracer:
    """An array whose type is known while tracing, but whose elements are not.

    A `weak` one stands for a Python number: as in NumPy, it takes the element type of the array that it meets.
    """

    __slots__ = ("_frame", "_place", "_value", "weak")

    def __init__(self, value: Value, *, weak: bool = False) -> None:
        self._frame, self._value, self.weak = current(), value, weak
        self._place: Place | None = None

    @property
    def value(self) -> Value:
        self._check_in_scope(self._frame)
        if self._place:
            self._place.read()
        return self._value

    @property
    def place(self) -> Place:
        self._place = self._place or Place(Storage(self.type.shape, self._frame))
        return self._place

    def standing_as(self, value: Value) -> Tracer:
        """The same array, as another value of the graph."""
        alias = Tracer(value, weak=self.weak)
        alias._place = self.place
        return alias

    @property
    def is_number(self) -> bool:
        """Whether it stands for a Python number or a size, which nothing can view or update in place."""
        return self.weak

    def strong(self) -> Tracer:
        """The same value, with a type that it keeps beside an array."""
        return Tracer(self.value) if self.weak else self

    def as_size(self) -> Dim | None:
        return None

    @property
    def type(self) -> TensorType:
        return self._frame.builder.sizes.simplify_type(self._value.type)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(OPERATIONS["_sized"](dim, self._frame) for dim in self.type.shape)

    @property
    def ndim(self) -> int:
        return self.type.rank

    @property
    def size(self) -> Any:
        return OPERATIONS["_sized"](self.type.size, self._frame)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("_numpy_matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __lt__, __gt__ = _operators("less")[:2]
    __le__, __ge__ = _operators("less_equal")[:2]
    __neg__, __pos__, __abs__, __invert__ = map(_method, ("negative", "positive", "absolute", "invert"))

    all, any, argmax, argmin, cumsum = map(_method, ("all", "any", "argmax", "argmin", "cumsum"))
    cumprod = _method("cumprod")
    max, mean, min, prod, std, sum, var = map(_method, ("max", "mean", "min", "prod", "std", "sum", "var"))
    argsort, clip, dot, repeat, round, take = map(_method, ("argsort", "clip", "dot", "repeat", "round", "take"))
    ravel, squeeze, swapaxes = map(_viewing, ("ravel", "squeeze", "swapaxes"))
    flatten, T = _method("ravel"), property(_viewing("transpose"))
    at = property(At)
    mT = property(lambda self: self.swapaxes(-1, -2))

    def __getitem__(self, index: Any) -> Any:
        return _view("getitem", operator.getitem, self, index)

    def astype(self, dtype: Any, **options: Any) -> Any:
        result = OPERATIONS["astype"](self, dtype, **options)
        return self if options.get("copy") is False and result.dtype == self.dtype and not self.weak else result

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return _viewing("reshape")(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any, **options: Any) -> Any:
        return _viewing("transpose")(self, axes[0] if len(axes) == 1 else axes or None, **options)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def copy(self) -> Tracer:
        return self if self.is_number else Tracer(self.value)

    def __deepcopy__(self, memo: object) -> Tracer:
        return self.copy()

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else OPERATIONS["equal"](self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else OPERATIONS["not_equal"](self, other)

    def __len__(self) -> int:
        if self.ndim == 0:
            raise Error(f"{self!r} has no axes, so it has no length and cannot be iterated")
        if not isinstance(length := self.shape[0], int):
            raise Error(
                f"the length of {self!r} is known only at run time; use .shape[0] in place of len(), "
                "and lstmc.ops.scan in place of a for loop"
            )
        return length

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise Error(
            f"Python cannot branch on {self!r}, as its value is not known while tracing; use lstmc.ops.where in "
            "place of `if`, lstmc.ops.maximum in place of max(), or name the argument in static_argnames"
        )

    def _not_concrete(self, *args: object, **kwargs: object) -> NoReturn:
        raise Error(
            f"{self!r} cannot become a Python number or a NumPy array, as its value is not known while tracing; "
            "use lstmc.ops in place of math and NumPy (ops.take to index an array, ops.scan to loop), "
            "or name the argument in static_argnames"
        )

    __array__ = __complex__ = __float__ = __index__ = __int__ = __round__ = item = tolist = _not_concrete

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise Error("a traced array cannot be assigned to; make a new one with x.at[index].set(value)")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            raise Error("a traced value cannot be written into a NumPy array; write `a = a + x`, not `a += x`")
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _call_for_numpy(name, inputs, kwargs)

    def __array_function__(self, function: Any, types: object, args: Any, kwargs: Any) -> Any:
        if function.__name__ in ("ndim", "shape", "size") and len(args) == 1 and not kwargs:
            return getattr(self, function.__name__)
        return _call_for_numpy(f"{function.__module__}.{function.__name__}".removeprefix("numpy."), args, kwargs)

    def __apply_module__(self, module: Module, inputs: Mapping[str, Any]) -> Any:
        return OPERATIONS["call_module"](module, inputs)

    if not TYPE_CHECKING:  # the type checker would accept every attribute

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_") or hasattr(type(self), name):
                return object.__getattribute__(self, name)  # fails as it did, for a probe or for a fault of ours
            remedy = "use a function of lstmc.ops, which has NumPy's names" + suggestion(name, OPERATIONS)
            raise _NoAttribute(f"a traced array has no attribute {name!r}; {_REMEDIES.get(name, remedy)}")

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"<traced {self.type}>"

    def _check_in_scope(self, home: TraceFrame) -> None:
        if not (active.frame and active.frame.sees(home)):
            raise Error(
                f"{self!r} has leaked out of the jit, grad, trace or scan that made it; return it from that "
                "function, rather than keeping it in an outer variable or passing it to another thread"
            )


def traced_like(values: Iterable[Value], models: Iterable[Tracer]) -> list[Tracer]:
    """Wrap each value, as a Python number if its model is one."""
    return [Tracer(value, weak=model.weak) for value, model in zip(values, models, strict=True)]


def as_size(value: object) -> Dim | None:
    """The dimension that `value` stands for, if it is an integer that is known while tracing, or a `Size`."""
    if isinstance(value, Tracer):
        return value.as_size()
    try:
        return None if isinstance(value, bool) else operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        return None


def _call_for_numpy(name: str, args: Any, kwargs: Any) -> Any:
    function = OPERATIONS.get(_NUMPY_SYNONYMS.get(name, name))
    if function is None:
        raise Error(f"numpy.{name} cannot be traced; write it with lstmc.ops{suggestion(name, OPERATIONS)}")
    if name in _VIEWING and args and isinstance(args[0], Tracer):
        function = _viewing(name)
    return strong(function(*args, **kwargs))


def strong(result: Any) -> Any:
    """Even from Python's numbers NumPy makes a scalar of its own, which keeps its type beside an array."""
    if isinstance(result, Tracer):
        return result.strong()
    return INT64.type(result) if type(result) is int else result
