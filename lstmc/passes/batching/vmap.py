"""Mapping a function over a new leading axis, with no loop over that axis.

f: ([K], [K, N]) -> [N]   becomes   ([rows, K], [K, N]) -> [rows, N]
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lstmc.ir import Builder, Function, Module, Value
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.ops.rules import batch_function
from lstmc.ir.shapes.dims import Dim


def vmap(module: Module, rows: Dim, shared: Collection[str] = ()) -> Module:
    """The module with a leading axis of `rows` on every output, and on every input that is not `shared`.

    No row reads another's values. A check that fails for one row fails the call. It needs nothing, and changes
    no rounding, though the backend may add the terms of a reduction in another order.
    """
    b = builder_for(module)
    arguments = [
        b.input(name, tensor if name in shared else tensor.with_shape((rows, *tensor.shape)))
        for name, tensor in module.inputs.items()
    ]
    return b.module(dict(zip(module.output_names, mapped(b, module.main, arguments, rows), strict=True)))


def mapped(b: Builder, function: Function, arguments: Sequence[Value], rows: Dim) -> list[Value]:
    """Emit `function` for all the rows. An argument has a leading axis of `rows` or is shared; each result has one."""
    results = zip(batch_function(b, function, arguments, rows), function.results, strict=True)
    return [new if new.rank > old.rank else b.broadcast(new, (rows, *new.shape)) for new, old in results]
