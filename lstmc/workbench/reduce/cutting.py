"""Edits that remove nodes from an example. The recorded results of those nodes become inputs or constants."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np

from lstmc.errors import Error
from lstmc.ir import Builder, Function, Node, TensorType, Value, ops, rewrite
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import BOOL, Array
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.cleanup.inline import inline
from lstmc.passes.subgraphs import copy_nodes
from lstmc.workbench.reduce.example import Example

T = TypeVar("T")

# An edit raises `Error` where it does not apply.
Edit: TypeAlias = Callable[[], Example]


def keep_a_chunk(example: Example) -> Iterator[Edit]:
    """Most faults lie in a few neighbouring nodes, and this finds those in a logarithmic number of tries."""
    for chunk in chunks([x for x in example.module.main.nodes if x.op is not ops.CONSTANT], overlapping=True):
        yield partial(_cut, example, chunk, keep=True)


def drop_a_chunk(example: Example) -> Iterator[Edit]:
    for chunk in chunks(example.module.main.nodes):
        yield partial(_cut, example, chunk)
        yield partial(_cut, example, chunk, as_constants=True)


def drop_outputs(example: Example) -> Iterator[Edit]:
    """Dead code goes by an edit of its own, as it may be what a pass trips over."""
    main = example.module.main
    for dropped in (*chunks(range(len(main.results))), ()):  # with none, the unread inputs still go
        kept = [x for index, x in enumerate(main.results) if index not in dropped]
        yield partial(_submodule, example, main.nodes, kept, example.recording.latest)
    yield lambda: Example(dce(example.module), example.inputs)


def extract_bodies(example: Example) -> Iterator[Edit]:
    """A body takes the module's place, with the arguments of its first run or its last."""
    recording, constant = example.recording, _made_of_constants(example.module.main)
    for body in example.module.bodies[1:]:
        for arrays in (recording.earliest, recording.latest):
            yield partial(_submodule, example, body.nodes, body.results, arrays, constant)
    yield lambda: Example(inline(example.module), example.inputs)


def bypass_values(example: Example) -> Iterator[Edit]:
    """In any function, the readers of a value get an earlier one of its type, or a constant."""
    for function in example.module.bodies:
        read: dict[TensorType, dict[Value, None]] = defaultdict(dict)
        for node in function.nodes:
            for operand in node.operands:
                read[operand.type][operand] = None
            for value in node.results if node.operands else ():
                alike = list(read[value.type])
                own = [x for x in node.operands if x.type == value.type]
                for other in dict.fromkeys((*alike[:2], *own[:2], None)):
                    yield from (partial(_replaced, example, value, other, pruned) for pruned in (True, False))


def chunks(items: Sequence[T], *, overlapping: bool = False) -> Iterator[Sequence[T]]:
    """Yields all the items, then their halves, their quarters and so on, as delta debugging does."""
    length = len(items)
    while length:
        stride = (length + 1) // 2 if overlapping else length
        yield from (items[start : start + length] for start in range(0, len(items) - length + stride, stride))
        length = (length + 1) // 2 if length > 1 else 0


def _cut(example: Example, chunk: Sequence[Node], *, keep: bool = False, as_constants: bool = False) -> Example:
    """Drops a chunk of nodes, or keeps it alone. What the dropped ones read becomes an output, to show the fault."""
    main = example.module.main
    dropped = {x for x in main.nodes if x.op is not ops.CONSTANT} - set(chunk) if keep else set(chunk)
    kept = [node for node in main.nodes if node not in dropped]
    outputs = [
        value
        for node in kept
        for value in node.results
        if value in main.results or (node.op is not ops.CONSTANT and not dropped.isdisjoint(main.users[value]))
    ]
    constant = _made_of_constants(main) if keep else {x for node in chunk for x in node.results if as_constants}
    outputs = outputs or [x for node in kept[-1:] for x in node.results]
    return _submodule(example, kept, outputs, example.recording.latest, constant)


def _made_of_constants(function: Function, params: Iterable[Value] = ()) -> set[Value]:
    """Finds the values that depend on constants alone. A pass may treat weights specially, so these stay constant."""
    found = set(params)
    for node in function.nodes:
        if found.issuperset(node.operands):
            found.update(node.results)
        if node.body:
            fixed = zip(node.body.params, node.operands[: node.attrs.get("consts")], strict=False)
            found |= _made_of_constants(node.body, (param for param, operand in fixed if operand in found))
    return found


def _submodule(
    example: Example,
    nodes: Sequence[Node],
    outputs: Sequence[Value],
    arrays: Mapping[Value, Array],
    constant: Collection[Value] = (),
) -> Example:
    """Builds a module of `nodes` and `outputs`. Their other operands become inputs or constants, from `arrays`."""
    used = dict.fromkeys((*(x for node in nodes for x in node.operands), *outputs))
    nodes = [node for node in nodes if node.op is not ops.CONSTANT or node.result in used]
    made = {value for node in nodes for value in node.results}
    read = [x for x in used if x not in made]
    symbols = {name for node in nodes for name in node.symbols} | {name for x in read for name in x.type.symbols}
    found = {node.binds for node in nodes}
    sizes = example.recording.sizes
    if not outputs or not all(x in arrays for x in read) or not symbols - found <= sizes.keys():
        raise Error("this part gives nothing, never runs, or has lost a size that the data decides")
    known = symbols.union(*(node.body.found for node in nodes if node.body))
    facts = [fact for fact in example.module.constraints if known.issuperset(fact.symbols)]
    b = Builder(Sizes(facts))
    inputs: dict[str, Array] = {}

    def new_input(hint: str, tensor: TensorType, array: Array) -> Value:
        names = itertools.chain([hint], (f"x{number}" for number in itertools.count()))
        name = next(name for name in names if name and name not in inputs)
        inputs[name] = np.array(array)
        return b.input(name, tensor)

    values = {
        x: b.constant(arrays[x]) if x in constant and x.type.is_static else new_input(x.name, x.type, arrays[x])
        for x in read
    }
    for name in sorted(symbols - found - {dims.symbol_name(size) for x in read for size in x.shape}):
        new_input(name, TensorType([name], BOOL), np.zeros(sizes[name], BOOL))  # only an axis can give it a value
    copy_nodes(b, nodes, values)
    named = {f"y{index}": values[x] for index, x in enumerate(dict.fromkeys(outputs))}
    return Example(b.module(named), inputs)


def _replaced(example: Example, value: Value, other: Value | None, pruned: bool) -> Example:
    """Replaces `value` by `other`, or if that is None, by a constant of its last recorded result."""
    arrays = example.recording.latest
    values: dict[Value, Value] = {}

    def replacement(b: Builder) -> Value:
        if other:
            return values[other]
        is_known = value.type.is_static and value in arrays
        return b.constant(arrays[value]) if is_known else b.full(value.shape, 1, value.dtype)

    def rule(b: Builder, node: Node, operands: list[Value]) -> list[Value] | None:
        values.update(zip(node.operands, operands, strict=True))
        if value not in node.results:
            return None
        results = b.copy(node, operands) if len(node.results) > 1 else [value]
        return [replacement(b) if old is value else new for old, new in zip(node.results, results, strict=True)]

    module = rewrite(example.module, rule)
    return Example(dce(module) if pruned else module, example.inputs)
