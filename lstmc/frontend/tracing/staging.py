"""The way into a graph for arrays and numbers, and the way out of it for an operation that runs eagerly."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, ParamSpec

import numpy as np

from lstmc.errors import Error, IRError
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.frames import TraceFrame, active, builder, current, entered
from lstmc.frontend.tracing.sizes import Size
from lstmc.frontend.tracing.tracer import OPERATIONS, Tracer, as_size
from lstmc.frontend.tracing.updates import EagerArray
from lstmc.ir import Builder, Value
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.calling.signature import to_numpy
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import Array, as_dtype
from lstmc.support.arguments import SYMPTOMS, check_arguments

P = ParamSpec("P")


def operation(function: Callable[P, Any]) -> Callable[P, Any]:
    """Make `function`, which adds nodes to `builder()` and returns values or tracers, callable from anywhere.

    Under a trace its results are tracers. Otherwise it gets a graph of its own, which is evaluated at once.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        frame = active.frame
        if frame is None:
            return _eagerly(lambda: call(*args, **kwargs))
        if frame.in_op:
            return _traced(function(*args, **kwargs))
        frame.in_op = True
        try:
            with frame.builder.at(_user_line()):
                return _traced(function(*args, **kwargs))
        except SYMPTOMS:
            check_arguments(function, args, kwargs)
            raise
        finally:
            frame.in_op = False

    return call


def op(function: Callable[P, Any]) -> Callable[P, Any]:
    """A public `operation`. `lstmc.ops` takes it from its module's `__all__`, and traced values find it by name."""
    vars(sys.modules[function.__module__]).setdefault("__all__", []).append(function.__name__)
    return private_op(function)


def private_op(function: Callable[P, Any]) -> Callable[P, Any]:
    """An `operation` that only the methods of traced values, and NumPy's functions, reach by its name."""
    OPERATIONS[function.__name__] = call = operation(function)
    return call


def named_op(function: Callable[..., Any], name: str, doc: str) -> Callable[..., Any]:
    """Make an `op` of a function that a factory has built, and that has no name or docstring of its own."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return op(function)


def _traced(result: Any) -> Any:
    """As they do eagerly, operations give arrays of their own."""
    if isinstance(result, Tracer):
        return result.copy()
    return Tracer(result) if isinstance(result, Value) else trees.map_leaves(_traced_leaf, result)


def _traced_leaf(leaf: Any) -> Any:
    return _traced(leaf) if isinstance(leaf, Tracer | Value) else leaf


def _eagerly(compute: Callable[[], Any]) -> Any:
    with entered(TraceFrame(Builder())) as b:
        leaves, structure = trees.flatten(compute())
        function = b.function([leaf.value for leaf in leaves if isinstance(leaf, Tracer)])
    arrays = iter(Evaluator(constraints=b.sizes.constraints).function(function, []))
    return structure.unflatten(concrete(next(arrays), x.weak) if isinstance(x, Tracer) else x for x in leaves)


def concrete(array: Array, weak: bool) -> Any:
    """A result as the caller gets it: a Python number, or an array of their own."""
    return array.item() if weak else np.array(array, order="C").view(EagerArray)


def _user_line() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("lstmc", "numpy"):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def is_number(x: object) -> bool:
    """Whether `x` is one of Python's numbers. NumPy's float64 is a `float` too, but it keeps its type."""
    return isinstance(x, int | float) and not isinstance(x, np.generic)


def is_static(leaf: object) -> bool:
    """Whether a leaf of an argument or a result stays in Python, outside the graph."""
    return leaf is None or isinstance(leaf, bool | str)


def numeric_array(x: object, what: str = "an operand") -> Array:
    """An array, a number, a nested list or a CPU tensor as a NumPy array of a supported type. It may share memory."""
    array = to_numpy(x, what)
    try:
        return array.astype(as_dtype(array.dtype), copy=False)
    except IRError:
        found = f"an array of {x.dtype}" if isinstance(x, np.ndarray) else type(x).__name__
        found = "an integer too large for 64 bits" if isinstance(x, int) else found
        raise Error(f"{what} must be an array of real numbers or bools, not {found}") from None


def lift(x: Any, what: str = "an operand") -> Tracer:
    """Anything that NumPy would take for an array, as a traced value."""
    if isinstance(x, Tracer):
        return x
    if isinstance(x, Value):
        return Tracer(x)
    if isinstance(x, list | tuple) and any(isinstance(leaf, Tracer) for leaf in trees.flatten(x)[0]):
        stacked: Tracer = OPERATIONS["stack"](x)
        return stacked
    array = numeric_array(x, what)
    return Tracer(builder().constant(array) if array.ndim == 0 else _shared_constant(x, array), weak=is_number(x))


def value_of(x: Any, what: str = "an operand") -> Value:
    """`lift`, for code that goes on with the builder."""
    return lift(x, what).value


def _shared_constant(source: object, array: Array) -> Value:
    """One copy serves every use of an array, unless it has been written to since, or its id has been reused."""
    root = current().root
    known = root.constants.get(id(source))
    held = known.constant if known else None
    if held is None or (held.dtype, held.shape, held.tobytes()) != (array.dtype, array.shape, array.tobytes()):
        root.constants[id(source)] = root.builder.constant(array)
    return root.constants[id(source)]


def dimension(size: object, what: str) -> Dim:
    """An argument that becomes part of a type, so it must be an integer or a dynamic size."""
    if (dim := as_size(size)) is not None:
        return dim
    if isinstance(size, Tracer):
        raise Error(
            f"{what} must be known while tracing, but it is {size!r}; take it from a .shape, "
            "or name the argument that it comes from in static_argnames"
        )
    raise Error(f"{what} must be an integer, not {size!r}")


def dimensions(sizes: object, what: str) -> list[Dim]:
    """One size, or a sequence of them."""
    return [dimension(size, what) for size in _listed(sizes)]


def integer(number: object, what: str) -> int:
    dim = dimension(number, what)
    if not isinstance(dim, int):
        raise Error(f"{what} must be a fixed integer, not the dynamic size {dim}")
    return dim


def integers(numbers: object, what: str) -> list[int]:
    return [integer(number, what) for number in _listed(numbers)]


def _listed(items: Any) -> Iterable[object]:
    is_sequence = isinstance(items, list | tuple | range) or (isinstance(items, np.ndarray) and items.ndim > 0)
    return items if is_sequence else [items]


def size_of(dim: Dim) -> Any:
    """A dimension as an operand."""
    return dim if isinstance(dim, int) else Size(dim, current())
