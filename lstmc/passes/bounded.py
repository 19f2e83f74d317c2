"""Gives a module with sizes that the data decides an interface that native code can serve without allocating.

    x[T], steps -> y[n]    becomes    x[T], steps, an empty [N, 0] -> y[a bound on n], the shape of y

A size with no bound, such as a number of steps, becomes one more symbol of the inputs, which the caller works out.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lstmc.ir import Builder, Module, Node, TensorType
from lstmc.ir.building.inlining import inline_resized
from lstmc.ir.emitting.scope import parameters_like
from lstmc.ir.shapes import bounds, dims
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import BOOL
from lstmc.passes.subgraphs import needed_nodes
from lstmc.support.limits import MAX_SIZE
from lstmc.support.names import unused


@dataclass(frozen=True)
class EntrySize:
    """A size that depends on the data, and is computed before the entry is called.

    `name` is both a symbol and the empty input that has it. `finder` gives its value from the model's inputs.
    """

    name: str
    finder: Module
    message: str


@dataclass(frozen=True)
class Bounded:
    """A module whose interface has no size that the data decides.

    `shapes` maps each output that is now flat and padded to the output that holds its true shape.
    """

    module: Module
    entry_sizes: tuple[EntrySize, ...]
    shapes: Mapping[str, str]


def bounded(module: Module) -> Bounded:
    if not module.found:
        return Bounded(module, (), {})
    entries: dict[str, EntrySize] = {}
    for node in module.main.nodes:
        if node.binds and node.attrs["most"] == MAX_SIZE:
            name = unused(f"size{len(entries)}", [*module.symbols, *module.inputs])
            entries[node.binds] = EntrySize(name, _finder(module, node), node.attrs["message"])
    sizes = {found: dims.symbol(entry.name) for found, entry in entries.items()}
    limits = {name: dims.substitute(most, sizes) for name, most in module.found.items()}

    b = Builder(Sizes(fact.substituted(sizes) for fact in module.constraints))
    arguments = parameters_like(b, module.main)
    for entry in entries.values():
        b.input(entry.name, TensorType((entry.name, 0), BOOL))
    outputs = module.named(inline_resized(b, module.main, arguments, sizes, {}))
    shapes = {}
    for name, y in list(outputs.items()):
        if not limits.keys().isdisjoint(y.type.symbols):
            room = b.sizes.simplify(dims.product(bounds.upper_bound(size, limits) for size in y.shape))
            outputs[name] = b.pad(b.reshape(y, [y.type.size]), 0, 0, room - y.type.size)
            shapes[name] = unused(f"{name}_shape", outputs)
            outputs[shapes[name]] = b.stack(list(map(b.dim, y.shape)))
    return Bounded(b.module(outputs), tuple(entries.values()), shapes)


def _finder(module: Module, binder: Node) -> Module:
    main, wanted, symbols = module.main, list(binder.operands), set(module.symbols)
    while missing := {name for node in needed_nodes(main, wanted) for name in node.symbols} - symbols:
        wanted += [node.result for node in main.nodes if node.binds in missing]
        symbols |= missing
    function = replace(main, nodes=tuple(needed_nodes(main, wanted)), results=binder.operands)
    known = {*symbols, *Module(function, ("size",)).found}
    return Module(function, ("size",), tuple(fact for fact in module.constraints if known.issuperset(fact.symbols)))
