"""One module for loops of every length, guessed from modules whose loops have neighbouring lengths.

The modules must have the same nodes. A size or a constant that differs between them is taken to be linear in the
lengths. Nothing here proves the guess, so its user must compare it with the original.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.ir import Builder, Function, Module, Node, TensorType, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, SymbolicDim
from lstmc.ir.sizes import Constraint
from lstmc.ir.structure import attrs_key
from lstmc.ir.types import Array, is_float


def for_any_length(base: Module, longer: Sequence[Module], lengths: Mapping[str, int]) -> Module:
    """`base` has the `lengths`, and each of `longer` has one of them, in order, larger by one."""
    b, guess = Builder(), _Guess([dims.symbol(name) - length for name, length in lengths.items()])
    # Sizes have been simplified by the constraints, so the nodes alone no longer show them.
    guess.constrain(b, [module.constraints for module in (base, *longer)])
    results = guess.emit(b, [module.main for module in (base, *longer)])
    return b.module(base.named(results))


class _Guess:
    """Each method takes one thing from every module, the base first."""

    def __init__(self, excesses: Sequence[Dim]) -> None:
        self._excesses = excesses

    def constrain(self, b: Builder, found: Sequence[Sequence[Constraint]]) -> None:
        sides = self._attribute(b, [tuple((c.left, c.relation, c.right) for c in own) for own in found])
        for constraint, (left, _, right) in zip(found[0], sides, strict=True):
            b.sizes.require(replace(constraint, left=left, right=right))

    def emit(self, b: Builder, functions: Sequence[Function]) -> list[Value]:
        _require(len({_wiring(function) for function in functions}) == 1)
        values = {}
        for params in zip(*(function.params for function in functions), strict=True):
            shape = self._attribute(b, [param.shape for param in params])
            values[params[0]] = b.input(params[0].name, TensorType(shape, params[0].dtype))
        for nodes in zip(*(function.nodes for function in functions), strict=True):
            results = self._node(b, nodes, [values[x] for x in nodes[0].operands])
            values.update(zip(nodes[0].results, results, strict=True))
        return [values[result] for result in functions[0].results]

    def _node(self, b: Builder, nodes: Sequence[Node], operands: Sequence[Value]) -> Sequence[Value]:
        first = nodes[0]
        if first.op is ops.CONSTANT:
            is_same = len({attrs_key(node.attrs) for node in nodes}) == 1
            return b.copy(first, []) if is_same else [self._constant(b, [node.attrs["value"] for node in nodes])]
        found = {name: [node.attrs[name] for node in nodes] for name in first.attrs}
        if len(set(found.get("message", ()))) > 1:  # the text of a check may name a length
            found["message"] = [re.sub(r"(?<![:\d])\d+", "N", first.attrs["message"])]
        attrs = {name: self._attribute(b, values) for name, values in found.items()}
        return b.copy(first, operands, **attrs)

    def _attribute(self, b: Builder, found: Sequence[Any]) -> Any:
        first = found[0]
        if isinstance(first, Function):
            inner = b.detached()
            return inner.function(self.emit(inner, found), first.name)
        if all(other == first for other in found):
            return first
        if isinstance(first, tuple):
            _require(all(len(other) == len(first) for other in found))
            return tuple(self._attribute(b, parts) for parts in zip(*found, strict=True))
        _require(isinstance(first, int | SymbolicDim))
        return first + dims.total((other - first) * by for other, by in zip(found[1:], self._excesses, strict=True))

    def _constant(self, b: Builder, arrays: Sequence[Array]) -> Value:
        """A number such as T or 1 / T, or evenly spaced numbers such as each step's own."""
        first, shape = arrays[0], self._attribute(b, [array.shape for array in arrays])
        rows = [array.ravel().astype(np.float64) for array in arrays]
        _require(all(row.size and np.isfinite(row).all() for row in rows))
        start = self._number(b, [row[0] for row in rows], may_invert=is_float(first.dtype))
        if first.size > 1:
            steps = [(row[-1] - row[0]) / max(row.size - 1, 1) for row in rows]
            _require(all(np.allclose(np.diff(row), step, 1e-4) for row, step in zip(rows, steps, strict=True)))
            counts = b.cast(b.iota(dims.product(shape)), "float64")
            start = b.add(start, b.mul(counts, self._number(b, steps, may_invert=is_float(first.dtype))))
        return b.reshape(b.cast(start, first.dtype), shape)

    def _number(self, b: Builder, found: Sequence[float], *, may_invert: bool) -> Value:
        if may_invert and all(0 < abs(x) < 1 and np.isclose(1 / x, round(1 / x), 1e-6) for x in found):
            return b.div(1, self._number(b, [round(1 / x) for x in found], may_invert=False))
        number = b.constant(found[0], "float64")
        for other, excess in zip(found[1:], self._excesses, strict=True):
            number = b.add(number, b.mul(b.cast(b.dim(excess), "float64"), float(other - found[0])))
        return number


def _wiring(function: Function) -> tuple[Any, ...]:
    number = {value: index for index, value in enumerate(function.users)}
    nodes = [(node.op.name, *map(number.get, node.operands)) for node in function.nodes]
    return len(function.params), *nodes, *map(number.get, function.results)


def _require(condition: bool) -> None:
    if not condition:
        raise Error("the steps of the loop change with its length")
