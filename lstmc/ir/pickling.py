"""A module as flat lists, for pickle, which would otherwise recurse along every chain of producers."""

from __future__ import annotations

from typing import Any

from lstmc.ir.emitting.emitter import Emitter
from lstmc.ir.graph import Function, Graph
from lstmc.ir.sizes import Sizes


def flatten(module: Graph) -> dict[str, Any]:
    functions = sorted(module.bodies, key=lambda function: function.depth)  # so each follows those that it runs
    position = {function: index for index, function in enumerate(functions)}

    def flat(function: Function) -> tuple[Any, ...]:
        number = {value: index for index, value in enumerate(function.users)}
        nodes = [
            (
                node.op.name,
                [number[operand] for operand in node.operands],
                {**node.attrs, **({"body": position[node.body]} if node.body else {})},
                [result.name for result in node.results],
                node.origin,
            )
            for node in function.nodes
        ]
        params = [(param.name, param.type) for param in function.params]
        return function.name, params, nodes, [number[result] for result in function.results]

    return {
        "functions": [flat(function) for function in functions],
        "outputs": module.output_names,
        "constraints": module.constraints,
    }


def unflatten(flat: dict[str, Any]) -> Graph:
    sizes = Sizes(flat["constraints"])
    functions: list[Function] = []
    for function_name, params, nodes, results in flat["functions"]:
        b = Emitter(sizes)
        values = [b.input(name, tensor) for name, tensor in params]
        for op, operands, attrs, name, origin in nodes:
            b.origin = origin
            body = {"body": functions[attrs["body"]]} if "body" in attrs else {}
            values += b.emit(op, [values[index] for index in operands], {**attrs, **body}, name=name)
        functions.append(b.function([values[index] for index in results], function_name))
    return Graph(functions[-1], flat["outputs"], flat["constraints"])
