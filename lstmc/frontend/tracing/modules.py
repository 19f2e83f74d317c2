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
from lstmc.frontend.tracing.tracer import Tracer, traced_like
from lstmc.frontend.tracing.trees import Template
from lstmc.ir import Builder, Function, Module, TensorType, Value
from lstmc.ir.building.inlining import inline_module
from lstmc.ir.calling.signature import as_array
from lstmc.ir.types import Array, DType, is_float, is_integer
from lstmc.support.names import distinct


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
    template: Template  # of the result, with a hole for each output
    numbers: list[int]  # the outputs that are Python numbers
    has_gradient: bool

    def result(self, outputs: Iterable[Array]) -> Any:
        leaves = list(outputs)
        for index in self.numbers:
            leaves[index] = leaves[index].item()
        return self.template.filled(leaves)


def trace_leaves(function: Callable[[list[Any]], Any], leaves: Sequence[Any]) -> Traced:
    """Trace `function(leaves)`, with a traced value in the place of each `Input`."""
    with entered(frame := TraceFrame(Builder())) as b:
        result = function([Tracer(b.input(x.name, x.type), weak=x.weak) if isinstance(x, Input) else x for x in leaves])
        returned, template = trees.partition(result, lambda leaf: not isinstance(leaf, str | None))
        prefix = () if isinstance(result, dict) else ("output",)
        names = template.at_holes(distinct([trees.dotted((*prefix, *path)) for path in template.structure.paths()]))
        outputs = {name: lift(leaf, f"the result {name!r}") for name, leaf in zip(names, returned, strict=True)}
        module = name_carried_outputs(b.module({name: output.value for name, output in outputs.items()}))
    return Traced(module, template, [index for index, x in enumerate(outputs.values()) if x.weak], frame.has_gradient)


def traced_apart(compute: Callable[[], Any]) -> tuple[Function, list[Value], Callable[[Sequence[Value]], Any]]:
    """Gives a nested function, what it captures, and the way from its results to the nesting that `compute` gave."""
    home = current()
    with entered(TraceFrame(home.builder.nested(), home)) as inner:
        traced, template = trees.partition(compute(), is_traced_array)
        function = inner.function([x.value for x in traced])
    return function, inner.captured, lambda values: template.filled(traced_like(values, traced))
