"""Loops, conditionals, calls and resource variables. Variables pass through a body as its other values do."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from lstmc.errors import Error
from lstmc.frontend.library.control import Branch, conditional
from lstmc.frontend.tflite.builder import Item, Resource, TfliteBuilder, UnwrittenList
from lstmc.frontend.tflite.file import Damaged, item
from lstmc.frontend.tflite.table import call, operator
from lstmc.ir import TensorType, Value
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import BOOL
from lstmc.passes.loops.loop import Loop
from lstmc.passes.loops.trip_counts import UNBOUNDED, TripCount


def _truth(b: TfliteBuilder, results: Sequence[Item]) -> Value:
    if len(results) != 1 or (flag := b.tensor_of(results[0])).dtype != BOOL:
        raise Damaged("a condition is not one bool")
    return b.reshape(flag, ())


def _like(b: TfliteBuilder, new: Item, old: Value) -> Value:
    value = b.tensor_of(new)
    if not b.sizes.match_types(value.type, old.type):
        raise Error(f"a value is {old.type} in one step or branch and {value.type} in another; give it a fixed shape")
    return value


@operator("WHILE", takes="items")
def while_(b: TfliteBuilder, *initial: Item, cond_subgraph_index: int = 0, body_subgraph_index: int = 0) -> list[Item]:
    """It emits a plain loop that stops, which `count-loops` makes a scan."""
    graph = item(b.reading.file.subgraphs, body_subgraph_index, "subgraph")
    if not len(graph.inputs) == len(graph.outputs) == len(initial):
        raise Damaged(f"the body of a loop does not take and give its {len(initial)} values")
    # The converter threads weights and sizes through the loop. The body needs to see those as they are.
    changing = [x is not y for x, y in zip(graph.inputs, graph.outputs, strict=True)]
    typed = _with_typed_lists(b, body_subgraph_index, initial)
    starts = {i: b.tensor_of(x) for i, x in enumerate(typed) if changing[i]}
    first = [_truth(b, call(b, cond_subgraph_index, initial)), *starts.values(), *b.variables.values()]

    inner = b.nested()
    inner.input("going", TensorType((), BOOL))
    carries = {i: inner.input(x.name, x.type) for i, x in starts.items()}
    inner.variables = {key: inner.input(x.name, x.type) for key, x in b.variables.items()}
    results = call(inner, body_subgraph_index, [carries.get(i, x) for i, x in enumerate(initial)])
    following = {i: _like(inner, results[i], x) for i, x in carries.items()}
    again = _truth(inner, call(inner, cond_subgraph_index, [following.get(i, x) for i, x in enumerate(initial)]))
    variables = [_like(inner, inner.variables[key], x) for key, x in b.variables.items()]
    body = inner.function([again, *following.values(), *variables])

    loop = Loop(b, body, inner.captured, first, [], UNBOUNDED, reverse=False, stops=True)
    length, is_bounded = _length(b, TripCount(loop, b.captures))
    going, *finals = replace(loop, length=length).emit()
    if not is_bounded:
        b.check(b.not_(going), going, "condition", f"{b.origin}: it has not stopped after max_steps={length}")
    b.variables = dict(zip(b.variables, finals[len(starts) :], strict=True))
    last = dict(zip(starts, finals, strict=False))
    return [last.get(i, x) for i, x in enumerate(initial)]


def _with_typed_lists(b: TfliteBuilder, body: int, initial: Sequence[Item]) -> Sequence[Item]:
    """Fill each unwritten list with zeros. A trial step, which is then thrown away, shows the type of its rows."""
    if not any(isinstance(x, UnwrittenList) for x in initial):
        return initial
    pairs = zip(initial, call(b.nested(), body, initial), strict=True)
    return [b.zeros(y.type) if isinstance(x, UnwrittenList) and isinstance(y, Value) else x for x, y in pairs]


def _length(b: TfliteBuilder, count: TripCount) -> tuple[Dim, bool]:
    """Return the most steps that a loop may take, and whether its own condition says so."""
    if bounds := [bound for bound in count.bounds() if not b.sizes.at_least(bound, UNBOUNDED)]:
        return b.sizes.simplify(functools.reduce(dims.minimum, bounds)), True
    if b.reading.max_steps is None:
        raise Error("no constant or size limits its steps; give a limit with max_steps=N, or --max-steps N")
    return b.reading.max_steps, False


@operator("IF", takes="items")
def if_(
    b: TfliteBuilder, condition: Item, *arguments: Item, then_subgraph_index: int = 0, else_subgraph_index: int = 0
) -> list[Value]:
    builders, results = [b.nested(), b.nested()], []
    for inner, index in zip(builders, (then_subgraph_index, else_subgraph_index), strict=True):
        outputs = list(map(inner.tensor_of, call(inner, index, arguments)))
        results.append([*outputs, *(inner.variables[key] for key in b.variables)])
    if len(results[0]) != len(results[1]):
        raise Damaged("the branches of a conditional give different numbers of results")
    results[1] = [_like(builders[1], new, old) for old, new in zip(*results, strict=True)]
    branches = [Branch(inner.function(ys), inner.captured) for inner, ys in zip(builders, results, strict=True)]
    chosen = conditional(b, _truth(b, [condition]), *branches)
    count = len(chosen) - len(b.variables)
    b.variables = dict(zip(b.variables, chosen[count:], strict=True))
    return chosen[:count]


@operator("STABLEHLO_COMPOSITE", takes="items")
def composite(b: TfliteBuilder, *arguments: Item, decomposition_subgraph_index: int = 0) -> list[Item]:
    return call(b, decomposition_subgraph_index, arguments)


@operator("CALL_ONCE")
def call_once(b: TfliteBuilder, *, init_subgraph_index: int = 0) -> list[Item]:
    """What it assigns are the values that variables have after a reset."""
    if b.is_nested:
        raise Error("it is within WHILE or IF, which is not supported")
    before, assigned = dict(b.variables), dict(b.reading.assigned)
    call(b, init_subgraph_index, [])
    b.reading.assigned = assigned
    b.variables |= {key: b.reading.start(b, key, x) for key, x in b.variables.items() if x is not before.get(key)}
    return []


@operator("VAR_HANDLE")
def var_handle(b: TfliteBuilder, *, container: str = "", shared_name: str = "") -> Resource:
    return Resource(container, shared_name)


def _resource(handle: Item) -> Resource:
    if not isinstance(handle, Resource):
        raise Error("its variable must come from VAR_HANDLE; convert the model with TensorFlow 2.6 or later")
    return handle


@operator("READ_VARIABLE", takes="items")
def read_variable(b: TfliteBuilder, handle: Item) -> Value:
    if (key := _resource(handle)) not in b.variables:
        raise Error(f"the variable {key.name!r} has no value yet; give it an initial one")
    return b.variables[key]


@operator("ASSIGN_VARIABLE", takes="items")
def assign_variable(b: TfliteBuilder, handle: Item, value: Item) -> list[Item]:
    b.assign(_resource(handle), b.tensor_of(value))
    return []
