"""An order of a function's nodes that depends only on how they are wired.

Each node comes just before the first one that needs it, and of a node's operands the one with the most work behind
it is computed first. In a recurrence that is the state, so each step is finished before the next begins, and steps
that are wired alike come out alike.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Sequence

from lstmc.ir import Node, Value, ops

_FEWEST_COLLECTED = 3

# Memory grows with the square of the nodes of work, and is 100 MB here.
MOST_REORDERED = 40_000


def by_demand(nodes: Sequence[Node], results: Sequence[Value], work: Callable[[Value], Value]) -> list[Node]:
    """`work` gives the value that another is a view of. Nodes that no result needs come last."""
    makers = {result: node for node in nodes for result in node.results}

    def sources(values: Sequence[Value]) -> list[Node]:
        return [makers[value] for value in values if value in makers]

    histories: dict[Node, int] = {}  # a bit for each node of work that must come first
    numbers = itertools.count()
    for node in nodes:
        is_work = bool(node.operands) and all(work(result) is result for result in node.results)
        earlier = [histories[source] for source in sources(node.operands)]
        histories[node] = functools.reduce(operator.or_, earlier + ([1 << next(numbers)] if is_work else []) or [0])
    amount = {node: history.bit_count() for node, history in histories.items()}.__getitem__

    def collects_steps(node: Node) -> bool:
        kinds = Counter(maker.op for maker in sources([work(x) for x in node.operands]) if maker.operands)
        return node.op is ops.CONCAT and max(kinds.values(), default=0) >= _FEWEST_COLLECTED

    # What is collected from every step is asked for first, from the earliest step on, so it is made within its step.
    collectors = sorted(filter(collects_steps, nodes), key=amount, reverse=True)
    collected = [node for collector in collectors for node in sorted(sources(collector.operands), key=amount)]
    ordered: dict[Node, None] = {}
    entered: set[Node] = set()
    pending = [*collected, *sorted(sources(results), key=amount, reverse=True), *nodes][::-1]
    while pending:
        if (node := pending[-1]) in entered:
            ordered.setdefault(pending.pop())
        else:
            entered.add(node)
            pending += sorted(sources(node.operands), key=amount, reverse=True)[::-1]
    return list(ordered)
