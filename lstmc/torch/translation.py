"""A call of a PyTorch module as a module of ours."""

from __future__ import annotations

import functools
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from lstmc.errors import Error
from lstmc.frontend.tracing.backward import custom_vjp
from lstmc.frontend.tracing.frames import TraceFrame, builder, entered
from lstmc.frontend.tracing.sizes import Size
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Builder, Module, TensorType, Value
from lstmc.ir.sizes import Constraint
from lstmc.ir.types import BFLOAT16, DType, computation_dtype, is_float
from lstmc.passes.cleanup.dce import dce
from lstmc.support.limits import MAX_SIZE
from lstmc.torch.backward_reads import BackwardReads
from lstmc.torch.calls import Call, Layout
from lstmc.torch.capture import capture
from lstmc.torch.courses import SYMBOLIC, Axis
from lstmc.torch.operators import movement, rule_for
from lstmc.torch.operators.complex_numbers import ComplexCall, Paired
from lstmc.torch.operators.formulas import evaluated
from lstmc.torch.operators.table import Context, Rule, cast, is_complex, our_dtype

# These choose only the type of the result, which is known, or where and how it is stored.
_STORAGE = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


@dataclass(frozen=True)
class Translation:
    """The module's inputs are the call's tensors, and then a seed if it is random.

    Its outputs are the tensors of the layout, and then the new contents of those that are `written` in place.
    """

    module: Module
    layout: Layout
    written: tuple[int, ...]
    is_random: bool
    complex_outputs: tuple[int, ...]  # the places of those whose last axis holds the two parts
    backward_reads: BackwardReads | None = field(compare=False)


def translate(call: Call, tensors: Sequence[Tensor], symbols: Mapping[Axis, str]) -> Translation:
    """With these tensors in the places of the call's. An axis gets its symbol unless the module's code fixes it."""
    graph, context = capture(call, tensors, symbols), Context()
    outputs = [*graph.outputs, *graph.written.values()]
    values: dict[Any, Any] = {}  # for the nodes, and for PyTorch's symbols
    with entered(TraceFrame(Builder(), in_op=True)) as b:
        for place, node in enumerate(graph.inputs):
            values[node] = _input(node.meta["val"], place, symbols)
            _bind_sizes(node.meta["val"], values[node], values)
        _evaluate(graph.nodes, values, context)
        if not values.keys() >= set(outputs):
            raise Error("the backward of a torch.autograd.Function stores a gradient; it may only return them")
        results = [movement.whole(values[node]).value for node in outputs]
        if any(result.dtype == BFLOAT16 for result in results):
            raise Error("forward gives a bfloat16 tensor; keep the module in float32, and pass precision='bfloat16'")
        module = b.module({f"output{index}": x for index, x in enumerate(results)})
    paired = tuple(place for place, node in enumerate(outputs) if node.meta["val"].is_complex())
    is_random = context.seed is not None
    return Translation(dce(module), graph.layout, tuple(graph.written), is_random, paired, graph.backward_reads)


def _input(example: Tensor, place: int, symbols: Mapping[Axis, str]) -> Tracer:
    sizes: list[Any] = [size.node.expr if isinstance(size, torch.SymInt) else size for size in example.shape]
    is_free = [bool(getattr(size, "free_symbols", ())) for size in sizes]
    shape = [symbols[place, axis] if is_free[axis] else int(size) for axis, size in enumerate(sizes)]
    shape += [2] * example.is_complex()
    return Tracer(builder().input(f"input{place}", TensorType(shape, our_dtype(example.dtype))))


def _bind_sizes(example: Tensor, x: Tracer, values: MutableMapping[Any, Any]) -> None:
    """Where the module's code compares a size with a number, the trace holds only on one side of that number."""
    sizes, origin = builder().sizes, "the course that forward took"
    if isinstance(number := getattr(example, "data_in_trace", None), torch.SymFloat):
        values[number.node.expr] = Tracer(x.value, weak=True)
    for theirs, ours in zip(example.shape, x.shape, strict=False):
        if isinstance(theirs, torch.SymInt) and isinstance(ours, Size):
            values.setdefault(theirs.node.expr, ours)
            span = theirs.node.shape_env.bound_sympy(theirs.node.expr)
            if span.lower > 2:  # PyTorch takes every symbolic size to be at least 2
                sizes.require(Constraint(ours.dim, ">=", int(span.lower), origin))
            if span.upper < MAX_SIZE:
                sizes.require(Constraint(ours.dim, "<=", int(span.upper), origin))


def as_pairs(x: Tensor) -> Tensor:
    """A complex tensor as a translation holds it. Any other stays as it is."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def constant(b: Builder, tensor: Tensor, name: str = "") -> Value:
    wide = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
    return b.constant(as_pairs(wide).numpy(force=True), our_dtype(tensor.dtype), name=name)


def _evaluate(nodes: Sequence[torch.fx.Node], values: MutableMapping[torch.fx.Node, Any], context: Context) -> None:
    """A node that depends on a cotangent waits for its `custom_vjp`, and becomes part of that one's backward pass."""
    waiting: list[torch.fx.Node] = []
    for node in nodes:
        is_custom = node.target is torch.ops.lstmc.custom_vjp.default
        operands: Any = chain(*node.args[:2]) if is_custom else node.all_input_nodes  # type: ignore[arg-type]
        if node.target is torch.ops.lstmc.cotangent.default or not all(x in values for x in operands):
            waiting.append(node)
        elif "data" in node.meta:
            values[node] = Tracer(constant(builder(), node.meta["data"]))
        elif is_custom:
            values[node], waiting = _with_backward(node, waiting, values, context)
        else:
            values[node] = _applied(node, values, context)


def _with_backward(
    node: Any, waiting: Sequence[torch.fx.Node], values: MutableMapping[torch.fx.Node, Any], context: Context
) -> tuple[Any, list[torch.fx.Node]]:
    """Gives the results of a `custom_vjp` node, and the nodes that still wait. With no cotangents it has no rule."""
    outputs, inputs, cotangents, gradients = node.args
    read = {x: movement.whole(values[x]) for user in (*waiting, node) for x in user.all_input_nodes if x in values}
    read |= {x: value for x, value in values.items() if not isinstance(x, torch.fx.Node)}
    line = node.meta["line"]
    operands, seed = ([read[x] for x in outputs], [read[x] for x in inputs]), context.seed

    def backward(residuals: None, given: Sequence[Tracer]) -> Any:
        read.update(zip(cotangents, given, strict=True))
        _evaluate([x for x in waiting if x not in read], read, context)
        if context.seed is not seed:
            raise Error(f"{line}: random numbers in a backward pass are not supported; draw in forward")
        return None, [movement.whole(read[x]) for x in gradients]

    function = custom_vjp(lambda outputs, inputs: outputs, () if cotangents else (1,))
    if cotangents:
        function.defvjp(lambda outputs, inputs: (outputs, None), backward)
    else:  # it closes over the inputs, so that a derivative by them is refused
        function.defvjp(lambda outputs, inputs: (outputs, [-x for x in inputs]), lambda *given: [None])
    with builder().at(line):
        results = function(*operands)
    return results, [x for x in waiting if x not in read]


def _applied(node: torch.fx.Node, values: Mapping[torch.fx.Node, Any], context: Context) -> Any:
    line, expected = node.meta["line"], node.meta["val"]
    if not (rule := rule_for(node.target, is_complex=(has_complex := is_complex(node)))):
        raise Error(
            f"{line}: the operator {_name(node)} is not supported{' on complex tensors' * has_complex}; "
            "write it with other operators, or compile only the submodules that do not use it"
        )
    try:
        with builder().at(line):
            first = expected[0] if isinstance(expected, list | tuple) and expected else expected
            context.dtype = our_dtype(first.dtype) if isinstance(first, Tensor) else None
            if has_complex:
                args, kwargs = [_complex_call(node, values, context, getattr(first, "dtype", None))], {}
            else:
                args, kwargs = _operands(node, rule, values, context.dtype)
            try:
                return _converted(rule.function(*[context] * rule.context, *args, **kwargs), expected)
            except (TypeError, IndexError) as error:
                raise Error(f"it is not supported with these arguments ({error})") from error
    except Error as error:
        raise Error(f"{line}: {_name(node)}: {str(error).removeprefix(f'{line}: ')}") from error


def _value(given: Any, values: Mapping[Any, Any]) -> Any:
    if isinstance(given, SYMBOLIC):
        return evaluated(given.node.expr, values)
    return values[given] if isinstance(given, torch.fx.Node) else given


def _operands(node: torch.fx.Node, rule: Rule, values: Mapping[torch.fx.Node, Any], result: DType | None) -> Any:
    def operand(given: Any) -> Any:
        x = _value(given, values)
        x = x if rule.rows else movement.whole(x)
        # Sizes and numbers stay, as they take the type of the tensor beside them.
        if rule.promotes and result is not None and isinstance(x, Tracer) and not x.weak:
            return cast(x if is_float(x.dtype) and is_float(result) else cast(x, result), computation_dtype(result))
        return x

    args: Any = map_aggregate(node.args, operand)
    if rule.compares:
        common = our_dtype(torch.result_type(*map(_example, node.args)))
        args = tuple(cast(x, common) for x in args)
    return args, {name: map_aggregate(x, operand) for name, x in node.kwargs.items() if name not in _STORAGE}


def _complex_call(
    node: Any, values: Mapping[torch.fx.Node, Any], context: Context, result: torch.dtype | None
) -> ComplexCall:
    def operand(x: Any) -> Any:
        is_paired = isinstance(x, torch.fx.Node) and x.meta["val"].is_complex()
        return Paired(values[x]) if is_paired else movement.whole(_value(x, values))

    examples = [x.meta["val"] for x in node.all_input_nodes]
    types = [result] if result and result.is_complex else [x.dtype for x in examples]
    parts = computation_dtype(our_dtype(functools.reduce(torch.promote_types, types)))
    real = rule_for(node.target)
    function = functools.partial(real.function, *[context] * real.context) if real else None
    settings = {name: x for name, x in node.kwargs.items() if name not in _STORAGE}
    args, kwargs = map_aggregate((node.args, settings), operand)
    return ComplexCall(function, node.target._schema, args, kwargs, parts, result)


def _example(operand: Any) -> Any:
    """A tensor or a number that PyTorch promotes as it does this operand."""
    x = operand.meta["val"] if isinstance(operand, torch.fx.Node) else operand
    return x.node.pytype(1) if isinstance(x, SYMBOLIC) else x


def _converted(x: Any, like: Any) -> Any:
    """A rule's results in the types of PyTorch's, which must also have their shapes."""
    if isinstance(like, list | tuple):
        return list(map(_converted, x, like))
    if not isinstance(like, Tensor) or isinstance(x, movement.Rows):
        return x
    x = cast(x, our_dtype(like.dtype))
    sizes = zip(x.value.shape, like.shape, strict=False)
    differs = any(type(ours) is type(theirs) is int and ours != theirs for ours, theirs in sizes)
    if differs or x.ndim != like.ndim + like.is_complex():
        raise Error(f"it is not supported with these arguments, for which it gives the shape {list(like.shape)}")
    return x


def _name(node: torch.fx.Node) -> str:
    """With the function that the user called, if PyTorch expanded it."""
    caller = node.meta["caller"]
    return str(node.target) if caller is node.target else f"{node.target} (in {caller.overloadpacket.__name__})"
