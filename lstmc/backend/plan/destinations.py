"""Where results are wanted, traced backwards so that kernels write there and nothing is copied afterwards.

A function's results are wanted in its outputs, a concatenation's parts in slices of it, and a scatter's table in its
result. A wish passes back through any view that can be undone. Whoever made it copies in the end, unless a kernel has
granted it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lstmc.backend.plan.block import Block
from lstmc.backend.plan.views import View
from lstmc.ir import Function, Node, Value, ops
from lstmc.ir.ops.views import inverse_permutation
from lstmc.ir.shapes.dims import Dim


@dataclass
class Wish:
    """That `value` be stored in `view`."""

    value: Value
    view: View
    granted: bool = False


class Destinations:
    def __init__(self, function: Function, outputs: Sequence[View], block: Block) -> None:
        self._block = block
        # A place can depend on a size that the data decides, and nothing can be stored there before that is found.
        self._found_later: dict[Node | None, set[str]] = {None: set(function.found)}
        for before, node in zip([None, *function.nodes], function.nodes if function.found else (), strict=False):
            self._found_later[node] = self._found_later[before] - {node.binds}
        self._wanted: dict[Value, list[tuple[View, Wish]]] = defaultdict(list)
        self.results = [self._wish(*pair) for pair in zip(function.results, outputs, strict=True)]
        self.assembled: dict[Node, tuple[View, list[Wish]]] = {}
        for node in reversed(function.nodes):
            if node.op is ops.CONCAT:
                self._place_parts(node)
            elif node.op is ops.SCATTER:
                home, table = self.home(node.result), node.operands[0]
                self.assembled[node] = home, [self._wish(table, home)] if _is_read_once(function, table) else []
            elif node.op.kind in (ops.Kind.VIEW, ops.Kind.CHECK):
                for view, wish in self._wanted.get(node.result, ()):
                    if undone := _undo(node, view):
                        self._wanted[node.operands[-1]].append((undone, wish))

    def claim(self, value: Value, most: int | None = None) -> list[View]:
        """The places where the caller must now store `value`, up to `most` of them. Maybe none."""
        unknown = self._found_later.get(value.producer, ())
        # Scattered stores would slow the kernel, and every later read of the value too.
        wanted = [(view, wish) for view, wish in self._wanted.pop(value, ()) if view.has_dense_rows]
        wanted = [(view, wish) for view, wish in wanted if view.symbols.isdisjoint(unknown)][:most]
        for _, wish in wanted:
            wish.granted = True
        return [view for view, _ in wanted]

    def homes(self, value: Value, most: int | None = None) -> list[View]:
        """As `claim`, with a new temporary if the value is wanted nowhere."""
        return self.claim(value, most) or [self._block.temporary(value.shape, value.dtype)]

    def home(self, value: Value) -> View:
        return self.homes(value, 1)[0]

    def _wish(self, value: Value, view: View) -> Wish:
        wish = Wish(value, view)
        self._wanted[value].append((view, wish))
        return wish

    def _place_parts(self, node: Node) -> None:
        home, axis = self.home(node.result), node.attrs["axis"]
        wishes: list[Wish] = []
        start: Dim = 0
        for part in node.operands:
            wishes.append(self._wish(part, home.slice(axis, start, part.shape[axis])))
            start += part.shape[axis]
        self.assembled[node] = home, wishes


def _is_read_once(function: Function, value: Value) -> bool:
    """Whether its elements are dead after one use, so that they may be updated where they are made."""
    while len(function.users[value]) == 1 and value not in function.results and (node := value.producer):
        if node.op.kind not in (ops.Kind.VIEW, ops.Kind.CHECK):
            return True
        value = node.operands[-1]
    return False


def _undo(node: Node, view: View) -> View | None:
    """Where the operand must be for the result to be at `view`."""
    operand = node.operands[-1]
    if node.op is ops.CHECK:
        return view
    if node.op is ops.RESHAPE:
        return view.reshape(operand.shape)
    if node.op is ops.TRANSPOSE:
        return view.transpose(inverse_permutation(node.attrs["perm"]))
    if node.op is ops.SLICE and node.attrs["step"] == -1 and operand.shape == node.result.shape:
        return view.slice(**node.attrs)
    return None
