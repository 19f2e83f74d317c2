"""The formats at which a scan's carries settle, found without converting its body."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from lstmc.ir import Function, Node, Value
from lstmc.passes.precision.policy import Format, Policy, join

# The formats that were found, by body and by the formats of its operands.
Answers: TypeAlias = dict[Hashable, list[Format]]


def result_formats(node: Node, operands: Sequence[Format], policy: Policy, answers: Answers) -> list[Format]:
    """For a node that runs a body. A carry's format suits its initial value and every update."""
    key = node.body, node.attrs.get("consts"), node.attrs.get("carries"), tuple(operands)
    if key not in answers:
        answers[key] = _Flow(policy, answers).solve(node, operands)
    return answers[key]


class _Flow:
    """Only the readers of a value that changed are looked at again, so a long chain of carries takes linear time.

    A carry's format only rises, and every cycle goes through a carry, so this ends.
    """

    def __init__(self, policy: Policy, answers: Answers) -> None:
        self._policy, self._answers = policy, answers
        self._formats: dict[Value, Format] = {}
        self._entered: set[Function] = set()
        self._carries: set[Value] = set()
        self._nodes: list[Node] = []
        self._readers: dict[Value, list[int]] = defaultdict(list)
        self._receivers: dict[Value, list[Value]] = defaultdict(list)  # across the boundaries of bodies
        self._stale: set[int] = set()
        self._queue: list[tuple[int, int]] = []

    def solve(self, node: Node, operands: Sequence[Format]) -> list[Format]:
        self._enter(node, operands)
        while self._queue:
            _, number = heapq.heappop(self._queue)
            self._stale.remove(number)
            self._evaluate(self._nodes[number])
        return [self._formats[result] for result in node.results]

    def _enter(self, node: Node, operands: Sequence[Format]) -> None:
        body: Function = node.attrs["body"]
        first, count = node.attrs.get("consts", 0), node.attrs.get("carries", 0)
        carries = body.params[first : first + count]
        self._entered.add(body)
        self._carries.update(carries)
        self._formats.update(zip(body.params, operands, strict=True))
        for inner in body.nodes:
            # The tables have room for one use of a body. Any other is solved apart.
            if inner.body and inner.op != "custom_vjp" and inner.body not in self._entered:
                self._enter(inner, [self._formats[operand] for operand in inner.operands])
                self._link(inner.operands, inner.body.params)
                continue
            self._evaluate(inner)
            for operand in inner.operands:
                self._readers[operand].append(len(self._nodes))
            self._nodes.append(inner)
        self._link(body.results[:count], carries)
        self._link([*carries, *body.results[count:]], node.results)

    def _link(self, sources: Sequence[Value], receivers: Sequence[Value]) -> None:
        for source, receiver in zip(sources, receivers, strict=True):
            self._receivers[source].append(receiver)
            self._assign(receiver, self._formats[source])

    def _evaluate(self, node: Node) -> None:
        operands = [self._formats[operand] for operand in node.operands]
        formats: Sequence[Format]
        if node.op == "custom_vjp":
            formats = operands[: len(node.results)]
        elif node.body:
            formats = result_formats(node, operands, self._policy, self._answers)
        else:
            formats = self._policy.formats(node, operands).results
        for result, format in zip(node.results, formats, strict=True):
            self._assign(result, format)

    def _assign(self, value: Value, format: Format) -> None:
        pending = [(value, format)]
        while pending:
            value, format = pending.pop()
            if value in self._carries:
                format = join([self._formats[value], format])
            if self._formats.get(value) == format:
                continue
            self._formats[value] = format
            pending += [(receiver, format) for receiver in self._receivers[value]]
            # A node of many operands waits for the others, so that it is not looked at once for each operand.
            for number in set(self._readers[value]) - self._stale:
                self._stale.add(number)
                heapq.heappush(self._queue, (len(self._nodes[number].operands), number))
