"""Edits that leave an example with the same nodes, but with smaller sizes or plainer numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from lstmc.ir import Builder, Function, Node, TensorType, Value, ops, rewrite
from lstmc.ir.graph import carry_through
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, as_dim
from lstmc.ir.sizes import Sizes
from lstmc.ir.types import FLOAT64, Array
from lstmc.passes.specialize import specialize
from lstmc.workbench.reduce.cutting import Edit, chunks
from lstmc.workbench.reduce.example import DECIMALS, Example

# A fault may depend on a few elements, so an array is cut down from either end.
_ENDS = (False, True)


def shrink_symbols(example: Example) -> Iterator[Edit]:
    sizes = example.recording.sizes
    for name, size in sizes.items():
        for smaller in _below(size):
            yield from (partial(_at_sizes, example, {**sizes, name: smaller}, from_end) for from_end in _ENDS)


def fix_symbols(example: Example) -> Iterator[Edit]:
    def fixed(names: Sequence[str]) -> Example:
        sizes = {name: example.recording.sizes[name] for name in names}
        shapes = {name: dims.substitute_within(x.shape, sizes) for name, x in example.module.inputs.items()}
        return Example(specialize(example.module, shapes=shapes), example.inputs)

    return (partial(fixed, names) for names in chunks(example.module.symbols))


def shrink_sizes(example: Example) -> Iterator[Edit]:
    """One number changes wherever it is a size or a position, and the type rules say whether the module survives."""
    module = example.module
    sizes = {
        size for x in (*module.main.params, *(x for node in module.walk() for x in node.results)) for size in x.shape
    }
    sizes.update(node.attrs["length"] for node in module.walk() if node.op in ops.LOOPS)
    # The largest step is tried on every size first, since two sizes that a small step makes equal stay equal.
    steps = [(rank, old, new) for old in sizes if isinstance(old, int) for rank, new in enumerate(_below(old))]
    for _, old, new in sorted(steps, key=lambda step: (step[0], -step[1])):
        for change in (_with_multiples, _alone, _with_larger):
            yield from (partial(_resized, example, partial(change, old, new), from_end) for from_end in _ENDS)


def simplify_numbers(example: Example) -> Iterator[Edit]:
    constants = [node.result for node in example.module.walk() if node.op is ops.CONSTANT]
    changes: list[Callable[[Array], Array]] = [np.zeros_like, np.ones_like, _counted]
    changes += [partial(_rounded, decimals=decimals) for decimals in DECIMALS]
    for value in (*constants, *example.module.main.params):
        yield from (partial(_with_numbers, example, value, change) for change in changes)


def _below(size: int) -> list[int]:
    return [x for x in dict.fromkeys((1, 2, size // 2, size * 3 // 4, size - 1)) if 0 < x < size]


def _with_multiples(old: int, new: int, size: int) -> int:
    """Multiples of the size change with it, as a cell's gates do with its width."""
    return size if size % old else size // old * new


def _alone(old: int, new: int, size: int) -> int:
    return new if size == old else size


def _with_larger(old: int, new: int, size: int) -> int:
    """Larger sizes shrink by the same amount, as a padded or concatenated axis does with its part."""
    return size - old + new if size >= old else size


def _cropped(array: Array, shape: Sequence[int], from_end: bool) -> Array:
    starts = [max(old - new, 0) * from_end for old, new in zip(array.shape, shape, strict=True)]
    return np.array(array[tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))])


def _at_sizes(example: Example, sizes: Mapping[str, int], from_end: bool) -> Example:
    shapes = {name: [dims.evaluate(size, sizes) for size in x.shape] for name, x in example.module.inputs.items()}
    return Example(example.module, {name: _cropped(x, shapes[name], from_end) for name, x in example.inputs.items()})


def _resized(example: Example, change: Callable[[int], int], from_end: bool) -> Example:
    module = example.module
    b = Builder(Sizes(module.constraints))

    def size(dim: Dim) -> Dim:
        return change(dim) if isinstance(dim, int) else dim

    def fill(b: Builder, function: Function) -> list[Value]:
        params = [b.input(x.name, TensorType(map(size, x.shape), x.dtype)) for x in function.params]
        return carry_through(function, params, partial(copy, b))

    @functools.cache
    def body(function: Function) -> Function:
        inner = b.detached()
        return inner.function(fill(inner, function), function.name)

    def copy(b: Builder, node: Node, operands: list[Value]) -> Sequence[Value]:
        attrs: dict[str, Any] = {name: size(x) for name, x in node.attrs.items() if node.op.attributes[name] is as_dim}
        if "shape" in node.attrs:
            attrs["shape"] = tuple(map(size, node.attrs["shape"]))
        if node.body:
            attrs["body"] = body(node.body)
        if node.op is ops.CONSTANT:
            attrs["value"] = _cropped(node.attrs["value"], list(map(change, node.attrs["value"].shape)), from_end)
        if node.op is ops.SLICE:  # it moves back, if it would reach past the end
            last = operands[0].shape[node.attrs["axis"]] - 1 - max(node.attrs["step"], 0) * (attrs["size"] - 1)
            attrs["start"] = b.sizes.simplify(dims.minimum(attrs["start"], last))
        return b.copy(node, operands, **attrs)

    smaller = b.module(module.named(fill(b, module.main)))
    return _at_sizes(Example(smaller, example.inputs), example.recording.sizes, from_end)


def _counted(array: Array) -> Array:
    """Counts upwards, which keeps a fault that shows only where elements differ."""
    return (np.arange(array.size) % 9 + 1).reshape(array.shape).astype(array.dtype)


def _rounded(array: Array, decimals: int) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.round(array.astype(FLOAT64), decimals) + 0.0).astype(array.dtype)


def _with_numbers(example: Example, value: Value, change: Callable[[Array], Array]) -> Example:
    if value.producer is None:
        return Example(example.module, {**example.inputs, value.name: change(example.inputs[value.name])})

    def rule(b: Builder, node: Node, _: list[Value]) -> Value | None:
        return b.constant(change(node.attrs["value"]), name=value.name) if node is value.producer else None

    return Example(rewrite(example.module, rule), example.inputs)
