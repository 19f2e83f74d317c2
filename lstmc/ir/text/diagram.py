"""A module as boxes, clusters and arrows. Repeated steps are folded into one, with their inputs and weights."""

from __future__ import annotations

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, cast

from lstmc.ir import ops
from lstmc.ir.graph import Function, Graph, Node, Value
from lstmc.ir.text.repeats import repeats

_FEWEST_MERGED = 3


@dataclass(eq=False)
class Part:
    """A box, or a cluster of `members`. It stands for all of its `nodes`, or for `copies` of a leaf."""

    kind: str
    title: str
    values: Sequence[Value] = ()
    nodes: list[Node] = field(default_factory=list)
    members: dict[Hashable, Part] = field(default_factory=dict)
    copies: int = 1

    @property
    def is_box(self) -> bool:
        return self.kind not in ("function", "loop", "fold", "fused")

    def walk(self) -> Iterator[Part]:
        for member in self.members.values():
            yield member
            yield from member.walk()


class Arrow(NamedTuple):
    source: Part
    target: Part
    is_carried: bool  # to the next step


class _Made(NamedTuple):
    """The box that makes a value, and the step that it was in, for each fold around it."""

    box: Part
    steps: Mapping[Part, int]


_Source: TypeAlias = _Made | str | None  # a string is a number, which is written in place


class Diagram:
    """A `compact` one has a single box for each fused group, and none for a view or a constant."""

    def __init__(self, module: Graph, *, compact: bool = False) -> None:
        self.root = self._cluster = Part("module", "")
        self.is_compact = compact
        self._steps: Mapping[Part, int] = {}
        self._slots: dict[Arrow, set[int]] = defaultdict(set)  # the operands that each arrow stands for
        for function in module.functions[:-1]:
            with self._inside(function, "function", f"@{function.name}"):
                self._whole(function, ["return"] * len(function.results))
        self._whole(module.main, module.output_names)
        self._merge_leaves()
        self.parts = list(self.root.walk())
        self.boxes = [part for part in self.parts if part.is_box]
        drawn = set(self.boxes)
        self.arrows = [arrow for arrow in self._slots if arrow.source in drawn and arrow.target in drawn]

    def _whole(self, function: Function, result_names: Sequence[str]) -> None:
        params = [self._box(x, "input", x.name or "parameter", [x]) for x in function.params]
        results = zip(result_names, function.results, self._function(function, params), strict=True)
        for number, (name, value, source) in enumerate(results):
            self._arrow(source, self._box(("output", number), "output", name, [value]))

    def _function(self, function: Function, arguments: Sequence[_Source]) -> list[_Source]:
        sources = dict(zip(function.params, arguments, strict=True))
        for node in function.nodes:
            if node.op is ops.CONSTANT:
                sources[node.result] = _number(node.result) or self._constant(node)
        self._nodes([node for node in function.nodes if node.op is not ops.CONSTANT], sources)
        return [sources[result] for result in function.results]

    def _constant(self, node: Node) -> _Source:
        return (
            None if self.is_compact else self._box(node, "constant", node.result.name or "constant", node.results, node)
        )

    def _nodes(self, nodes: Sequence[Node], sources: dict[Value, _Source]) -> None:
        """A part is known by its position in its cluster, so the later steps of a fold meet the parts of the first."""
        numbers: dict[Hashable, int] = {}
        for start, period, count in repeats([numbers.setdefault(_look(node), len(numbers)) for node in nodes]):
            if count == 1:
                results = self._node(start, nodes[start], [sources[x] for x in nodes[start].operands])
                sources.update(zip(nodes[start].results, results, strict=True))
                continue
            outer = self._steps
            with self._inside(start, "fold", f"{count:,} like steps") as fold:
                for step in range(count):
                    self._steps = {**outer, fold: step}
                    self._nodes(nodes[start + step * period : start + (step + 1) * period], sources)
            self._steps = outer

    def _node(self, position: int, node: Node, operands: Sequence[_Source]) -> Sequence[_Source]:
        if node.op in ops.LOOPS:
            return self._loop(position, node, operands)
        if self.is_compact and node.op.kind is ops.Kind.VIEW:
            return operands[:1]
        if node.op is ops.FUSED and not self.is_compact:
            with self._inside(position, "fused", "fused", node):
                return self._function(node.attrs["body"], operands)
        box = self._box(position, "op", _title(node, operands), node.results, node)
        for slot, source in enumerate(operands):
            self._arrow(source, box, 0 if node.op is ops.CONCAT else slot)
        return [box] * len(node.results)

    def _loop(self, position: int, node: Node, operands: Sequence[_Source]) -> Sequence[_Source]:
        body = node.attrs["body"]
        consts, initial, xs = ops.split_scan_inputs(node, operands)
        _, carry_params, x_params = ops.split_scan_inputs(node, body.params)
        title = f"{node.op}, {node.attrs['length']} steps{' in reverse' * node.attrs['reverse']}"
        with self._inside(position, "loop", title, node):
            carries = [
                self._box(("carry", n), "port", f"carry {x.name}".strip(), [x]) for n, x in enumerate(carry_params)
            ]
            rows = [self._box(("x", n), "port", f"{x.name or 'x'}[t]", [x]) for n, x in enumerate(x_params)]
            results = self._function(body, [*consts, *carries, *rows])
        for source, port in zip([*initial, *xs], [*carries, *rows], strict=True):
            self._arrow(source, port)
        for source, port in zip(results, carries, strict=False):
            self._arrow(source, port, is_carried=True)
        return results

    @contextlib.contextmanager
    def _inside(self, key: Hashable, kind: str, title: str, node: Node | None = None) -> Iterator[Part]:
        outer, self._cluster = self._cluster, self._box(key, kind, title, (), node).box
        yield self._cluster
        self._cluster = outer

    def _box(self, key: Hashable, kind: str, title: str, values: Sequence[Value], node: Node | None = None) -> _Made:
        part = self._cluster.members.setdefault(key, Part(kind, title, values))
        part.nodes += [node] if node else []
        return _Made(part, self._steps)

    def _arrow(self, source: _Source, target: _Made, slot: int = 0, *, is_carried: bool = False) -> None:
        if isinstance(source, _Made):
            is_later = any(target.steps.get(fold, step) != step for fold, step in source.steps.items())
            self._slots[Arrow(source.box, target.box, is_carried or is_later)].add(slot)

    def _merge_leaves(self) -> None:
        """Constants, or numbered inputs or outputs, share a box if they meet the same boxes in the same way."""
        neighbours: dict[Part, set[Hashable]] = defaultdict(set)
        for arrow, slots in self._slots.items():
            neighbours[arrow.source].add((arrow.target, frozenset(slots)))
            neighbours[arrow.target].add(arrow.source)
        for cluster in (self.root, *self.root.walk()):
            alike = defaultdict(list)
            for key, part in cluster.members.items():
                if part.kind in ("input", "constant", "output"):
                    stem = "" if part.kind == "constant" else re.sub(r"\d", "", part.title)
                    alike[part.kind, stem, part.values[0].type, frozenset(neighbours[part])].append(key)
            for first, *others in (keys for keys in alike.values() if len(keys) >= _FEWEST_MERGED):
                kept, merged = cluster.members[first], [cluster.members.pop(key) for key in others]
                kept.title += f" … {merged[-1].title}" * (merged[-1].title != kept.title)
                kept.nodes += [node for part in merged for node in part.nodes]
                kept.copies += len(merged)


def _look(node: Node) -> Hashable:
    """What a picture shows of a node. Those that look alike can share their boxes."""
    inside = node.body and (node.body if node.op is ops.CALL else tuple(map(_look, node.body.nodes)))
    loop = [node.attrs.get(name) for name in ("consts", "carries", "length", "reverse")]
    return node.op, tuple(map(_number, node.operands)), tuple(x.type for x in node.results), inside, *loop


def _title(node: Node, operands: Sequence[_Source]) -> str:
    """Numbers stand in their places among the operands, as in `div(127, ·)`."""
    if node.op is ops.FUSED:
        counts = Counter(x.op.name for x in cast(Function, node.body).nodes if x.operands)
        return ", ".join(f"{count} {name}" if count > 1 else name for name, count in counts.items())
    title = f"call @{node.body.name}" if node.op is ops.CALL and node.body else node.op.name
    if not any(isinstance(x, str) for x in operands):
        return title
    return f"{title}({', '.join(x if isinstance(x, str) else '·' for x in operands)})"


def _number(value: Value) -> str:
    """The text of a constant that has one element."""
    array = value.constant
    return "" if array is None or array.size != 1 else f"{float(array.reshape(())):.6g}"
