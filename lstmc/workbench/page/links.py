"""The tables that all panes share: the lines of text, and what a click on each line or box marks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from lstmc.backend.plan.kernels import Kernel
from lstmc.ir import Node, ops
from lstmc.workbench.highlighting import colours

Row: TypeAlias = tuple[int, int | None]  # a line of text and its link, each by its number


class Links:
    """Each link has keys and origins. Things that share a key are the same, and those that share an origin are kin.

    The first keys are the plan's `kernels`. A node has a key of its own, and those of the kernels that compute it.
    """

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self.origins: dict[str, int] = {}
        self._kernels = kernels
        self._lines: dict[tuple[str, str], int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._links: list[tuple[list[int], list[int]]] = []
        self._computed_by: dict[Node, list[int]] = defaultdict(list)
        for number, kernel in enumerate(kernels):
            for node in _with_group(kernel.node):
                self._computed_by[node].append(number)

    def row(self, line: str, language: str, link: int | None) -> Row:
        return self._lines.setdefault((line, language), len(self._lines)), link

    def to_node(self, node: Node | None) -> int | None:
        if node is None:
            return None
        keys = [len(self._kernels) + len(self._links), *self._computed_by.get(node, ())]
        return self._link(node, keys, (x.origin for x in _with_group(node)))

    def to_kernels(self, *numbers: int) -> int:
        kernels = [self._kernels[number] for number in numbers]
        origins = (origin for x in kernels for origin in (x.origin, *(node.origin for node in _with_group(x.node))))
        return self._link(numbers, list(numbers), origins)

    def to_origin(self, origin: str) -> int:
        return self._link(origin, [], [origin])

    def tables(self) -> dict[str, Any]:
        lines = [(line, colours(line, language)) for line, language in self._lines]
        return {"lines": lines, "links": self._links, "origins": list(self.origins)}

    def _link(self, thing: Hashable, keys: list[int], origins: Iterable[str]) -> int:
        if thing not in self._numbers:
            self._numbers[thing] = len(self._links)
            numbers = [self.origins.setdefault(x, len(self.origins)) for x in dict.fromkeys(origins) if x]
            self._links.append((keys, numbers))
        return self._numbers[thing]


def _with_group(node: Node | None) -> list[Node]:
    """A node and, if it is a fused group, those within it that compute."""
    if node is None:
        return []
    return [node, *(x for x in node.body.nodes if x.operands)] if node.op is ops.FUSED and node.body else [node]
