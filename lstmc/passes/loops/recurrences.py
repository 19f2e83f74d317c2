"""Which values of a scan's body depend on each other from step to step."""

from __future__ import annotations

from collections.abc import Collection

from lstmc.ir import Node, Value
from lstmc.ir.graph import reachable
from lstmc.passes.loops.loop import Loop
from lstmc.support.concurrency import cached_property
from lstmc.support.lazy import imported


class Recurrences:
    """The strongly connected components of the body, in which each carry also depends on its next value."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    @property
    def count(self) -> int:
        following = self._loop.following
        return len({self._components[carry] for carry in following if self.are_joined(carry, following[carry])})

    def are_joined(self, a: Value, b: Value) -> bool:
        return self._components[a] == self._components[b]

    def recurs(self, node: Node) -> bool:
        """Whether its result feeds its own operands in a later step."""
        return any(self.are_joined(x, y) for x in node.operands for y in node.results)

    def stages(self, dividers: Collection[Node]) -> dict[Value, int]:
        """For each carry, the most of `dividers` that lie on one path to it. Those on a recurrence do not count."""
        # Most loops are one cell around one product, and they need not wait for networkx to load.
        if len(dividers) < 2 and all(node.result in reachable(node.operands, self._loop.sources) for node in dividers):
            return dict.fromkeys(self._loop.carries, 0)
        components = self._components
        dividing = {components[node.result] for node in dividers if not self.recurs(node)}
        stages: dict[int, int] = {}
        for value, own in components.items():
            sources = {components[source] for source in self._loop.sources(value)} - {own}
            stages[own] = max([stages.get(own, 0), *(stages[source] + (own in dividing) for source in sources)])
        return {carry: stages[components[carry]] for carry in self._loop.carries}

    @cached_property
    def _components(self) -> dict[Value, int]:
        """Each value with the number of its component. No value comes before a component that it depends on."""
        nx, body = imported("networkx"), self._loop.body
        values = [*body.params, *(result for node in body.nodes for result in node.results)]
        graph = nx.condensation(nx.DiGraph({value: self._loop.sources(value) for value in values}))
        order = reversed(list(nx.topological_sort(graph)))
        return {value: number for number in order for value in graph.nodes[number]["members"]}
