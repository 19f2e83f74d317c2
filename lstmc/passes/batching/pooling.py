"""One step of some of a pool's streams: a gather of their states, and the model mapped over them.

(x, state) -> (y, next)   becomes   (rows[n], x[n], states[pool]) -> (y[n], next[n])

The IR has no way to change an input, so whoever runs the module stores `next` in those rows of `states`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lstmc.errors import IRError
from lstmc.ir import Builder, Function, Module, Node, TensorType, Value, ops, rewrite
from lstmc.ir.building.rewriting import builder_for
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.sizes import Constraint
from lstmc.ir.types import INT64
from lstmc.passes.batching.vmap import mapped
from lstmc.support.limits import MAX_SIZE
from lstmc.support.names import unused


@dataclass(frozen=True)
class Pooling:
    """A pass, with the names that it adds to a module. It needs nothing, and changes no rounding."""

    carry: Mapping[str, str]
    rows: str  # the input that lists the rows to step
    count: str  # the symbol for their number
    size: str  # the symbol for the number of rows in the pool
    checks_rows: bool  # that they exist and are distinct, which takes a pass over the pool's row numbers

    @classmethod
    def of(cls, module: Module, carry: Mapping[str, str], *, checks_rows: bool = False) -> Pooling:
        count, size = (unused(name, module.symbols) for name in ("rows", "pool"))
        return cls(carry, unused("rows", module.inputs), count, size, checks_rows)

    def __call__(self, module: Module) -> Module:
        try:
            return self._pooled(module, mapped)
        except IRError:
            # Rows cannot share work on sizes that differ between them, but they can take turns in bounded buffers.
            is_seen = any(name in module.found for tensor in module.outputs.values() for name in tensor.symbols)
            if not module.found or is_seen or MAX_SIZE in module.found.values():
                raise
        return self._pooled(module, _in_turn)

    def _pooled(
        self, module: Module, over_rows: Callable[[Builder, Function, list[Value], Dim], list[Value]]
    ) -> Module:
        b, count, size = builder_for(module), dims.symbol(self.count), dims.symbol(self.size)
        rows = b.input(self.rows, TensorType((count,), INT64))
        inputs = {
            name: b.input(name, tensor.with_shape((size if name in self.carry else count, *tensor.shape)))
            for name, tensor in module.inputs.items()
        }
        for name, source in self.carry.items():
            for old, new in zip(module.inputs[name].shape, module.outputs[source].shape, strict=True):
                b.sizes.require(Constraint(old, "==", new, f"the state {name!r} to keep its shape"))
        with b.at("the pool"):
            rows = _checked(b, rows, size) if self.checks_rows and self.carry else rows
            arguments = [b.gather(x, rows) if name in self.carry else x for name, x in inputs.items()]
        results = over_rows(b, rewrite(module, self._decide_carried).main, arguments, count)
        return b.module(dict(zip(module.output_names, results, strict=True)))

    def _decide_carried(self, b: Builder, node: Node, _: list[Value]) -> Value | None:
        if node.op is not ops.CARRIED:
            return None
        return b.constant(any(name in node.attrs["outputs"] for name in self.carry.values()))


def _in_turn(b: Builder, function: Function, arguments: list[Value], rows: Dim) -> list[Value]:
    return b.scan(lambda b, _, row: ([], b.inline(function, row)), [], arguments, length=rows)[1]


def _checked(b: Builder, rows: Value, size: Dim) -> Value:
    """Each entry marks its row, and must find its own mark there. Beyond the pool, a gather finds zero."""
    marks = b.add(b.iota(rows.shape[0]), 1)
    found = b.gather(b.scatter(b.zeros(TensorType((size,), INT64)), rows, marks, 0), rows)
    return b.check(b.eq(found, marks), rows, "index", "a row is not in the pool, or is listed twice")
