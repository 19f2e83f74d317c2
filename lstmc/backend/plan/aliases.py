"""Outputs that are stored in the memory of an input. `aliases` maps each such input to its output.

The stores come after all other steps, which take inputs to be constant, and any of which may fail. Where the output
is a scatter into that same input, only the updates are stored, so the cost does not grow with the input.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lstmc.backend.plan.kernels import Kernel, copy, scatter
from lstmc.backend.plan.views import Buffer, Space, View
from lstmc.ir import Function, Module, Value, ops


def without_aliased(module: Module, aliases: Mapping[str, str]) -> Module:
    """The module as callers see it, who pass no buffers for the aliased outputs."""
    if not aliases:
        return module
    results = zip(module.output_names, module.main.results, strict=True)
    kept = {name: value for name, value in results if name not in aliases.values()}
    return replace(module, main=replace(module.main, results=tuple(kept.values())), output_names=tuple(kept))


def deferred_stores(
    module: Module, aliases: Mapping[str, str], inputs: Mapping[str, View]
) -> tuple[Function, list[View], Sequence[Kernel]]:
    """Splits a module into a function and the kernels that then update the inputs.

    The function's results are the plain outputs, and then what the kernels read, whose views are returned with it.
    """
    main, staged, kernels = module.main, list[tuple[Value, View]](), list[Kernel]()
    if not aliases:
        return main, [], []
    params = dict(zip(module.inputs, main.params, strict=True))
    results, nodes = dict(zip(module.output_names, main.results, strict=True)), list(main.nodes)

    def stage(value: Value) -> View:
        staged.append((value, Buffer(Space.WORKSPACE, value.dtype, value.type.size).whole(value.shape)))
        return staged[-1][1]

    for name, output in aliases.items():
        value = results.pop(output)
        node, is_shared = value.producer, bool(main.users[value]) or main.results.count(value) > 1
        if node and node.op is ops.SCATTER and node.operands[0] is params[name] and not is_shared:
            nodes.remove(node)
            indices, updates = map(stage, node.operands[1:])
            kernels.append(scatter(inputs[name], indices, updates, node))
        elif value is not params[name]:
            kernels.append(copy(stage(value), inputs[name], node.origin if node else ""))
    function = replace(main, nodes=tuple(nodes), results=(*results.values(), *(value for value, _ in staged)))
    return function, [view for _, view in staged], [kernel for kernel in kernels if 0 not in kernel.shape]
