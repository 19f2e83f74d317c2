"""One step of some of a pool's streams: a gather of their states, the model mapped over them, and a scatter.

(x, state) -> (y, next)   becomes   (rows[n], x[n], states[pool]) -> (y[n], next[pool])

With `next` as an alias of `states`, the scatter is made in place, and a call's cost does not grow with the pool.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from lstmc.errors import IRError
from lstmc.ir import Builder, Function, Module, TensorType, Value
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.ops.rules import batch_function
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Constraint
from lstmc.ir.types import INT64
from lstmc.support.limits import MAX_SIZE
from lstmc.support.names import unused

_OverRows = Callable[[Builder, Function, list[Value], Dim], list[Value]]


def pooled(module: Module, carry: Mapping[str, str], *, checks_rows: bool = False) -> Module:
    """The module for many streams, whose first input lists the rows to step. It needs nothing, and changes no rounding.

    With `checks_rows`, it checks that they exist and are distinct, which takes a pass over the pool's row numbers.
    """
    try:
        return _pooled(module, carry, checks_rows, mapped)
    except IRError:
        # Rows cannot share work on sizes that differ between them, but they can take turns in bounded buffers.
        is_seen = any(name in module.found for tensor in module.outputs.values() for name in tensor.symbols)
        if not module.found or is_seen or MAX_SIZE in module.found.values():
            raise
    return _pooled(module, carry, checks_rows, _in_turn)


def _pooled(module: Module, carry: Mapping[str, str], checks_rows: bool, over_rows: _OverRows) -> Module:
    b = builder_for(module)
    count, size = (dims.symbol(unused(name, module.symbols)) for name in ("rows", "pool"))
    rows = b.input(unused("rows", module.inputs), TensorType((count,), INT64))
    inputs = {
        name: b.input(name, tensor.with_shape((size if name in carry else count, *tensor.shape)))
        for name, tensor in module.inputs.items()
    }
    for name, source in carry.items():
        for old, new in zip(module.inputs[name].shape, module.outputs[source].shape, strict=True):
            b.sizes.require(Constraint(old, "==", new, f"the state {name!r} to keep its shape"))
    with b.at("the pool"):
        rows = _checked(b, rows, size) if checks_rows and carry else rows
        arguments = [b.gather(x, rows) if name in carry else x for name, x in inputs.items()]
    outputs = module.named(over_rows(b, module.main, arguments, count))
    with b.at("the pool"):
        return b.module(outputs | {new: b.scatter(inputs[old], rows, outputs[new]) for old, new in carry.items()})


def mapped(b: Builder, function: Function, arguments: list[Value], rows: Dim) -> list[Value]:
    """Emit `function` for all the rows. An argument has a leading axis of `rows` or is shared; each result has one."""
    results = zip(batch_function(b, function, arguments, rows), function.results, strict=True)
    return [new if new.rank > old.rank else b.broadcast(new, (rows, *new.shape)) for new, old in results]


def _in_turn(b: Builder, function: Function, arguments: list[Value], rows: Dim) -> list[Value]:
    return b.scan(lambda b, _, row: ([], b.inline(function, row)), [], arguments, length=rows)[1]


def _checked(b: Builder, rows: Value, size: Dim) -> Value:
    """Each entry marks its row, and must find its own mark there. Beyond the pool, a gather finds zero."""
    marks = b.add(b.iota(rows.shape[0]), 1)
    found = b.gather(b.scatter(b.zeros(TensorType((size,), INT64)), rows, marks, 0), rows)
    return b.check(b.eq(found, marks), rows, "index", "a row is not in the pool, or is listed twice")
