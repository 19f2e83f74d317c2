"""If and Scan, and what they share with Loop."""

from __future__ import annotations

from collections.abc import Container, Sequence

from lstmc.errors import Error
from lstmc.frontend.onnx.builder import Graph, Item, OnnxBuilder, Unsettled
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Builder, Node, Value, ops
from lstmc.ir.building.rewriting import replay
from lstmc.ir.graph import Function
from lstmc.ir.ops.control import split_scan_inputs, split_scan_outputs
from lstmc.ir.shapes.dims import Dim, SymbolicDim
from lstmc.ir.types import BOOL, is_float


def tensors(items: Sequence[Item]) -> list[Value]:
    values = [item for item in items if isinstance(item, Value)]
    if len(values) < len(items):
        raise Error("a sequence or an empty optional passes through it, which is not supported; use a tensor")
    return values


def check_carry(b: OnnxBuilder, name: str, before: Value, after: Value) -> None:
    """A carry that grows by B rows would keep its shape if B were 0, which is never what the model means."""
    old, new = b.shape(before), b.shape(after)
    fits = before.dtype == after.dtype and b.sizes.match_shapes(old, new)
    if not fits or any(x != y and b.sizes.simplify(x) == 0 for x, y in zip(old, new, strict=True)):
        raise Error(
            f"the carried value {name!r} starts as {before.type} and becomes {after.type}, but must keep its type; "
            "to collect a result from each step, append it to a list, or make it a scan output"
        )


def condition_of(b: OnnxBuilder, value: Value) -> Value:
    if value.dtype != BOOL:
        raise Error(f"the condition must be bool, but is {value.type}")
    return b.scalar(value, "the condition")


def inline_where(
    b: Builder, active: Value, function: Function, arguments: Sequence[Value], fixed: Container[Value]
) -> list[Value]:
    """Inline a function whose results count only if `active`. If not, it still runs, but its checks pass."""

    def rule(b: Builder, node: Node, operands: list[Value]) -> Sequence[Value] | None:
        if node.op is ops.CHECK:
            return b.copy(node, [b.or_(operands[0], b.not_(active)), operands[1]])
        if not (node.can_fail and (body := node.body)):
            return None
        consts, initial, xs = split_scan_inputs(node, operands)

        def step(b: Builder, carries: list[Value], x: list[Value]) -> tuple[list[Value], list[Value]]:
            given = [*consts, *carries, *x]  # guarded already, outside the loop
            return split_scan_outputs(node, inline_where(b, active, body, given, set(given)))

        finals, ys = b.scan(step, initial, xs, length=node.attrs["length"], reverse=node.attrs["reverse"])
        return [*finals, *ys]

    # Its results get a cotangent of zero, but zero times the NaN of a step that should not have run is NaN.
    guarded = [
        b.select(active, x, b.apply(ops.STOP_GRADIENT, x)) if is_float(x.dtype) and x not in fixed else x
        for x in arguments
    ]
    return replay(b, function, guarded, rule)


def fixed_among(b: OnnxBuilder, values: Sequence[Value]) -> set[Value]:
    """Those that no input affects. They have no gradient, and passes need to see that they are weights."""
    return {x for x in values if not b.statics.causes(x)[0]}


@operator("If", limits="the condition is known at compile time, or both branches give the same types and both run")
def if_(b: OnnxBuilder, condition: Value, *, then_branch: Graph, else_branch: Graph) -> list[Item]:
    condition = condition_of(b, condition)
    if (known := b.known_numbers(condition)) is not None:
        return (then_branch if known else else_branch)(b, [])
    unsettled = b.unsettled(condition, "the condition")
    params, _ = b.statics.causes(condition)
    # An integer or a flag is a setting, such as a sample rate. Running both branches would hide that it costs double.
    if params and isinstance(unsettled, Unsettled) and not any(is_float(param.dtype) for param in params):
        raise unsettled
    row = _one_row_tested(b, condition)
    if (selected := _both_branches(b, condition, then_branch, else_branch)) is not None:
        return selected
    if row is None or not b.sizes.match_one(row):
        raise unsettled
    return then_branch(b, [])


def _one_row_tested(b: OnnxBuilder, condition: Value) -> Dim | None:
    """The size, if this asks whether one of 0 or 1 is 1. PyTorch exports `x[-1:].squeeze(0)` under such a test."""
    node = condition.producer
    while node and node.op is ops.RESHAPE:
        node = node.operands[0].producer
    if not node or node.op is not ops.EQ:
        return None
    size, other = (None if (known := b.statics.contents(x)) is None else known.item() for x in node.operands)
    return size if isinstance(size, SymbolicDim) and other == 1 and b.sizes.at_least(1, size) else None


def _both_branches(b: OnnxBuilder, condition: Value, *branches: Graph) -> list[Item] | None:
    """None unless the results agree in type, and neither branch restricts the sizes that the other takes."""
    version, scopes = b.sizes.version, [b.nested() for _ in branches]
    try:
        functions = [inner.function(tensors(branch(inner, []))) for inner, branch in zip(scopes, branches, strict=True)]
    except Error:
        return None
    types = [[b.sizes.simplify_type(value.type) for value in function.results] for function in functions]
    if b.sizes.version != version or types[0] != types[1]:
        return None
    chosen, other = (
        inline_where(b, active, function, inner.captured, fixed_among(b, inner.captured))
        for active, function, inner in zip((condition, b.not_(condition)), functions, scopes, strict=True)
    )
    return [b.select(condition, *pair) for pair in zip(chosen, other, strict=True)]


@operator("Scan", limits="in opset 8, no `sequence_lens`")
def scan(
    b: OnnxBuilder,
    *inputs: Value | None,
    body: Graph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    batched, given = b.opset < 9, [x for x in inputs if x]
    if batched and inputs[0]:
        raise Error("sequence_lens is not supported; convert the model to opset 9 or later")
    states = len(given) - num_scan_inputs
    if not 0 <= states < len(given) or len(body.proto.output) < states:
        raise Error(f"num_scan_inputs is {num_scan_inputs}, which does not fit its {len(given)} inputs and its body")
    axes, backward = (_each(x, num_scan_inputs) for x in (scan_input_axes, scan_input_directions or directions))
    y_axes, y_backward = (_each(x, len(body.proto.output) - states) for x in (scan_output_axes, scan_output_directions))
    # If all the inputs run backward, the scan does, and only the outputs that run the other way are flipped.
    reverse = all(backward)

    def step(b: OnnxBuilder, carries: list[Value], x: list[Value]) -> tuple[list[Value], list[Value]]:
        results = tensors(body(b, [*carries, *x]))
        for formal, before, after in zip(body.proto.input, carries, results, strict=False):
            check_carry(b, formal.name, before, after)
        return results[:states], results[states:]

    def run(b: OnnxBuilder, given: list[Value]) -> list[Value]:
        xs = [b.move_axis(x, axis, 0) for x, axis in zip(given[states:], axes, strict=True)]
        xs = [x if bool(back) == reverse else b.flip(x, 0) for x, back in zip(xs, backward, strict=True)]
        finals, ys = b.scan(step, given[:states], xs, reverse=reverse)
        ys = [y if bool(back) == reverse else b.flip(y, 0) for y, back in zip(ys, y_backward, strict=True)]
        return [*finals, *(b.move_axis(y, 0, axis) for y, axis in zip(ys, y_axes, strict=True))]

    return b.scan(lambda b, _, row: ([], run(b, row)), [], given)[1] if batched else run(b, given)


def _each(values: Sequence[int], count: int) -> Sequence[int]:
    if values and len(values) != count:
        raise Error(f"a list of axes or directions has {len(values)} entries, but needs {count}")
    return values or [0] * count
