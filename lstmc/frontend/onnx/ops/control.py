"""If and Scan, and what they share with Loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import onnx

from lstmc.errors import Error
from lstmc.frontend.onnx.builder import Item, OnnxBuilder, Unsettled
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.types import BOOL, is_float


class Graph(Protocol):
    """A graph attribute. Calling it emits its nodes."""

    @property
    def proto(self) -> onnx.GraphProto: ...

    def __call__(self, b: OnnxBuilder, arguments: Sequence[Item]) -> list[Item]: ...

    def constant(self, b: OnnxBuilder, name: str) -> Item | None: ...


def tensors(items: Sequence[Item]) -> list[Value]:
    values = [item for item in items if isinstance(item, Value)]
    if len(values) < len(items):
        raise Error("a sequence passes through it, which is not supported; use a tensor")
    return values


def condition_of(b: OnnxBuilder, value: Value) -> Value:
    if value.dtype != BOOL:
        raise Error(f"the condition must be bool, but is {value.type}")
    return b.scalar(value, "the condition")


@operator("If", limits="the condition is known at compile time, or depends on data and both branches can always run")
def if_(b: OnnxBuilder, condition: Value, *, then_branch: Graph, else_branch: Graph) -> list[Item]:
    condition = condition_of(b, condition)
    if (known := b.known_numbers(condition)) is not None:
        return (then_branch if known else else_branch)(b, [])
    unsettled = b.unsettled(condition, "the condition")
    params, _ = b.statics.causes(condition)
    # An integer or a flag is a setting, such as a sample rate. Running both branches would hide that it costs double.
    if params and isinstance(unsettled, Unsettled) and not any(is_float(param.dtype) for param in params):
        raise unsettled
    if (selected := _both_branches(b, condition, then_branch, else_branch)) is None:
        raise unsettled
    return selected


def _both_branches(b: OnnxBuilder, condition: Value, *branches: Graph) -> list[Item] | None:
    """None unless the results agree in type, and the branch that is not taken can do no harm."""
    version, inner = b.sizes.version, b.nested()
    try:
        chosen, other = (tensors(branch(inner, [])) for branch in branches)
    except Error:
        return None
    function = inner.function([*chosen, *other])
    types = [[b.sizes.simplify_type(value.type) for value in results] for results in (chosen, other)]
    if function.can_fail or b.sizes.version != version or types[0] != types[1]:
        return None
    results = b.inline(function, inner.captured)
    return [b.select(condition, *pair) for pair in zip(results, results[len(chosen) :], strict=False)]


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
