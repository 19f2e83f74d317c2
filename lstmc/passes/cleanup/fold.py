"""Constant folding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from lstmc.ir import Builder, Function, Kind, Module, Node, Value, ops
from lstmc.ir.building.rewriting import NewBody, builder_for, rebuild
from lstmc.ir.graph import carry_through
from lstmc.passes.cleanup.known import SMALL_RESULT, Folder, Known, common_element, compact, dense_constant
from lstmc.passes.registry import register

Term: TypeAlias = Value | Known


@register("fold")
def fold(module: Module) -> Module:
    """Compute now whatever depends on constants alone, with the interpreter's rounding.

    Afterwards a scalar constant sits in the body that uses it, and any other sits outside all scans. A tensor
    of equal elements is a broadcast scalar, unless it is the matrix of a product. A narrow matrix that a product
    widens stays narrow, under a `cast`. It does not look into a call's arguments, so inline first.

    These are left for run time: the widening of a matrix of bytes, a result much larger than its operands, work out
    of proportion to the module's constants, and a check that fails.
    """
    folder = Folder()

    def fill(b: Builder, function: Function, params: list[Value], new_body: NewBody) -> list[Value]:
        folding = _Folding(b, folder, new_body)
        return folding.values(b, folding.replay(b, function, params))

    return rebuild(module, fill, builder_for(module))


class _Folding:
    """Folds one function with its scans. A known tensor becomes a node only when run-time work reads it."""

    def __init__(self, root: Builder, folder: Folder, folded_body: NewBody) -> None:
        self._root, self._folder, self._folded_body = root, folder, folded_body
        self._spread: dict[tuple[Builder, Known], Value] = {}
        self._smallest: dict[tuple[Builder, Known], Value] = {}
        self._dense: dict[tuple[Known, bool], Value] = {}

    def replay(self, b: Builder, function: Function, arguments: Sequence[Term]) -> list[Term]:
        return carry_through(function, arguments, partial(self._node, b))

    def values(self, b: Builder, terms: Sequence[Term]) -> list[Value]:
        return [self._value(b, term) if isinstance(term, Known) else term for term in terms]

    def _node(self, b: Builder, node: Node, operands: list[Term]) -> Sequence[Term]:
        known = [operand for operand in operands if isinstance(operand, Known)]
        if len(known) == len(operands) and (results := self._folder.evaluate(node, known)):
            return results
        if node.op in ops.LOOPS:
            return self._scan(b, node, operands)
        if node.op.kind is Kind.ELEMENTWISE and known:
            unspread = [self._unspread(b, term) if isinstance(term, Known) else term for term in operands]
            return [b.broadcast(x, node.results[0].shape) for x in b.copy(node, unspread)]
        if node.op is ops.MATMUL and isinstance(operands[1], Known):
            operands[1] = self._matrix(b, operands[1])
        changed = {"body": self._folded_body(node.body)} if node.body else {}
        return b.copy(node, self.values(b, operands), **changed)

    def _scan(self, b: Builder, node: Node, operands: list[Term]) -> list[Value]:
        consts, init, xs = ops.split_scan_inputs(node, operands)

        def step(inner: Builder, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            widened = [inner.cast(row, x.dtype) for row, x in zip(rows, xs, strict=True)]
            results = self.replay(inner, node.attrs["body"], [*consts, *carries, *widened])
            return ops.split_scan_outputs(node, self.values(inner, results))

        with b.at(node.origin):
            stored = self.values(b, [_as_stored(x) for x in xs])
            finals, ys = b.scan_like(node, step, self.values(b, init), stored)
        return [*finals, *ys]

    def _value(self, b: Builder, known: Known) -> Value:
        if (b, known) not in self._spread:
            self._spread[b, known] = b.broadcast(self._unspread(b, known), known.array.shape)
        return self._spread[b, known]

    def _unspread(self, b: Builder, known: Known) -> Value:
        """The smallest constant that broadcasts to the tensor."""
        if (b, known) not in self._smallest:
            if (element := common_element(known.array)) is not None:
                self._smallest[b, known] = b.constant(element.astype(known.dtype), name=known.name)
            else:
                self._smallest[b, known] = self._constant(known, as_matrix=False)
        return self._smallest[b, known]

    def _matrix(self, b: Builder, known: Known) -> Value:
        if known.array.size > max(SMALL_RESULT, compact(known.array).size):
            return self._value(b, known)
        return self._constant(known, as_matrix=True)

    def _constant(self, known: Known, *, as_matrix: bool) -> Value:
        is_plain = known.array.dtype == known.dtype and compact(known.array).size == known.array.size
        key = known, as_matrix or is_plain
        if key not in self._dense:
            array = known.array if key[1] else compact(known.value)
            self._dense[key] = self._root.cast(dense_constant(self._root, array, known.name), known.dtype)
        return self._dense[key]


def _as_stored(xs: Term) -> Term:
    """A stack of narrow matrices, one for each step, is widened in the loop."""
    if isinstance(xs, Known) and xs.array.dtype != xs.dtype and xs.array.ndim > 2:
        return Known(xs.array, xs.array.dtype, xs.name)
    return xs
