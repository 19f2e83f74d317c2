"""Functions, loops and the module's interface as ONNX graphs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx
from onnx import helper

from lstmc.errors import Error
from lstmc.ir import ops
from lstmc.ir.graph import Function, Graph, Node, carry_through
from lstmc.ir.onnx.arithmetic import ARITHMETIC
from lstmc.ir.onnx.layers import find_layer, weights_function
from lstmc.ir.onnx.metadata import store_module
from lstmc.ir.onnx.movement import MOVEMENT, after, require_sizes
from lstmc.ir.onnx.recurrent import write_layer
from lstmc.ir.onnx.writer import Tables, Writer, held, type_proto
from lstmc.ir.ops.control import split_scan_inputs
from lstmc.ir.shapes import dims
from lstmc.ir.text.printer import Printer
from lstmc.ir.types import BOOL, INT64, TensorType
from lstmc.support.files import write_atomically

_OPSET, _IR_VERSION = 18, 8
_DEEPEST = 30  # a loop takes three of the hundred levels that protobuf parses
RULES = ARITHMETIC | MOVEMENT


def save(module: Graph, path: Path) -> None:
    try:
        w, printer = Writer(Tables(module)), Printer(module)
        text = "\n".join(printer.lines())
        weights = {key: w.constant(array, array.dtype) for key, array in printer.weights.items()}
        graph = _main_graph(w, module)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="lstmc")
        store_module(model, text, weights)
    except Error as error:
        raise Error(f"cannot save '{path}': {error}") from None
    write_atomically({path: model.SerializeToString()})


def _main_graph(w: Writer, module: Graph) -> onnx.GraphProto:
    if module.main.depth > _DEEPEST:
        raise Error(f"protobuf cannot hold loops that nest more than {_DEEPEST} deep; save a .lir file")
    if not module.output_names or not all(name and name.isprintable() for name in (*module.inputs, *module.outputs)):
        raise Error("ONNX needs one output or more, and a printable name for each input and output")
    _bind_sizes(w, module)
    arguments = [w.widened(name, tensor.dtype) for name, tensor in module.inputs.items()]
    results = _written(w, module.main, arguments)
    guard, passed = w.guard() if w.guards else None, dict(zip(module.inputs, module.main.params, strict=True))
    for name, value, x in zip(module.output_names, module.main.results, results, strict=True):
        if name not in passed:
            x = w.narrowed(after(w, x, guard) if guard else x, value.dtype)
            w.nodes.append(helper.make_node("Identity", [x], [name]))
        elif passed[name] is not value:
            raise Error(f"{name!r} names both an input and another output, which ONNX does not allow; rename one")
    inputs, outputs = (
        [helper.make_value_info(name, type_proto(x)) for name, x in side.items()]
        for side in (module.inputs, module.outputs)
    )
    return helper.make_graph(w.nodes, "main", inputs, outputs, list(w.tables.initializers.values()))


def _bind_sizes(w: Writer, module: Graph) -> None:
    """A symbol takes its value from the first axis that has it. ONNX compares no two axes, so the graph must."""
    axes = [(name, axis, size) for name, x in module.inputs.items() for axis, size in enumerate(x.shape)]
    symbols, others = set(map(dims.symbol, module.symbols)), []
    for name, axis, size in (entry for entry in axes if not isinstance(entry[2], int)):
        found = w("Gather", w("Shape", name), w.constant(axis))
        if size in symbols and size not in w.sizes:
            w.sizes[size] = found
        else:
            others.append((found, size, f"axis {axis} of {name!r} must be {size}"))
    for found, size, message in others:
        w.require(w("Equal", found, w.size(size)), message)
    for constraint in module.entry_constraints:
        require_sizes(w, constraint)


def _written(w: Writer, function: Function, arguments: Sequence[str]) -> list[str]:
    def write(node: Node, operands: list[str]) -> Sequence[str]:
        if node.results and not node.can_fail and all(0 in x.shape for x in node.results):
            # ONNX Runtime's optimiser drops an Expand from one element to none.
            return [w.full(x.shape, 0, x.dtype) for x in node.results]
        if node.body and node.op is ops.SCAN and (layer := find_layer(node, node.body)):
            weights = weights_function(layer, node, node.body)
            names = dict(zip(node.body.params, operands, strict=True))
            names |= zip(weights.results, _written(w, weights, operands[: len(weights.params)]), strict=True)
            return write_layer(w, layer, node, node.body, names)
        if node.body and node.op in ops.LOOPS:
            return _loop(w, node, node.body, operands)
        if node.body and node.op in (ops.CALL, ops.FUSED, ops.CHECKPOINT):
            return _written(w, node.body, operands)
        if node.op is ops.CUSTOM_VJP:
            return operands[: len(node.results)]
        if node.op.name not in RULES:
            raise Error(f"the op {node.op} has no form in ONNX; save a .lir file")
        return [RULES[node.op.name](w, node, *operands)]

    return carry_through(function, arguments, write)


def _loop(w: Writer, node: Node, body: Function, operands: list[str]) -> list[str]:
    """Loop and not Scan, which cannot stop, and in ONNX Runtime fails on a length of zero."""
    consts, init, xs = split_scan_inputs(node, operands)
    length, reverse, stops = node.attrs["length"], node.attrs["reverse"], node.op is ops.WHILE
    types = [x.type for x in body.results]
    carried = [TensorType((), INT64), *types[: len(init)]]  # the first is the guard of the body's checks
    inner = Writer(w.tables, w)
    step, going, guard, *carries = (w.name() for _ in range(2 + len(carried)))
    row = inner("Sub", inner.size(length - 1), step) if reverse else step
    results = _written(inner, body, [*consts, *carries, *(inner("Gather", x, row) for x in xs)])
    outputs = [results[0] if stops else going, inner("Add", guard, inner.guard()) if inner.guards else guard, *results]

    flag, ends = TensorType((), BOOL), [inner("Identity", x) for x in outputs]
    graph = inner.body([step, going, guard, *carries], [carried[0], flag, *carried], ends, [flag, carried[0], *types])
    start = init[0] if stops else w.constant(True, BOOL)
    passed, *results = w.several(1 + len(types), "Loop", w.size(length), start, w.constant(0), *init, body=graph)
    w.guards += [passed] * bool(inner.guards)

    def stacked(y: str, tensor: TensorType) -> str:
        """After no steps, a runtime cannot know the shape of a row. The rows of steps that never ran are zero."""
        if stops:
            ran, row_shape = w("Shape", y, end=1), w.shape(tensor.shape)
            y = w("Reshape", y, w("Concat", ran, row_shape, axis=0), allowzero=1)
            rest = w("Concat", w("Sub", w.shape([length]), ran), row_shape, axis=0)
            y = w("Concat", y, w("Expand", w.constant(0, held(tensor.dtype)), rest), axis=0)
        y = w.reshape(y, (length, *tensor.shape))
        return w.flip(y, 0, length) if reverse else y

    return [*results[: len(init)], *map(stacked, results[len(init) :], types[len(init) :])]
