"""Scan, and what it shares with Loop and If."""

from __future__ import annotations

from collections.abc import Sequence

from lstmc.errors import Error
from lstmc.frontend.onnx.builder import GraphAttribute, OnnxBuilder
from lstmc.frontend.onnx.items import Item
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value
from lstmc.ir.shapes import dims
from lstmc.ir.types import BOOL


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


def check_step_results(inner: OnnxBuilder, results: Sequence[Value]) -> None:
    if any(name in inner.found for x in results for size in inner.shape(x) for name in dims.symbols(size)):
        raise Error(
            "it collects results whose size the data decides in each step, so they cannot be stacked; "
            "pad them to one size, or in a Loop append them to a list, and concatenate that"
        )


def condition_of(b: OnnxBuilder, value: Value) -> Value:
    if value.dtype != BOOL:
        raise Error(f"the condition must be bool, but is {value.type}")
    return b.scalar(value, "the condition")


@operator("Scan", limits="in opset 8, no `sequence_lens`")
def scan(
    b: OnnxBuilder,
    *inputs: Value | None,
    body: GraphAttribute,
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

    def step(inner: OnnxBuilder, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        results = tensors(list(map(inner.read, body(inner, [*carries, *rows]))))
        for formal, before, after in zip(body.proto.input, carries, results, strict=False):
            check_carry(inner, formal.name, before, after)
        check_step_results(inner, results)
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
