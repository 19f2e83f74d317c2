"""What a graph means, in NumPy. The interpreter and constant folding both rest on this."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from lstmc.errors import CheckError
from lstmc.ir import ops
from lstmc.ir.calling.signature import shape_at
from lstmc.ir.graph import Function, Node
from lstmc.ir.ops.elementwise import convert
from lstmc.ir.shapes import dims
from lstmc.ir.sizes import Constraint
from lstmc.ir.types import Array


@dataclass(frozen=True)
class Evaluator:
    """One call's context: the value of each symbol, and the outputs that the caller carries as state.

    `observe`, if given, sees each node with its results, every time that it runs.
    """

    sizes: Mapping[str, int] = field(default_factory=dict)
    carried: Collection[str] = ()
    observe: Callable[[Node, Sequence[Array]], None] | None = None
    constraints: Sequence[Constraint] = ()  # the module's, for the sizes that the data decides

    def function(self, function: Function, arguments: Sequence[Array]) -> list[Array]:
        values = dict(zip(function.params, arguments, strict=True))
        kept = set(function.results)
        for node in function.nodes:
            if node.op is ops.SIZE and node.binds:
                self = self._with_size(node, int(values[node.operands[0]]))
            values.update(zip(node.results, self.node(node, [values[x] for x in node.operands]), strict=True))
            for operand in node.operands:
                if function.users[operand][-1] is node and operand not in kept:
                    values.pop(operand, None)
        return [values[result] for result in function.results]

    def node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        """The results, each rounded to its type."""
        for result in node.results:
            if not result.type.is_static:
                shape_at(result.type, self.sizes)
        if node.op in ops.LOOPS:
            results = self._scan(node, operands)
        elif node.op is ops.CUSTOM_VJP:
            results = list(operands[: len(node.results)])
        elif node.body:
            results = self.function(node.body, operands)
        elif node.op is ops.CARRIED:
            results = [np.asarray(any(name in self.carried for name in node.attrs["outputs"]))]
        else:
            assert node.op.evaluate
            attrs = {name: dims.substitute_within(attribute, self.sizes) for name, attribute in node.attrs.items()}
            with np.errstate(all="ignore"):
                given = node.op.evaluate(*operands, **attrs)
                arrays = given if isinstance(given, tuple | list) else [given]
                results = [convert(np.asarray(x), y.dtype) for x, y in zip(arrays, node.results, strict=True)]
        if self.observe:
            self.observe(node, results)
        return results

    def _with_size(self, node: Node, count: int) -> Self:
        sizes = {**self.sizes, node.attrs["name"]: count}
        facts = (fact for fact in self.constraints if sizes.keys() >= set(fact.symbols))
        if not 0 <= count <= dims.evaluate(node.attrs["most"], sizes) or not all(fact.holds(sizes) for fact in facts):
            raise CheckError(node.attrs["message"])
        return replace(self, sizes=sizes)

    def _scan(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        consts, carries, xs = ops.split_scan_inputs(node, operands)
        ys = [np.zeros(shape_at(y.type, self.sizes), y.dtype) for y in ops.split_scan_outputs(node, node.results)[1]]
        steps = range(dims.evaluate(node.attrs["length"], self.sizes))
        for step in reversed(steps) if node.attrs["reverse"] else steps:
            if node.op is ops.WHILE and not carries[0]:
                break
            results = self.function(node.attrs["body"], [*consts, *carries, *(x[step, ...] for x in xs)])
            carries, rows = ops.split_scan_outputs(node, results)
            for y, row in zip(ys, rows, strict=True):
                y[step] = row
        return [*carries, *ys]
