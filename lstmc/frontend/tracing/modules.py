"""Modules called on traced values, and Python functions traced into modules or into functions within them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lstmc.errors import Error
from lstmc.frontend.library.onnx_recurrent import name_carried_outputs
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.frames import TraceFrame, builder, current, entered
from lstmc.frontend.tracing.promotion import converted, narrowed
from lstmc.frontend.tracing.sizes import is_traced_array
from lstmc.frontend.tracing.staging import lift, private_op
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.frontend.tracing.trees import Structure
from lstmc.ir import Builder, Function, Module, TensorType, Value
from lstmc.ir.building.inlining import inline_module
from lstmc.ir.calling.signature import as_array
from lstmc.ir.types import Array, DType, is_float, is_integer


@private_op
def call_module(module: Module, inputs: Mapping[str, Any]) -> Any:
    arguments = [_argument(inputs[name], t.dtype, f"input {name!r}") for name, t in module.inputs.items()]
    return inline_module(builder(), module, arguments)


def _argument(given: Any, dtype: DType, what: str) -> Value:
    """It is converted wherever `Model.run` would convert it."""
    is_traced = any(isinstance(leaf, Tracer) for leaf in trees.flatten(given)[0])
    x = lift(given if is_traced else as_array(given, dtype, what))
    if x.dtype == dtype or (is_float(dtype) and (x.weak or is_float(x.dtype))):
        return converted(x, dtype)
    if is_integer(dtype) and is_integer(x.dtype):
        return narrowed(x.value, dtype, f"a value of {what}")
    raise Error(f"{what} has dtype {x.dtype}, but the module takes {dtype}; convert it with .astype({str(dtype)!r})")


@dataclass(frozen=True)
class Input:
    """A leaf of a function's arguments that becomes an input of its module."""

    name: str
    type: TensorType
    weak: bool = False


@dataclass(frozen=True)
class Traced:
    """A function as a module, and the way from the module's outputs back to what the function returned."""

    module: Module
    structure: Structure
    template: list[Any]  # the result's leaves, with None in the place of each output
    places: list[int]  # where in the template each output goes
    numbers: list[int]  # the places of the outputs that are Python numbers
    has_gradient: bool

    def result(self, outputs: Iterable[Array]) -> Any:
        leaves = self.template.copy()
        for place, output in zip(self.places, outputs, strict=True):
            leaves[place] = output
        for place in self.numbers:
            leaves[place] = leaves[place].item()
        return self.structure.unflatten(leaves)


def trace_leaves(function: Callable[[list[Any]], Any], leaves: Sequence[Any]) -> Traced:
    """Trace `function(leaves)`, with a traced value in the place of each `Input`."""
    with entered(frame := TraceFrame(Builder())) as b:
        result = function([Tracer(b.input(x.name, x.type), weak=x.weak) if isinstance(x, Input) else x for x in leaves])
        template, structure = trees.flatten(result)
        prefix = () if isinstance(result, dict) else ("output",)
        names = trees.distinct(trees.dotted((*prefix, *path)) for path in structure.paths())
        outputs = {
            place: lift(leaf, f"the result {names[place]!r}")
            for place, leaf in enumerate(template)
            if not (leaf is None or isinstance(leaf, str))
        }
        module = name_carried_outputs(b.module({names[place]: output.value for place, output in outputs.items()}))
    template = [None if place in outputs else leaf for place, leaf in enumerate(template)]
    numbers = [place for place, x in outputs.items() if x.weak]
    return Traced(module, structure, template, list(outputs), numbers, frame.has_gradient)


def traced_apart(compute: Callable[[], Any]) -> tuple[Function, list[Value], Callable[[Sequence[Value]], Any]]:
    """Gives a nested function, what it captures, and the way from its results to the nesting that `compute` gave."""
    home = current()
    with entered(TraceFrame(home.builder.nested(), home)) as inner:
        leaves, structure = trees.flatten(compute())
        traced = {place: leaf for place, leaf in enumerate(leaves) if is_traced_array(leaf)}
        function = inner.function([x.value for x in traced.values()])

    def rebuild(values: Sequence[Value]) -> Any:
        for (place, x), value in zip(traced.items(), values, strict=True):
            leaves[place] = Tracer(value, weak=x.weak)
        return structure.unflatten(leaves)

    return function, inner.captured, rebuild
