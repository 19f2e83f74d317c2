"""The table of operators, and the walk through a subgraph that calls them.

An operator's signature declares the options that it honours, with the schema's names and defaults, as
`library/rules.py` describes. A file that sets any other option is refused, unless that is in `_WITHOUT_EFFECT`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any, Literal, TypeVar

from lstmc.errors import Error, within
from lstmc.frontend.library.rules import ReaderRule
from lstmc.frontend.tflite.builder import Item, Operand, TfliteBuilder
from lstmc.frontend.tflite.file import Damaged, Operator, Subgraph, Tensor, item
from lstmc.ir import Value
from lstmc.ir.types import is_float
from lstmc.support.limits import MAX_NESTING, MAX_TFLITE_OPERATORS

F = TypeVar("F", bound=Callable[..., Any])

# "reals" are dequantised. So are "steps", unless the result is quantised as the first input is: then they only move.
# "operands" come with their tensors, and "items" as they are. Floats for a quantised result are quantised.
Takes = Literal["reals", "steps", "operands", "items"]


_WITHOUT_EFFECT = {
    # These repeat what the tensors show.
    *("depth_multiplier", "diagonal_recurrent_tensors", "num", "num_splits", "values_count"),
    *("in_data_type", "out_data_type", "out_type", "output_type"),
    "pot_scale_int16",  # chooses between two kernels for the same sum
    "quantized_bias_type",  # the width of sums that never overflow in lstmc
    *("composite_attributes", "name", "version"),  # for kernels that would replace a composite's subgraph
}


@dataclass(frozen=True)
class _Entry(ReaderRule):
    takes: Takes


OPERATORS: dict[str, _Entry] = {}


def operator(*kinds: str, takes: Takes = "reals") -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(kinds, _Entry(function, takes)))
        return function

    return register


def call(b: TfliteBuilder, index: int, arguments: Sequence[Item]) -> list[Item]:
    return run(b, item(b.reading.file.subgraphs, index, "subgraph"), arguments)


def run(b: TfliteBuilder, subgraph: Subgraph, arguments: Sequence[Item]) -> list[Item]:
    """Emit a subgraph, and return its outputs."""
    running = b.reading.running
    if subgraph in running or len(running) > MAX_NESTING:
        raise Error(f"a subgraph runs itself, or subgraphs nest deeper than the limit of {MAX_NESTING}")
    if len(arguments) != len(subgraph.inputs):
        raise Damaged(f"a subgraph of {len(subgraph.inputs)} inputs is given {len(arguments)}")
    items = dict(zip(subgraph.inputs, map(_as_declared, arguments, subgraph.inputs), strict=True))

    def read(tensor: Tensor) -> Item:
        if checked(tensor).is_variable and tensor not in subgraph.inputs:
            return _variable(b, tensor)
        if tensor not in items:
            if tensor.data is None:
                raise Damaged(f"the tensor {tensor.name!r} is read before anything writes it")
            items[tensor] = b.constant(tensor.data, name=tensor.name)
        return items[tensor]

    running.append(subgraph)
    for op in subgraph.operators:
        if next(b.reading.calls) >= MAX_TFLITE_OPERATORS:
            raise Error(f"it runs more operators than the limit of {MAX_TFLITE_OPERATORS:,}; use a loop")
        # The converter joins the names of all that it fused.
        name = op.outputs[0].name.partition(";")[0] if op.outputs else ""
        with b.at(origin := f"{op.kind} {name!r}" if name else op.kind), within(origin):
            items.update(zip(op.outputs, _emit(b, op, [read(x) if x else None for x in op.inputs]), strict=True))
    running.pop()
    return list(map(read, subgraph.outputs))


def checked(tensor: Tensor) -> Tensor:
    if tensor.obstacle:
        raise Error(f"the tensor {tensor.name!r} {tensor.obstacle}")
    return tensor


def _variable(b: TfliteBuilder, tensor: Tensor) -> Value:
    """Return the latest value of a variable tensor. It starts as zeros, or in int8 as its zero point."""
    if tensor not in b.variables:
        if b.is_nested:
            raise Error("a variable tensor within WHILE or IF is not supported; keep fused layers out of control flow")
        zero = tensor.quantisation.zero.flat[0] if tensor.quantisation and tensor.dtype == "int8" else 0
        shape = [1 if size == -1 else size for size in tensor.shape]
        initial = b.full(shape, zero, tensor.dtype) if tensor.data is None else b.constant(tensor.data)
        b.variables[tensor] = b.reading.start(b, tensor, initial)
    return b.variables[tensor]


def _emit(b: TfliteBuilder, op: Operator, inputs: list[Item | None]) -> list[Item]:
    rule, options = OPERATORS[op.kind], {name: x for name, x in op.options.items() if name not in _WITHOUT_EFFECT}
    _check_arguments(rule.parameters, op.inputs, options)
    outputs, b.operator = list(map(checked, op.outputs)), op
    is_moved = rule.takes == "steps" and _is_moved(op)

    def argument(given: Item | None, tensor: Tensor | None) -> Any:
        if given is None or tensor is None or rule.takes == "items":
            return given
        operand = Operand(b.tensor_of(given), tensor)
        return operand if rule.takes == "operands" else operand.value if is_moved else operand.real(b)

    def result(y: Item, tensor: Tensor) -> Item:
        is_real = tensor.quantisation and isinstance(y, Value) and is_float(y.dtype)
        return _as_declared(b.stored(b.tensor_of(y), tensor) if is_real else y, tensor)

    results = rule(b, *map(argument, inputs, op.inputs), **options)
    results = results if isinstance(results, list) else [results]
    if len(results) != len(outputs):
        raise Damaged(f"the operator has {len(outputs)} outputs in place of {len(results)}")
    return list(map(result, results, outputs))


def _is_moved(op: Operator) -> bool:
    """Tell whether the result has the type of the inputs that are quantised, and each has one scale."""
    quantised = [(x.dtype, x.quantisation) for x in op.inputs if x and x.quantisation]
    return all(q.scale.size == 1 and y.dtype == dtype for dtype, q in quantised for y in op.outputs)


def _as_declared(given: Item, tensor: Tensor) -> Item:
    if isinstance(given, Value) and not tensor.is_list and (tensor.dtype is None or given.dtype != tensor.dtype):
        raise Error(f"the tensor {tensor.name!r} is declared as {tensor.dtype or 'a handle'}, but is {given.type}")
    return given


def _check_arguments(parameters: Mapping[str, Parameter], inputs: Sequence[object], options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in parameters or parameters[name].kind is not Parameter.KEYWORD_ONLY:
            raise Error(f"its option {name} is {value}, which is not supported; convert the model without it")
    try:
        bound = Signature(list(parameters.values())).bind(*inputs).arguments
    except TypeError:
        raise Damaged(f"the operator cannot have {len(inputs)} inputs") from None
    for name, given in bound.items():
        if None in (given if isinstance(given, tuple) else [given]) and "None" not in str(parameters[name].annotation):
            raise Damaged(f"the operator lacks its input {name}")
