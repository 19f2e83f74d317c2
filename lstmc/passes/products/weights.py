"""Finds the products with constant weights, through any loops, for passes that store those weights another way."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from lstmc.ir import Builder, Function, Module, Node, Value, ops
from lstmc.ir.building.rewriting import builder_for, replay
from lstmc.ir.emitting.scope import parameters_like
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import Array, is_float
from lstmc.passes.cleanup.dce import dce
from lstmc.passes.cleanup.fold import fold
from lstmc.passes.cleanup.inline import inline
from lstmc.passes.loops.loop import Loop
from lstmc.passes.remarks import remark
from lstmc.passes.simplify import simplify
from lstmc.passes.subgraphs import operand_of


@dataclass(frozen=True)
class WeightMatrix:
    """`array` is `[..., K, N]`. Where loops step through a stack of matrices, it starts with their axes.

    `place` turns an array with the same leading axes, such as the weights in another type, into a value.
    """

    array: Array
    name: str
    place: Callable[[Array, str], Value]


# `(builder, product, rows, weights)` to what replaces `rows @ weights`, of the product's element type, or None.
ProductRule: TypeAlias = Callable[[Builder, Node, Value, WeightMatrix], Value | None]

# Likewise from `(builder, product, left, right, repeats)`, where enclosing loops use one `right` that many times.
RunTimeRule: TypeAlias = Callable[[Builder, Node, Value, Value, Dim], Value | None]


def with_plain_weights(module: Module) -> Module:
    """Each product's weights are then one constant, in the shape in which it reads them."""
    return fold(simplify(fold(inline(module))))


def rewrite_products(
    module: Module, rule: ProductRule, root: Builder | None = None, at_run_time: RunTimeRule | None = None
) -> Module:
    """`module` comes from `with_plain_weights`. With weights on the left, the rule is given the transposed product.

    `root` is the builder to use, where the rule needs inputs of its own. `at_run_time` is given the other products.
    """
    root, has_replaced = root or builder_for(module), False

    def constant(array: Array, name: str) -> Value:
        return root.constant(array, name=name)

    repeats: dict[Value, Dim] = {}

    def emit(
        b: Builder, function: Function, arguments: Sequence[Value], given: Mapping[Value, WeightMatrix]
    ) -> list[Value]:
        def weights_of(value: Value) -> WeightMatrix | None:
            if value.constant is not None:
                return WeightMatrix(value.constant, value.name, constant)
            if (narrow := operand_of(value, ops.CAST)) and narrow.dtype.itemsize < value.dtype.itemsize:
                return weights_of(narrow) if is_float(narrow.dtype) else None
            return given.get(value)

        def replaced(b: Builder, node: Node, operands: list[Value]) -> Value | list[Value] | None:
            nonlocal has_replaced
            if node.op in ops.LOOPS:
                loop = Loop.of(b, node, operands)
                for param, operand in zip(loop.const_params, node.operands, strict=False):
                    repeats[param] = loop.length * repeats.get(operand, 1)
                return scan(loop, [*map(weights_of, node.operands)])
            if node.op is not ops.MATMUL or not is_float(node.result.dtype):
                return None
            (left, right), result = node.operands, None
            if weights := weights_of(right):
                result = rule(b, node, operands[0], weights)
            elif left.rank > 1 and (weights := weights_of(matrix := _unbatched(left))):
                array = weights.array if matrix is left else weights.array.squeeze(tuple(range(-matrix.rank, -2)))
                if right.rank == 2 and matrix is left:  # its leading axes are only more rows
                    array = array.reshape(
                        *array.shape[: -left.rank], math.prod(array.shape[-left.rank : -1]), array.shape[-1]
                    )
                transposed = replace(weights, array=array.swapaxes(-1, -2))
                result = rule(b, node, b.swap_axes(operands[1], -1, -2), transposed)
                result = result and b.reshape(b.swap_axes(result, -1, -2), node.result.shape)
            elif at_run_time:
                result = at_run_time(b, node, operands[0], operands[1], repeats.get(right, 1))
            else:
                remark(node, "left alone: neither operand is a constant matrix")
            has_replaced |= result is not None
            return result

        return replay(b, function, arguments, replaced)

    def scan(loop: Loop, operands: Sequence[WeightMatrix | None]) -> list[Value]:
        inner, xs = loop.b.nested(), list(loop.xs)

        def stepped(stack: WeightMatrix) -> WeightMatrix:
            def place(array: Array, name: str) -> Value:
                xs.append(x := stack.place(array, name))
                return inner.input(name, x.type.with_shape(x.shape[1:]))

            return replace(stack, place=place)

        given = {
            param: stepped(weights) if param in loop.x_params else weights
            for param, weights in zip(loop.body.params, operands, strict=True)
            if weights and param not in loop.carries
        }
        own = [inner.input(param.name, param.type) for param in (*loop.carries, *loop.x_params)]
        body = inner.function(emit(inner, loop.body, [*loop.consts, *own], given))
        return replace(loop, body=body, consts=inner.captured, xs=xs).emit()

    results = emit(root, module.main, parameters_like(root, module.main), {})
    return dce(root.module(module.named(results))) if has_replaced else module


def _unbatched(left: Value) -> Value:
    """One matrix on the left of many is broadcast to their number."""
    matrix = operand_of(left, ops.BROADCAST)
    return matrix if matrix and matrix.shape == (*[1] * (matrix.rank - 2), *left.shape[-2:]) else left
