"""Writes a recognised layer as ONNX's LSTM, GRU or RNN node, for which runtimes have fast kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lstmc.ir.graph import Function, Node, Value
from lstmc.ir.onnx.layers import Layer, Term
from lstmc.ir.onnx.writer import Writer
from lstmc.ir.ops.control import split_scan_inputs
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Shape
from lstmc.ir.types import FLOAT32, INT32


def write_layer(w: Writer, layer: Layer, loop: Node, body: Function, names: Mapping[Value, str]) -> list[str]:
    """Return the loop's results. `names` has the loop's operand for each parameter, and the layer's weights.

    The weights are cut from the module's own, which a runtime folds as it loads, so the file holds them only once.
    """
    (batch, units), length, gates = layer.states[0].shape, loop.attrs["length"], layer.gates

    def matrix(term: Term) -> str:
        assert term.source
        rows = w.slice(names[term.weight], 0, term.row, term.row + term.source.shape[1])
        return w("Transpose", w.slice(rows, 1, term.column, term.column + units), perm=[1, 0])

    def bias(terms: Sequence[Term]) -> str:
        parts = [
            w.slice(w.reshape(names[x.weight], [x.weight.type.size]), 0, x.column, x.column + units) for x in terms
        ]
        return w.folded("Add", parts) if parts else w.full([units], 0, FLOAT32)

    def joined(parts: Sequence[str]) -> str:
        return w.vector(w("Concat", *parts, axis=0))

    weights = [
        joined([matrix(gate.input) for gate in gates]),
        joined([matrix(gate.hidden) for gate in gates]),
        joined([*(bias(gate.input_biases) for gate in gates), *(bias(gate.hidden_biases) for gate in gates)]),
    ]

    # ONNX Runtime aborts on no steps or no rows, so an empty axis gets one of zeros, which is then cut off.
    def filled(x: str, sizes: Shape) -> str:
        extra = [dims.maximum(1 - size, 0) for size in sizes]
        return w("Pad", x, w.shape([*[0] * len(sizes), *extra])) if any(size != 0 for size in extra) else x

    def trimmed(y: str, shape: Shape) -> str:
        y = w.reshape(y, whole := tuple(dims.maximum(size, 1) for size in shape))
        return y if whole == shape else w("Slice", y, w.shape([0] * len(shape)), w.shape(shape))

    lengths, steps = "", w.size(length)
    if layer.mask:
        steps = w("ReduceSum", w.cast(names[layer.mask], "int64"), w.constant([0]), keepdims=0)
        lengths = w.cast(filled(w.reshape(steps, [batch]), (batch,)), INT32)
    x = gates[0].input.source
    assert x
    y, *finals = w.several(
        1 + len(layer.states),
        layer.operator,
        filled(names[x], (length, *x.shape)),
        *weights,
        lengths,
        *(w.vector(filled(names[state], state.shape)) for state in layer.states),
        hidden_size=units,
        direction="reverse" if loop.attrs["reverse"] else "forward",
        linear_before_reset=1 if layer.resets_after else None,
    )
    # After no steps, ONNX gives a zero state, where a scan keeps the initial one.
    ran = w("Greater", steps, w.constant(0))
    last = {
        state: w("Where", ran, trimmed(final, state.shape), names[state])
        for state, final in zip(layer.states, finals, strict=True)
    }
    carries = [last[state] for state in split_scan_inputs(loop, body.params)[1]]
    return [*carries, *(trimmed(y, result.shape) for result in loop.results[len(carries) :])]
