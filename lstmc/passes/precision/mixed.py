"""Conversion to another float type."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lstmc.errors import Error
from lstmc.ir import Builder, Function, Kind, Module, Node, Value, ops
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.graph import carry_through
from lstmc.ir.ops.elementwise import convert
from lstmc.ir.structure import function_key
from lstmc.ir.types import DType, is_float, widens_exactly
from lstmc.passes.cleanup.dce import prune
from lstmc.passes.cleanup.known import Folder, Known, compact, dense_constant
from lstmc.passes.precision.flow import Answers, result_formats
from lstmc.passes.precision.overflow import guard_overflow
from lstmc.passes.precision.policy import Format, Overrides, Policy
from lstmc.passes.registry import register
from lstmc.passes.subgraphs import needed_nodes, operand_of
from lstmc.support.arguments import explained


@register("mixed-precision")
@explained
def mixed_precision(
    module: Module,
    dtype: object = "float16",
    *,
    accumulate: object = None,
    keep_io_types: bool = True,
    policy: Overrides | None = None,
) -> Module:
    """Convert a module to compute in `dtype`. This changes rounding, as it is meant to.

    For float16 and bfloat16, an op's class decides: `always` converts its operands (products), `follow` takes
    the type of its computed operands (elementwise ops, views), and `never` stays at float32 or above (exp, log,
    pow, reductions). Products give float32, unless `accumulate` is `dtype`. For float32 and float64, every
    float computation takes that type.

    `policy` overrides classes: `{"tanh": "never"}`, or a function from a node to a class or None. Without
    `keep_io_types`, float inputs and outputs take `dtype` too. Constants are converted now, and one that
    overflows is an error; a value that comes from constants but is not computed now is checked when it is.
    Calls and scans stay, dead nodes go, and a second run changes nothing.
    """
    rules = Policy(dtype, accumulate, policy)
    if not isinstance(keep_io_types, bool):
        raise Error(f"keep_io_types must be True or False, not {keep_io_types!r}")

    def interface(value: Value) -> DType:
        return rules.target if is_float(value.dtype) and not keep_io_types else value.dtype

    shared = _Shared(rules)
    main = _Conversion(builder_for(module), shared)
    arguments = [_Argument(Format(interface(param), flexible=True)) for param in module.main.params]
    results = main.replay(module.main, arguments)
    outputs = [main.as_dtype(new, interface(old)) for new, old in zip(results, module.main.results, strict=True)]
    for output in outputs if keep_io_types else ():
        shared.originals.pop(output, None)  # back in its own type, it overflows only where it did before
    converted = main.b.module(module.named(outputs))
    return prune(guard_overflow(converted, shared.originals, shared.known), keep_call_results=True)


class _Argument(NamedTuple):
    """What a body knows of one parameter. Where `caller_casts`, it asks for other types instead of casting."""

    format: Format
    caller_casts: bool = False
    is_constant: bool = False


class _Body(NamedTuple):
    """A converted body. Each of `sources` is the operand that a parameter takes, as (index, dtype)."""

    function: Function
    sources: list[tuple[int, DType]]
    results: list[Format]


class _Shared:
    """What the conversions of all a module's functions have in common."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.folder = policy, Folder()
        self.twins: dict[Hashable, Function] = {}  # other arguments often give the same body
        self.answers: Answers = {}
        self.known: dict[Value, Known] = {}
        self.originals: dict[Value, Value] = {}  # for each value made by converting another
        self.bodies: dict[tuple[Function, tuple[_Argument, ...], int, int], _Body] = {}


class _Conversion:
    """Converts one function, for given types of its arguments. All its tables are keyed by new values."""

    def __init__(self, b: Builder, shared: _Shared) -> None:
        self.b, self._shared, self._policy, self._known = b, shared, shared.policy, shared.known
        self._index: dict[Value, int] = {}
        self._flexible: set[Value] = set()
        self._cast_by_caller: dict[Value, bool] = {}  # parameters and their views, each with whether it is constant
        self._versions: dict[tuple[Value, DType], Value] = {}

    def replay(self, function: Function, arguments: Sequence[_Argument]) -> list[Value]:
        params: list[Value] = []
        for index, (param, argument) in enumerate(zip(function.params, arguments, strict=True)):
            params.append(new := self.b.input(param.name, param.type.with_dtype(argument.format.dtype)))
            self._index[new] = index
            if argument.caller_casts:
                self._cast_by_caller[new] = argument.is_constant
        self._note_formats(params, (argument.format for argument in arguments))
        return carry_through(function, params, self._node)

    def _node(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        with self.b.at(node.origin):
            if node.op is ops.CUSTOM_VJP:
                return self._custom_rule(node, operands)
            return self._structure(node, operands) if node.body else self._primitive(node, operands)

    def as_dtype(self, value: Value, dtype: DType) -> Value:
        """`value` in another type, made once, and as near to its source as is free."""
        views: list[Node] = []
        while value.dtype != dtype and (value, dtype) not in self._versions:
            if value in self._cast_by_caller and value.producer:
                views.append(value.producer)
                value = value.producer.operands[0]
            elif value not in self._known and _is_widened(value) and value.producer:
                (value,) = value.producer.operands
            else:
                self._versions[value, dtype] = self._converted(value, dtype)
        value = self._versions.get((value, dtype), value)
        for view in reversed(views):
            (value,) = self.b.copy(view, [value])
            self._versions[view.result, dtype] = value
        return value

    def _converted(self, value: Value, dtype: DType) -> Value:
        if value in self._cast_by_caller:
            param = self.b.input(value.name, value.type.with_dtype(dtype))
            self._index[param] = self._index[value]
            return param
        # A cast out of the target type is left to `fold`, so that the module still shows what it was rounded to.
        if (known := self._known.get(value)) is None or value.dtype == self._policy.target:
            converted = self.b.cast(value, dtype)
        else:
            with np.errstate(all="ignore"):
                array = convert(compact(known.array), dtype)
            converted = self.b.broadcast(dense_constant(self.b, array, known.name), value.shape)
            spread = array if array.shape == value.shape else np.broadcast_to(array, known.array.shape)
            self._known[converted] = Known(spread, dtype, known.name)
        self._shared.originals[converted] = value
        return converted

    def _format(self, value: Value) -> Format:
        return Format(value.dtype, value in self._flexible)

    def _note_formats(self, values: Iterable[Value], formats: Iterable[Format]) -> None:
        self._flexible.update(value for value, format in zip(values, formats, strict=False) if format.flexible)

    def _primitive(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        common, formats = self._policy.formats(node, list(map(self._format, operands)))
        if node.op is ops.CAST and formats[0].dtype == operands[0].dtype:
            return [self._bypassed(operands[0], node.result.dtype)]
        if common is not None:
            operands = [self.as_dtype(x, common) if is_float(x.dtype) else x for x in operands]
        changed = {"dtype": formats[0].dtype} if node.op in (ops.CAST, ops.MATMUL) else {}
        results = self.b.copy(node, operands, **changed)

        self._note_formats(results, formats)
        if node.op.kind is Kind.VIEW and operands[0] in self._cast_by_caller:
            self._cast_by_caller[results[0]] = self._cast_by_caller[operands[0]]
        if all(operand in self._known for operand in operands) and results and results[0].producer:
            known = self._shared.folder.evaluate(results[0].producer, [self._known[operand] for operand in operands])
            self._known.update(zip(results, known or (), strict=False))
        return results

    def _bypassed(self, source: Value, dtype: DType) -> Value:
        """In place of a cast that goes. One that is needed after all keeps its place, so a second run moves nothing."""
        if source not in self._known:
            self.as_dtype(source, dtype)
        return source

    def _structure(self, node: Node, operands: list[Value]) -> tuple[Value, ...]:
        first, count = node.attrs.get("consts", len(operands)), node.attrs.get("carries", 0)
        arguments = []
        for index, operand in enumerate(operands):
            is_constant = operand in self._known or self._cast_by_caller.get(operand, False)
            # Casting all of xs ahead of the loop would take a buffer that grows with their length.
            caller_casts = index < first or (index >= first + count and is_constant)
            arguments.append(_Argument(self._format(operand), caller_casts, is_constant and caller_casts))

        formats = [argument.format for argument in arguments]
        carries = result_formats(node, formats, self._policy, self._shared.answers)[:count] if count else []
        arguments[first : first + count] = map(_Argument, carries)
        body = self._body(node.attrs["body"], tuple(arguments), first, count)

        consts = {"consts": sum(index < first for index, _ in body.sources)} if node.op in ops.LOOPS else {}
        passed = [self.as_dtype(operands[index], dtype) for index, dtype in body.sources]
        results = self.b.copy(node, passed, body=body.function, **consts)
        self._note_formats(results, [*carries, *body.results[count:]])
        return results

    def _custom_rule(self, node: Node, operands: list[Value]) -> tuple[Value, ...]:
        """Values pass through as they are. The backward rule keeps its own types, between casts."""
        inner, body = self.b.detached(), node.attrs["body"]
        params = [inner.cast(inner.input("", x.type), old.dtype) for x, old in zip(operands, body.params, strict=True)]
        terms = [inner.cast(term, x.dtype) for term, x in zip(inner.inline(body, params), operands, strict=False)]
        results = self.b.copy(node, operands, body=inner.function(terms))
        self._note_formats(results, map(self._format, operands))
        return results

    def _body(self, function: Function, arguments: tuple[_Argument, ...], first: int, count: int) -> _Body:
        """`count` carries start at parameter `first`."""
        key = function, arguments, first, count
        if key not in self._shared.bodies:
            inner = _Conversion(self.b.detached(), self._shared)
            results = inner.replay(function, arguments)
            formats = list(map(inner._format, results))
            for index, carry in enumerate(arguments[first : first + count]):
                results[index] = inner.as_dtype(results[index], carry.format.dtype)
            # Each parameter that was added in another type goes beside its original.
            converted = inner.b.function(results, function.name)
            # Those that nothing reads go now, which saves rebuilding every caller to drop them.
            nodes = tuple(needed_nodes(converted, converted.results, must_run=set(converted.nodes)))
            read = {*converted.results, *converted.params[first : first + count]}
            read.update(operand for node in nodes for operand in node.operands)
            params = tuple(sorted(filter(read.__contains__, converted.params), key=inner._index.__getitem__))
            sources = [(inner._index[param], param.dtype) for param in params]
            converted = dataclasses.replace(converted, params=params, nodes=nodes)
            converted = self._shared.twins.setdefault((function, function_key(converted)), converted)
            self._shared.bodies[key] = _Body(converted, sources, formats)
        return self._shared.bodies[key]


def _is_widened(value: Value) -> bool:
    """Whether `value` is a cast that lost nothing, so that its source serves as well."""
    source = operand_of(value, ops.CAST)
    return source is not None and widens_exactly(source.dtype, value.dtype)
