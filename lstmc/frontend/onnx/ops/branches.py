"""If. It is decided at import where it can be, and otherwise runs one branch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from lstmc.errors import Error, NotStatic
from lstmc.frontend.library.control import Branch, conditional, padded, trimmed, upper_shape
from lstmc.frontend.onnx.builder import GraphAttribute, OnnxBuilder
from lstmc.frontend.onnx.items import Absent, Growing, Item, Partial, Ragged, StackedSequence, Tensors, TensorSequence
from lstmc.frontend.onnx.ops.control import condition_of, tensors
from lstmc.frontend.onnx.ops.sequences import contents
from lstmc.frontend.onnx.registry import operator
from lstmc.ir import Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.dims import Dim, SymbolicDim
from lstmc.ir.sizes import found_number
from lstmc.passes.subgraphs import source_of

# From the results of the conditional to one of the If's own. It takes as many as it needs.
_Assembly: TypeAlias = Callable[[Iterator[Value]], Item]


@operator(
    "If",
    limits="where the condition is not known at compile time, the branches' results agree in type and rank, "
    "and neither branch restricts the sizes of the inputs",
)
def if_(b: OnnxBuilder, condition: Value, *, then_branch: GraphAttribute, else_branch: GraphAttribute) -> list[Item]:
    condition = condition_of(b, condition)
    if (known := b.known_numbers(condition)) is not None:
        return (then_branch if known else else_branch)(b, [])
    unsettled, row = b.unsettled(condition, "the condition"), _one_row_tested(b, condition)
    try:
        return _either(b, condition, (then_branch, else_branch))
    except Error as error:
        if row is not None and b.sizes.match_one(row):
            return then_branch(b, [])
        # Where the user can settle the condition, the branch that fails is likely one that they never take.
        raise (unsettled if isinstance(unsettled, NotStatic) else error) from None


def _one_row_tested(b: OnnxBuilder, condition: Value) -> Dim | None:
    """The size, if this asks whether one of 0 or 1 is 1. PyTorch exports `x[-1:].squeeze(0)` under such a test."""
    if not (node := source_of(condition, ops.RESHAPE).made_by(ops.EQ)):
        return None
    size, other = (None if (known := b.statics.contents(x)) is None else known.item() for x in node.operands)
    return size if isinstance(size, SymbolicDim) and other == 1 and b.sizes.at_least(1, size) else None


def _either(b: OnnxBuilder, condition: Value, graphs: Sequence[GraphAttribute]) -> list[Item]:
    branches, assumed, first_own = _Branches(b), len(b.sizes.history), b.sizes.new_found()
    given = [graph(inner, []) for inner, graph in zip(branches.scopes, graphs, strict=True)]
    assemblies = [branches.add(*pair) for pair in zip(*given, strict=True)]
    if any(found_number(str(first_own)) > max(map(found_number, x.symbols)) for x in b.sizes.history[assumed:]):
        raise Error("one of its branches restricts sizes that the other takes too; test the size outside the model")
    parts = zip(branches.scopes, branches.results, strict=True)
    results = iter(conditional(b, condition, *(Branch(inner.function(own), inner.captured) for inner, own in parts)))
    return [assemble(results) for assemble in assemblies]


class _Branches:
    """Brings what the two branches give into tensors of equal types."""

    def __init__(self, b: OnnxBuilder) -> None:
        self._b, self.scopes = b, (b.nested(), b.nested())
        for inner in self.scopes:
            inner.in_branch = True
        self.results: tuple[list[Value], list[Value]] = [], []

    def add(self, first: Item, second: Item) -> _Assembly:
        first, second = self._filled(0, first, second), self._filled(1, second, first)
        if isinstance(first, Partial) or isinstance(second, Partial):
            return self._partial(first, second)
        match first, second:
            case Value(), Value():
                return self._tensors(first, second)
            case Growing(), Growing() if first.read == second.read:
                front, back = self._rows(first.front, second.front), self._rows(first.back, second.back)
                return lambda results: Growing(first.read, front(results), back(results))
            case tuple() | StackedSequence() | Ragged() | Growing(), tuple() | StackedSequence() | Ragged() | Growing():
                rows = self._rows(*map(_blocks, self.scopes, (first, second)))
                return lambda results: StackedSequence(*blocks) if (blocks := rows(results)) else ()
            case Absent(), Absent():
                return lambda _: first
        raise Error("its branches give different kinds of value, such as a tensor and an empty optional")

    def _filled(self, side: int, own: Item, other: Item) -> Item:
        """In place of a placeholder, a tensor like the `other`."""
        b, like = self._b, other.value if isinstance(other, Partial) else other
        if (
            isinstance(own, Value)
            and isinstance(like, Value)
            and own.rank == 0 < like.rank
            and b.known_numbers(own) == 0
        ):
            shape = upper_shape(b, like, self.scopes[1 - side].found)
            return Partial(self.scopes[side].full(shape, 0, like.dtype), b.constant(False), b.origin)
        return own

    def _partial(self, *pair: Item) -> _Assembly:
        value = self._tensors(*tensors([x.value if isinstance(x, Partial) else x for x in pair]))
        is_set = self._tensors(*(x.is_set if isinstance(x, Partial) else self._b.constant(True) for x in pair))
        origin = next(x.origin for x in pair if isinstance(x, Partial))
        return lambda results: Partial(value(results), is_set(results), origin)

    def _rows(self, *blocks: Tensors) -> Callable[[Iterator[Value]], Tensors]:
        if not any(blocks):
            return lambda _: ()
        scope, like = next((inner, own[0]) for inner, own in zip(self.scopes, blocks, strict=True) if own)
        empty = (0, *upper_shape(scope, like, scope.found)[1:])
        joined = (
            inner.concat(own) if own else inner.full(empty, 0, like.dtype)
            for inner, own in zip(self.scopes, blocks, strict=True)
        )
        assemble = self._tensors(*joined)
        return lambda results: (assemble(results),)

    def _tensors(self, *pair: Value) -> Callable[[Iterator[Value]], Value]:
        b, (first, second) = self._b, pair
        if (first.dtype, first.rank) != (second.dtype, second.rank):
            raise Error(f"its branches give {first.type} and {second.type}, but must agree in type and rank")
        shapes = [upper_shape(inner, x, inner.found) for inner, x in zip(self.scopes, pair, strict=True)]
        room = tuple(map(b.sizes.simplify, map(dims.maximum, *shapes)))
        varying = [axis for axis, size in enumerate(room) if any(b.shape(x)[axis] != size for x in pair)]
        for inner, results, x in zip(self.scopes, self.results, pair, strict=True):
            results += [padded(inner, x, room), *(inner.dim(x.shape[axis]) for axis in varying)]

        def assemble(results: Iterator[Value]) -> Value:
            x = next(results)
            for axis in varying:
                x = trimmed(b, x, axis, next(results))
            return x

        return assemble


def _blocks(b: OnnxBuilder, sequence: TensorSequence) -> Tensors:
    sequence = contents(b, sequence)
    return tuple(b.expand_dims(x, 0) for x in sequence) if isinstance(sequence, tuple) else (sequence.stacked,)
