"""`lstmc info`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lstmc.cli import options, output
from lstmc.errors import Error

if TYPE_CHECKING:
    from lstmc.ir import TensorType
    from lstmc.workbench.bench.work import PrunedWeights
    from lstmc.workbench.source import Source

_ROWS_SHOWN = 20

# These cannot be the reason why a file does not load.
_HARMLESS_OPTIONS = {"path", "seed", "layers", "max_steps", *options.COMPILER_OPTIONS}


@click.command(short_help="Describe a model, and list anything unsupported in it.")
@options.source
def info(source: Source) -> output.Results:
    """Show a model's inputs, outputs, weights and operation count, and anything unsupported."""
    from lstmc.compiler.pipeline import optimize
    from lstmc.ir import TensorType
    from lstmc.workbench.bench import work
    from lstmc.workbench.listings import history

    try:
        module = source.loaded
    except Error as error:
        # Where an option could be at fault, the error is the user's to mend, and not a fact about the file.
        given = options.given()
        if Path(source.title).suffix.lower() != ".onnx" or given.keys() - _HARMLESS_OPTIONS:
            raise
        return _describe_file(given["path"], given.get("max_steps"), error)
    module = history(module, source.passes, source.options, optimize=False)[-1].module
    weights = sorted(work.weights(module), key=lambda weight: -weight[1].size)
    count, size = sum(array.size for _, array in weights), sum(array.nbytes for _, array in weights)
    flops, nodes = work.product_flops(module), work.node_counts(module)
    by_type: Counter[str] = Counter()
    for _, array in weights:
        by_type[str(array.dtype)] += array.nbytes
    # Optimizing takes longer than all the rest, and without a zero there is nothing to find.
    plain = replace(source.options, precision=None, accumulate=None)  # the module is converted already
    may_be_pruned = any(array.itemsize == 1 or not array.all() for _, array in weights if array.ndim > 1)
    pruned = list(work.pruned_weights(optimize(module, plain)).values()) if may_be_pruned else []

    _print_tensors("Input", list(module.inputs.items()))
    _print_tensors("Output", list(module.outputs.items()))
    _print_tensors("Weight", [(name or "-", TensorType.of(array)) for name, array in weights])
    _print_pruned(pruned)
    if source.carry:
        output.say(f"State: {', '.join(f'{name} from {fed}' for name, fed in source.carry.items())}")
    if module.constraints:
        output.say(f"Sizes: {', '.join(map(str, module.constraints))}")
    shares = ", ".join(f"{part:,} in {dtype}" for dtype, part in by_type.most_common())
    output.say(f"Weights: {count:,} parameters, {size:,} bytes" + (f" ({shares})" if len(by_type) > 1 else ""))
    output.say(f"Operations per call, in products: {f'{flops:,}' if isinstance(flops, int) else flops}")
    output.say(f"Nodes: {sum(nodes.values()):,} ({_counted(nodes)})")
    output.say("Unsupported: nothing")
    return {
        "inputs": _type_records(module.inputs),
        "outputs": _type_records(module.outputs),
        "constraints": list(map(str, module.constraints)),
        "weights": [{"name": name, "dtype": array.dtype, "shape": array.shape} for name, array in weights],
        "parameters": count,
        "weight_bytes": size,
        "weight_bytes_by_type": by_type,
        "pruned": pruned,
        "flops": _size(flops),
        "nodes": nodes,
        "carry": dict(source.carry),
        "unsupported": [],
    }


def _describe_file(path: Path, max_steps: int | None, refusal: Error) -> output.Results:
    """What an ONNX file says of itself, where it cannot be loaded as it stands."""
    from lstmc.frontend.onnx import obstacles, summarize

    summary = summarize(path)
    summary = replace(summary, unsupported=obstacles(path, max_steps) or [str(refusal)])
    for heading, tensors in (("Input", summary.inputs), ("Output", summary.outputs), ("Weight", summary.weights)):
        _print_tensors(heading, list(tensors.items()))
    output.say(f"Weights: {summary.parameters:,} parameters")
    output.say(f"Operators, of opset {summary.opset}: {_counted(summary.operators)}")
    output.say("\n  ".join(["Unsupported:", *summary.unsupported]))
    return vars(summary)


def _print_tensors(heading: str, tensors: Sequence[tuple[str, object]]) -> None:
    if tensors:
        more = [(f"and {len(tensors) - _ROWS_SHOWN:,} more", "")] if len(tensors) > _ROWS_SHOWN else []
        output.print_table([heading, "Type"], [*tensors[:_ROWS_SHOWN], *more], text_columns=2)
        output.say()


def _print_pruned(pruned: Sequence[PrunedWeights]) -> None:
    from lstmc.ir import TensorType

    if pruned:
        rows = [
            (x.name or "-", TensorType(x.shape, x.dtype), "{} x {}".format(*x.block), f"{x.kept:.0%}", f"{x.bytes:,}")
            for x in pruned
        ]
        output.print_table(["Pruned weight", "Type", "Block (out x in)", "Kept", "Bytes"], rows, text_columns=3)
        output.say()


def _type_records(tensors: Mapping[str, TensorType]) -> output.Results:
    return {name: {"dtype": x.dtype, "shape": list(map(_size, x.shape))} for name, x in tensors.items()}


def _size(size: object) -> int | str:
    return size if isinstance(size, int) else str(size)


def _counted(nodes: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in nodes.items())
