"""Copy elision: finds where each value must end up, so that the kernel that computes it can write it there.

A function's results belong in its outputs, a concatenation's parts in slices of it, and a scatter's table in its
result. Each of these is a store request, which propagates backwards through every view that can be inverted. The
lowering emits a copy for each request that no kernel has fulfilled.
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
class StoreRequest:
    """A request that `value` be stored in `view`. It is `fulfilled` once a kernel writes the value there."""

    value: Value
    view: View
    fulfilled: bool = False


class Destinations:
    """The store requests of one function. `assembled` holds those of each concatenation and scatter."""

    def __init__(self, function: Function, outputs: Sequence[View], block: Block) -> None:
        self._block = block
        # A place can depend on a size that the data decides, and nothing can be stored there before that is found.
        self._found_later: dict[Node | None, set[str]] = {None: set(function.found)}
        for before, node in zip([None, *function.nodes], function.nodes if function.found else (), strict=False):
            self._found_later[node] = self._found_later[before] - {node.binds}
        self._wanted: dict[Value, list[tuple[View, StoreRequest]]] = defaultdict(list)
        self.results = [self._request(*pair) for pair in zip(function.results, outputs, strict=True)]
        self.assembled: dict[Node, tuple[View, list[StoreRequest]]] = {}
        for node in reversed(function.nodes):
            if node.op is ops.CONCAT:
                self._place_parts(node)
            elif node.op is ops.SCATTER:
                home, table = self.home(node.result), node.operands[0]
                self.assembled[node] = home, [self._request(table, home)] if _is_read_once(function, table) else []
            elif node.op.kind in (ops.Kind.VIEW, ops.Kind.CHECK):
                for view, request in self._wanted.get(node.result, ()):
                    if inverted := _inverted(node, view):
                        self._wanted[node.operands[-1]].append((inverted, request))

    def claim(self, value: Value, most: int | None = None) -> list[View]:
        """Return up to `most` of the views requested for `value`. The caller must store the value in each."""
        unknown = self._found_later.get(value.producer, ())
        # Scattered stores would slow the kernel, and every later read of the value too.
        wanted = [(view, request) for view, request in self._wanted.pop(value, ()) if view.has_dense_rows]
        wanted = [(view, request) for view, request in wanted if view.symbols.isdisjoint(unknown)][:most]
        for _, request in wanted:
            request.fulfilled = True
        return [view for view, _ in wanted]

    def homes(self, value: Value, most: int | None = None) -> list[View]:
        """Claim the views requested for `value`, or allocate a temporary if there are none."""
        return self.claim(value, most) or [self._block.temporary(value.shape, value.dtype)]

    def home(self, value: Value) -> View:
        return self.homes(value, 1)[0]

    def _request(self, value: Value, view: View) -> StoreRequest:
        request = StoreRequest(value, view)
        self._wanted[value].append((view, request))
        return request

    def _place_parts(self, node: Node) -> None:
        home, axis = self.home(node.result), node.attrs["axis"]
        requests: list[StoreRequest] = []
        start: Dim = 0
        for part in node.operands:
            requests.append(self._request(part, home.slice(axis, start, part.shape[axis])))
            start += part.shape[axis]
        self.assembled[node] = home, requests


def _is_read_once(function: Function, value: Value) -> bool:
    """Whether its elements are dead after one use, so that they may be updated where they are made."""
    while len(function.users[value]) == 1 and value not in function.results and (node := value.producer):
        if node.op.kind not in (ops.Kind.VIEW, ops.Kind.CHECK):
            return True
        value = node.operands[-1]
    return False


def _inverted(node: Node, view: View) -> View | None:
    """Return the view in which the operand must lie for the result to lie in `view`, if there is one."""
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
