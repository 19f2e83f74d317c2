"""Successive calls to a module, as one scan over it."""

from __future__ import annotations

from collections.abc import Mapping

from lstmc.ir import Builder, Module, Value
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Sizes
from lstmc.support.names import calls_symbol


def repeated(module: Module, carry: Mapping[str, str]) -> Module:
    """`carry` maps inputs to the outputs that feed them. The others gain a leading axis, which counts the calls."""
    b, calls = Builder(Sizes(module.constraints, unify=True)), dims.symbol(calls_symbol(module.symbols))
    inputs = {
        name: b.input(name, tensor if name in carry else tensor.with_shape((calls, *tensor.shape)))
        for name, tensor in module.inputs.items()
    }
    fed = [name for name in inputs if name not in carry]
    given = [name for name in module.output_names if name not in carry.values()]

    def step(b: Builder, states: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        arguments = dict(zip([*carry, *fed], [*states, *rows], strict=True))
        results = module.named(b.inline(module.main, [arguments[x] for x in inputs]))
        return [results[name] for name in carry.values()], [results[name] for name in given]

    states, ys = b.scan(step, [inputs[name] for name in carry], [inputs[name] for name in fed], length=calls)
    outputs = dict(zip([*carry.values(), *given], [*states, *ys], strict=True))
    return b.module({name: outputs[name] for name in module.output_names})
