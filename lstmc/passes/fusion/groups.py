"""Partitions a function's nodes into the groups that `fuse` turns into kernels.

Products and reductions choose first, since each takes only nodes that nothing else reads, which can close
no cycle. The remaining elementwise nodes join by levels: see `Partition.join_maps`.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from lstmc.ir import Function, Kind, Node, Value

# LLVM's time grows faster than a kernel's size, and each operand or result holds a pointer in a register.
MAX_OPS = 100
MAX_PORTS = 24
# An epilogue runs while the product's tile fills the registers, so it has none to spare for long functions.
MAX_EPILOGUE_COST = 8
# Work on a smaller shape is repeated for every element of the group's.
MAX_REPEATED_COST = 4
# A preferred order may be impossible, so a group is delayed only this often.
_MAX_DELAYS = 3


@dataclass(eq=False, slots=True)
class Group:
    """Nodes that become one kernel.

    `anchor` is the product or reduction if there is one, and else a node of the shape that is looped over.
    """

    anchor: Node
    nodes: list[Node]
    inputs: set[Value]
    outputs: set[Value]

    @property
    def kind(self) -> Kind | None:
        """The kind of the anchor, or None for a node with several results, which is never fused."""
        return self.anchor.op.kind if len(self.anchor.results) == 1 else None

    @property
    def is_map(self) -> bool:
        return self.kind is Kind.ELEMENTWISE

    @property
    def domain(self) -> Value:
        """A value with one element for each turn of the group's loop."""
        return self.anchor.results[0] if self.is_map else self.anchor.operands[0]

    @property
    def cost(self) -> int:
        return sum(node.op.cost for node in self.nodes)


def is_literal(value: Value) -> bool:
    """Scalar constants belong to no group: each group that reads one has its own copy."""
    return value.rank == 0 and value.constant is not None


def partition(function: Function) -> Partition:
    groups = Partition(function)
    for node in reversed(function.nodes):
        if node.op.kind is Kind.CONTRACTION and len(node.results) == 1:
            groups.grow_epilogue(node)
    for node in reversed(function.nodes):
        if node.op.kind is Kind.REDUCTION and len(node.results) == 1:
            groups.grow_prologue(node)
    groups.join_maps(groups.in_order()[::-1], groups.consumers)
    groups.join_maps(groups.in_order(), groups.producers)
    for group in groups.in_order():
        groups.join_only_consumer(group)
    groups.join_siblings()
    return groups


class Partition:
    """An acyclic graph of groups. It starts with one group for each node."""

    def __init__(self, function: Function) -> None:
        self.position = {node: index for index, node in enumerate(function.nodes)}
        self.readers: dict[Value, set[Group]] = {value: set() for value in function.users}
        self.owner: dict[Node, Group] = {}
        self.obstacles: dict[Node, str] = {}  # for each product, what ended its epilogue
        self._users = function.users
        self._returned = set(function.results)
        binder: Node | None = None  # the latest. What may need its size reads its result, to keep them in order
        for node in function.nodes:
            if not any(map(is_literal, node.results)):
                inputs = {operand for operand in node.operands if not is_literal(operand)}
                if binder and (node.binds or not function.found.keys().isdisjoint(node.symbols)):
                    inputs.add(binder.result)
                binder = node if node.binds else binder
                self.owner[node] = group = Group(node, [node], inputs, set(node.results))
                for value in inputs:
                    self.readers[value].add(group)

    def producers(self, group: Group) -> set[Group]:
        return {self.owner[value.producer] for value in group.inputs if value.producer}

    def consumers(self, group: Group) -> set[Group]:
        return {reader for value in group.outputs for reader in self.readers[value]}

    def in_order(self, soft_edges: Mapping[Group, Collection[Group]] | None = None) -> list[Group]:
        """A topological order close to the function's own, with each group after those in `soft_edges` if it can be."""
        waiting = {group: len(self.producers(group)) for group in dict.fromkeys(self.owner.values())}
        ready = [(0, self.position[group.anchor], group) for group, count in waiting.items() if not count]
        heapq.heapify(ready)
        order: dict[Group, None] = {}
        while ready:
            delays, position, group = heapq.heappop(ready)
            if soft_edges and delays < _MAX_DELAYS and any(other not in order for other in soft_edges.get(group, ())):
                heapq.heappush(ready, (delays + 1, position, group))
                continue
            order[group] = None
            for consumer in self.consumers(group):
                waiting[consumer] -= 1
                if not waiting[consumer]:
                    heapq.heappush(ready, (0, self.position[consumer.anchor], consumer))
        return list(order)

    def grow_epilogue(self, product: Node) -> None:
        """Take the longest run of cheap nodes after `product` that leaves one value for others to read."""
        taken: list[Node] = []
        length, cost, last = 0, 0, product
        unvisited: set[Node] = set()
        while last.result not in self._returned:
            unvisited.update(self._users[last.result])
            if not 0 < len(unvisited) <= MAX_EPILOGUE_COST:
                obstacle = "too many nodes read its result" if unvisited else "nothing reads its result"
                break
            last = min(unvisited, key=self.position.__getitem__)
            unvisited.remove(last)
            cost += last.op.cost
            if obstacle := self._epilogue_obstacle(product, last, cost):
                break
            taken.append(last)
            if not unvisited:
                length = len(taken)
        else:
            obstacle = "its result is returned"
        # Nodes that were taken and given back had a value that something outside them reads too.
        self.obstacles[product] = (
            "its result has several readers, which do not all fit one kernel" if taken else obstacle
        )
        self._merge(self.owner[product], [self.owner[node] for node in taken[:length]])

    def _epilogue_obstacle(self, product: Node, reader: Node, cost: int) -> str:
        if self.owner[reader].anchor is not reader and self.owner[reader].kind is Kind.CONTRACTION:
            return f"the {reader.op} that reads it is fused with another product"
        if not self.owner[reader].is_map:
            return f"the {reader.op} that reads it is not elementwise"
        if cost > MAX_EPILOGUE_COST:
            return f"the {reader.op} that reads it is too costly to run while its tile fills the registers"
        return (
            "" if reader.result.shape == product.result.shape else f"the {reader.op} that reads it has a larger shape"
        )

    def grow_prologue(self, reduction: Node) -> None:
        """Take the elementwise nodes that only `reduction` needs, and copy those that are free to repeat."""
        group = self.owner[reduction]
        refused: set[Node] = set()
        while candidates := {value.producer for value in group.inputs if value.producer} - refused:
            node = max(candidates, key=self.position.__getitem__)
            refused.add(node)
            if not self.owner[node].is_map or node.result.shape != group.domain.shape:
                continue
            if self._is_private(node.result, (group,)):
                self._merge(group, [self.owner[node]])
            elif self._is_free_to_repeat(node) and _fits(len(group.nodes) + 1, len(group.inputs) + 3):
                group.nodes.append(node)
                self._set_inputs(group, (group.inputs - {node.result}) | self.owner[node].inputs)

    def join_maps(self, order: Sequence[Group], earlier: Callable[[Group], set[Group]]) -> None:
        """Sweep once through `order`, joining each map to the nearest of its neighbours `earlier` in it.

        Every edge between groups goes to a higher level. So no path links two groups of one level, and a
        map may join all its neighbours of the highest level without closing a cycle.
        """
        level: dict[Group, int] = {}
        for group in order:
            neighbours = earlier(group)
            highest = max((level[neighbour] for neighbour in neighbours), default=0)
            level[group] = highest + 1
            if not group.is_map or not neighbours:
                continue
            nearest = [neighbour for neighbour in neighbours if level[neighbour] == highest]
            if all(other.is_map and other.domain.shape == group.domain.shape for other in nearest):
                largest = max(nearest, key=lambda other: len(other.nodes))
                self._merge(largest, [group, *(other for other in nearest if other is not largest)])

    def join_only_consumer(self, group: Group) -> None:
        """Move a map into the one group that reads it, even if that loops over more elements."""
        if not group.is_map or group.outputs & self._returned or len(consumers := self.consumers(group)) != 1:
            return
        (consumer,) = consumers
        if consumer.is_map or consumer.kind is Kind.REDUCTION:
            repeats = group.domain.type.size != consumer.domain.type.size
            if not repeats or group.cost <= MAX_REPEATED_COST:
                self._merge(consumer, [group])

    def join_siblings(self) -> None:
        """Join maps that read one value of their own shape, if they are on one level, so it is loaded once."""
        level: dict[Group, int] = {}
        first_reader: dict[tuple[int, Value], Node] = {}
        for group in self.in_order():
            level[group] = 1 + max((level[producer] for producer in self.producers(group)), default=0)
            shared = [value for value in group.inputs if group.is_map and value.shape == group.domain.shape]
            siblings = {self.owner[first_reader.setdefault((level[group], x), group.anchor)] for x in shared}
            if siblings - {group}:
                self._merge(group, list(siblings - {group}))

    def _is_private(self, value: Value, groups: Collection[Group]) -> bool:
        return value not in self._returned and all(reader in groups for reader in self.readers[value])

    def _is_free_to_repeat(self, node: Node) -> bool:
        """Whether `node` reads no more than its result would be, and need then never be stored."""
        full_size = {operand for operand in node.operands if operand.shape == node.result.shape}
        readers = self.readers[node.result]
        return (
            node.op.cost == 1
            and len(full_size) == 1
            and node.result not in self._returned
            and len(readers) <= MAX_PORTS
            and all(reader.is_map or reader.kind is Kind.REDUCTION for reader in readers)
        )

    def _merge(self, target: Group, others: Sequence[Group]) -> None:
        """Does nothing if the union would be too large."""
        members = {target, *others}
        size = sum(len(member.nodes) for member in members)
        if size > MAX_OPS:
            return
        made = {value for member in members for value in member.outputs}
        inputs = {value for member in members for value in member.inputs} - made
        outputs = {value for value in made if not self._is_private(value, members)}
        if not _fits(size, len(inputs) + len(outputs)):
            return
        for other in others:
            self._set_inputs(other, set())
            target.nodes += other.nodes
            self.owner.update((node, target) for node in other.nodes)
        self._set_inputs(target, inputs)
        target.outputs = outputs
        if target.is_map and others[0].domain.shape == target.domain.shape:
            anchors = (member.anchor for member in members)
            target.anchor = max(anchors, key=self.position.__getitem__)

    def _set_inputs(self, group: Group, inputs: set[Value]) -> None:
        for value in group.inputs - inputs:
            self.readers[value].remove(group)
        for value in inputs - group.inputs:
            self.readers[value].add(group)
        group.inputs = inputs


def _fits(size: int, ports: int) -> bool:
    return size <= MAX_OPS and ports <= MAX_PORTS
