"""The ops that make, move or index values, and those that check them."""

from __future__ import annotations

from lstmc.ir.graph import Node
from lstmc.ir.onnx.arithmetic import Rule, ordered
from lstmc.ir.onnx.writer import Writer, held
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, splice
from lstmc.ir.sizes import Constraint
from lstmc.ir.types import BOOL, INT64, is_float
from lstmc.support.limits import MAX_SIZE


def _slice(w: Writer, node: Node, x: str) -> str:
    axis, start, size, step = (node.attrs[key] for key in ("axis", "start", "size", "step"))
    # Taken from the low end, since a bound below zero would count from the other end.
    low = start if step > 0 else start + (size - 1) * step
    y = w.slice(x, axis, dims.maximum(low, 0), dims.maximum(low, 0) + size * abs(step), abs(step))
    return y if step > 0 else w.flip(y, axis, size)


def _window(w: Writer, node: Node, x: str) -> str:
    attrs = node.attrs
    starts = w("Mul", w.reshape(w.iota(attrs["count"]), (attrs["count"], 1)), w.constant(attrs["stride"]))
    offsets = w("Mul", w.iota(attrs["size"]), w.constant(attrs["dilation"]))
    return w("Gather", x, w("Add", starts, offsets), axis=attrs["axis"])


def _with_spare_row(w: Writer, node: Node, x: str, indices: str) -> tuple[str, str]:
    """A last row of zeros, and the indices with each that is out of range sent to it."""
    source, axis = node.operands[0], node.attrs["axis"]
    size = w.size(source.shape[axis])
    inside = w("And", w("GreaterOrEqual", indices, w.constant(0)), w("Less", indices, size))
    spare = w.full(splice(source.shape, axis, 1), 0, source.dtype)
    return w("Concat", x, spare, axis=axis), w("Where", inside, indices, size)


def _gather(w: Writer, node: Node, x: str, indices: str) -> str:
    return w("Gather", *_with_spare_row(w, node, x, indices), axis=node.attrs["axis"])


def _scatter(w: Writer, node: Node, x: str, indices: str, updates: str) -> str:
    shape, axis, count = node.result.shape, node.attrs["axis"], node.operands[1].type.size
    (x, indices), size = _with_spare_row(w, node, x, indices), shape[axis]
    updates = w.reshape(updates, rows := splice(shape, axis, count))
    if node.attrs["add"]:
        indices = w("Expand", w.reshape(indices, splice((1,) * len(shape), axis, count)), w.shape(rows))
        total = w("ScatterElements", x, indices, updates, axis=axis, reduction="add")
        return w.rounded(w.slice(total, axis, 0, size), node.result.dtype)
    # ONNX does not say which of two equal indices wins. So each row finds its last source, and then reads it.
    sources = w("Add", w.iota(count), w.size(size + 1))
    last = w("ScatterElements", w.iota(size + 1), w.reshape(indices, (count,)), sources, reduction="max")
    return w("Gather", w("Concat", x, updates, axis=axis), w.slice(last, 0, 0, size), axis=axis)


def _rank(w: Writer, node: Node, x: str) -> str:
    source, count = node.operands[0], node.attrs["count"]

    if count == 0:
        return w.full(node.result.shape, 0, INT64)

    def top(keys: str, count: Dim) -> str:
        return w.several(2, "TopK", keys, w.shape([count]), largest=int(node.attrs["largest"]))[1]

    # TopK divides by the number of rows, so there is always one more.
    rows, length = dims.product(source.shape[:-1]), source.shape[-1]
    x = w("Concat", w.reshape(x, (rows, length)), w.full((1, length), 0, source.dtype), axis=0)
    if is_float(source.dtype):
        # TopK is stable but has no place for NaN, so the numbers are sorted first, and then the NaNs are moved.
        nans = w("IsNaN", x)
        order = top(w("Where", nans, w.constant(0, held(source.dtype)), x), length)
        found = w("GatherElements", order, top(w("GatherElements", w.cast(nans, INT64), order, axis=1), count), axis=1)
    else:
        found = top(ordered(w, x, source.dtype), count)
    return w.reshape(w.slice(found, 0, 0, rows), node.result.shape)


def after(w: Writer, x: str, guard: str) -> str:
    """`x`, which now cannot be computed without the guard."""
    shape = w("Concat", w("Shape", x), w.vector(guard), axis=0)
    return w("Reshape", x, w.slice(shape, 0, 0, -1), allowzero=1)


def require_sizes(w: Writer, constraint: Constraint) -> None:
    op = {">=": "GreaterOrEqual", "<=": "LessOrEqual", "==": "Equal"}[constraint.relation]
    w.require(w(op, w.size(constraint.left), w.size(constraint.right)), f"the model needs {constraint}")


def _check(w: Writer, node: Node, condition: str, x: str) -> str:
    w.require(condition, node.attrs["message"])
    return x


def _size(w: Writer, node: Node, count: str) -> str:
    if not node.binds:
        return _check(w, node, w("Equal", count, w.size(node.attrs["size"])), count)
    inside = w("And", w("GreaterOrEqual", count, w.constant(0)), w("LessOrEqual", count, w.size(node.attrs["most"])))
    checked, most = w.vector(w("Add", count, w.require(inside, node.attrs["message"]))), node.attrs["most"]
    # The size is read from a tensor with no elements, where a reader that needs its bound can see that too.
    if most == MAX_SIZE:
        empty = w("ConstantOfShape", w("Concat", checked, w.constant([0]), axis=0))
    else:
        empty = w("Slice", w("ConstantOfShape", w.shape([most, 0])), w.constant([0]), checked)
    w.sizes[dims.symbol(node.binds)] = w("Gather", w("Shape", empty), w.constant(0))
    for constraint in w.tables.module.constraints:
        if node.binds in constraint.symbols and all(dims.symbol(name) in w.sizes for name in constraint.symbols):
            require_sizes(w, constraint)
    return count


MOVEMENT: dict[str, Rule] = {
    "constant": lambda w, node: w.widened(w.constant(node.attrs["value"], node.result.dtype), node.result.dtype),
    "dim": lambda w, node: w.size(node.attrs["size"]),
    "iota": lambda w, node: w.iota(node.attrs["length"]),
    "carried": lambda w, node: w.constant(False, BOOL),
    "reshape": lambda w, node, x: w.reshape(x, node.result.shape),
    "transpose": lambda w, node, x: w("Transpose", x, perm=node.attrs["perm"]) if node.result.rank else x,
    "broadcast": lambda w, node, x: w("Expand", x, w.shape(node.result.shape)),
    "concat": lambda w, node, *parts: w("Concat", *parts, axis=node.attrs["axis"]),
    "slice": _slice,
    "window": _window,
    "gather": _gather,
    "scatter": _scatter,
    "rank": _rank,
    "check": _check,
    "size": _size,
}
