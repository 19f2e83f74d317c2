"""Moves into a loop the elementwise work that makes a large input of it from small ones.

scan(p -> f(p), exp(ds[:, :, None] * A))   becomes   scan(d -> f(exp(d[:, None] * A)), ds)
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from lstmc.ir import Builder, Kind, Value, ops
from lstmc.ir.shapes.dims import Shape, splice
from lstmc.ir.shapes.estimates import estimated
from lstmc.passes.loops.loop import Loop

_LEAST_SHRINKAGE = 3
_LEAST_ELEMENTS = 128  # in one step; fewer would leave vectors part empty that the work outside the loop fills
_MOST_DEPTH = 32


class _Rows(NamedTuple):
    """A value outside the loop, of which each step takes one entry along `axis`, or with None the whole."""

    value: Value
    axis: int | None

    @property
    def step_shape(self) -> Shape:
        return self.value.shape if self.axis is None else splice(self.value.shape, self.axis)

    @property
    def step_size(self) -> int:
        return 0 if self.axis is None else estimated(self.value.type.with_shape(self.step_shape).size)


def absorbed(loop: Loop) -> Loop:
    recipes: dict[_Rows, list[_Rows] | None] = {}  # what each is made from, sources first; None if it is passed in
    roots = [_Rows(x, 0) for x in loop.xs]
    for root in roots:
        own: dict[_Rows, list[_Rows] | None] = {}
        if root.step_size >= _LEAST_ELEMENTS:
            _expand(root, own, _MOST_DEPTH)
        computes = any(x.value.producer.op.kind is Kind.ELEMENTWISE for x in own if own[x] and x.value.producer)
        if computes and sum(x.step_size for x in own if not own[x]) * _LEAST_SHRINKAGE <= root.step_size:
            recipes |= {x: sources for x, sources in own.items() if x not in recipes}
    if not recipes:
        return loop
    passed = list(dict.fromkeys([*(x for x in recipes if not recipes[x]), *(x for x in roots if x not in recipes)]))
    consts, xs = [x for x in passed if x.axis is None], [x for x in passed if x.axis is not None]

    inner = loop.b.detached()

    def inputs(rows: list[_Rows]) -> dict[_Rows, Value]:
        return {x: inner.input(x.value.name, x.value.type.with_shape(x.step_shape)) for x in rows}

    values = inputs(consts)
    kept = [inner.input(x.name, x.type) for x in (*loop.const_params, *loop.carries)]
    values |= inputs(xs)
    for rows, sources in recipes.items():
        if sources:
            values[rows] = _one_step(inner, rows, [values[x] for x in sources])
    return replace(
        loop,
        body=inner.function(inner.inline(loop.body, [*kept, *(values[x] for x in roots)])),
        consts=[*(x.value for x in consts), *loop.consts],
        xs=[loop.b.move_axis(x.value, x.axis or 0, 0) for x in xs],
    )


def _expand(rows: _Rows, recipes: dict[_Rows, list[_Rows] | None], depth: int, least: int = 0) -> None:
    """Follow the large values back. The small ones stay outside, where one op serves all the steps."""
    if rows not in recipes:
        least = least or rows.step_size // _LEAST_SHRINKAGE + 1
        sources = _sources(rows) if depth and rows.step_size >= least else None
        for source in sources or ():
            _expand(source, recipes, depth - 1, least)
        recipes[rows] = sources


def _sources(rows: _Rows) -> list[_Rows] | None:
    value, axis = rows
    if (node := value.producer) is None or axis is None or value.shape[axis] == 1:
        return None
    if node.op is ops.TRANSPOSE:
        return [_Rows(node.operands[0], node.attrs["perm"][axis])]
    if node.op is ops.RESHAPE:
        (x,) = node.operands
        before = value.type.with_shape(value.shape[:axis]).size
        places = (n for n, size in enumerate(x.shape) if size == value.shape[axis])
        return next(([_Rows(x, n)] for n in places if x.type.with_shape(x.shape[:n]).size == before), None)
    if node.op is ops.BROADCAST or (node.op.kind is Kind.ELEMENTWISE and len(node.results) == 1):
        aligned = ((x, axis - value.rank + x.rank) for x in node.operands)
        return [_Rows(x, n if n >= 0 and x.shape[n] != 1 else None) for x, n in aligned]
    return None


def _one_step(b: Builder, rows: _Rows, sources: list[Value]) -> Value:
    node, axis = rows.value.producer, rows.axis
    assert node is not None
    assert axis is not None
    with b.at(node.origin):
        if node.op is ops.TRANSPOSE:
            perm = node.attrs["perm"]
            return b.transpose(sources[0], [n - (n > perm[axis]) for n in perm if n != perm[axis]])
        if node.op is ops.RESHAPE:
            return b.reshape(sources[0], rows.step_shape)
        # What all steps share may still have the axis of steps, with a size of 1.
        last = axis - rows.value.rank
        operands = [
            b.squeeze(new, last) if new.rank == old.rank >= -last else new
            for new, old in zip(sources, node.operands, strict=True)
        ]
        return b.broadcast(operands[0], rows.step_shape) if node.op is ops.BROADCAST else b.copy(node, operands)[0]
