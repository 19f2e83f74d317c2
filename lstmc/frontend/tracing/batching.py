"""`vmap`: a Python function is traced for one row, and the ops' batching rules do the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lstmc.errors import Error
from lstmc.frontend.tracing import trees
from lstmc.frontend.tracing.closures import drawing_nothing
from lstmc.frontend.tracing.frames import TraceFrame, builder, current, entered
from lstmc.frontend.tracing.staging import lift, operation
from lstmc.frontend.tracing.tracer import Tracer
from lstmc.ir import Value
from lstmc.ir.ops.rules import batch_function
from lstmc.ir.shapes.dims import Dim
from lstmc.support.arguments import explained, require_functions


@explained
def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies `f` to each entry along an axis of its arguments, and stacks the results.

    in_axes: the axis to map over, or None for an argument that all entries share. A tuple has one item for each
        positional argument, and an item may follow its argument's nesting. Keyword arguments are mapped over axis 0.
    out_axes: likewise, where each result gets the new axis. None is for a result that no mapped argument affects.
    """
    require_functions(f=f)
    for option, axes in (("in_axes", in_axes), ("out_axes", out_axes)):
        if not all(
            axis is None or type(axis) is int or isinstance(axis, np.integer) for axis in trees.flatten(axes)[0]
        ):
            raise Error(f"{option} must be an integer, None, or a tuple, list or dict of those, not {axes!r}")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @operation
    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        home, (leaves, structure) = current(), trees.flatten((args, kwargs))
        axes = _axes_by_leaf(in_axes, args, "in_axes", "the positional arguments")
        axes += [0] * (len(leaves) - len(axes))
        names = [f"argument {trees.dotted(path[1:])}" for path in structure.paths()]
        stacks = {
            place: _with_rows_first(leaf, axis, names[place])
            for place, (leaf, axis) in enumerate(zip(leaves, axes, strict=True))
            if axis is not None and leaf is not None
        }
        rows = _row_count([names[place] for place in stacks], [x.shape[0] for x in stacks.values()])
        with entered(TraceFrame(home.builder.nested(), home)) as inner, drawing_nothing("entry", f):
            for place, x in stacks.items():
                leaves[place] = Tracer(inner.input("", x.type.with_shape(x.shape[1:])))
            row_args, row_kwargs = structure.unflatten(leaves)
            results, template = trees.partition(returned := f(*row_args, **row_kwargs))
            outputs = [lift(leaf, "a result") for leaf in results]
            function = inner.function([x.value for x in outputs])
        values = batch_function(home.builder, function, [*inner.captured, *stacks.values()], rows)
        axes = template.at_holes(_axes_by_leaf(out_axes, returned, "out_axes", "the result"))
        return template.filled(_placed(y, one, axis, rows) for y, one, axis in zip(values, outputs, axes, strict=True))

    return mapped


def _axes_by_leaf(axes: Any, tree: Any, option: str, what: str) -> list[Any]:
    """An axis that stands where `tree` has a container is for all the leaves in that."""
    (given, outline), structure = trees.flatten(axes), trees.flatten(tree)[1]
    numbered = structure.unflatten(range(structure.num_leaves))  # as two dicts may list their keys in other orders
    parts = trees.leaves_like(outline, numbered, f"to suit {option}={axes!r}, {what}")
    found = {number: axis for axis, part in zip(given, parts, strict=True) for number in trees.flatten(part)[0]}
    return [found[number] for number in range(structure.num_leaves)]


def _with_rows_first(leaf: Any, axis: int, name: str) -> Value:
    x = lift(leaf, f"{name}, which vmap maps over,").value
    if not -x.rank <= axis < x.rank:
        raise Error(f"vmap cannot map over axis {axis} of {name}, which is {x.type}; to share it, give None in in_axes")
    return builder().move_axis(x, axis, 0)


def _row_count(names: Sequence[str], counts: Sequence[Dim]) -> Dim:
    if not counts:
        raise Error("vmap has nothing to map over; give an axis for at least one array in in_axes")
    if not all(builder().sizes.match(counts[0], count) for count in counts):
        found = ", ".join(f"{count} in {name}" for name, count in zip(names, counts, strict=True))
        raise Error(f"the axes that vmap maps over must have one size, but it finds {found}")
    return builder().sizes.simplify(counts[0])


def _placed(value: Value, one: Tracer, axis: int | None, rows: Dim) -> Tracer:
    """`value` stands for the result `one` of every row, and is stacked unless they all share it."""
    b, rank = builder(), one.ndim + 1
    if axis is None:
        if value.rank == rank:
            raise Error(f"out_axes is None for a result of type {one.type} that depends on a mapped argument")
        return Tracer(value, weak=one.weak)
    if not -rank <= axis < rank:
        raise Error(f"out_axes is {axis} for a result of type {one.type}, which will have {rank} axes in all")
    return Tracer(b.move_axis(value if value.rank == rank else b.broadcast(value, (rows, *value.shape)), 0, axis))
