"""`lstmc info`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import click

from lstmc.cli import options, output
from lstmc.errors import Error

if TYPE_CHECKING:
    from lstmc.cli.source import Source

_ROWS_SHOWN = 20


@click.command(short_help="Describe a model, and list anything unsupported in it.")
@options.source
def info(source: Source, as_json: bool) -> None:
    """Show a model's inputs, outputs, weights and operation count, and anything unsupported."""
    from lstmc.ir import TensorType
    from lstmc.runtime import work

    try:
        module = source.module
    except Error:
        if source.path and source.path.suffix.lower() == ".onnx":
            _describe_file(source, as_json)
        raise
    weights = sorted(work.weights(module), key=lambda weight: -weight[1].size)
    count, size = sum(array.size for _, array in weights), sum(array.nbytes for _, array in weights)
    flops, nodes = work.product_flops(module), work.node_counts(module)

    if as_json:
        interface = {
            side: {name: {"dtype": x.dtype, "shape": x.shape} for name, x in tensors.items()}
            for side, tensors in (("inputs", module.inputs), ("outputs", module.outputs))
        }
        listed = [{"name": name, "dtype": array.dtype, "shape": array.shape} for name, array in weights]
        totals = {"parameters": count, "weight_bytes": size, "flops": flops, "nodes": nodes, "unsupported": []}
        output.print_json(interface | {"constraints": list(map(str, module.constraints)), "weights": listed} | totals)
        return
    _print_tensors("Input", list(module.inputs.items()))
    _print_tensors("Output", list(module.outputs.items()))
    _print_tensors("Weight", [(name or "-", TensorType.of(array)) for name, array in weights])
    if module.constraints:
        output.say(f"Sizes: {', '.join(map(str, module.constraints))}")
    output.say(f"Weights: {count:,} parameters, {size:,} bytes")
    output.say(f"Operations per call, in products: {f'{flops:,}' if isinstance(flops, int) else flops}")
    output.say(f"Nodes: {sum(nodes.values()):,} ({_counted(nodes)})")
    output.say("Unsupported: nothing")


def _describe_file(source: Source, as_json: bool) -> None:
    """What an ONNX file says of itself. Loading stops at the first thing that it cannot do, and this lists them all."""
    from lstmc.frontend.onnx import summarize

    assert source.path
    summary = summarize(source.path)
    if as_json:
        output.print_json(summary)
        return
    for heading, tensors in (("Input", summary.inputs), ("Output", summary.outputs), ("Weight", summary.weights)):
        _print_tensors(heading, list(tensors.items()))
    output.say(f"Weights: {summary.parameters:,} parameters")
    output.say(f"Operators, of opset {summary.opset}: {_counted(summary.operators)}")
    if summary.unsupported:
        output.say("\n  ".join(["Unsupported:", *summary.unsupported]))


def _print_tensors(heading: str, tensors: Sequence[tuple[str, object]]) -> None:
    if tensors:
        more = [(f"and {len(tensors) - _ROWS_SHOWN:,} more", "")] if len(tensors) > _ROWS_SHOWN else []
        output.print_table([heading, "Type"], [*tensors[:_ROWS_SHOWN], *more], text_columns=2)
        output.say()


def _counted(nodes: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in nodes.items())
