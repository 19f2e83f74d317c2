"""Looking inside two runs that should agree: where they first part, and how far they drift over time."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lstmc.ir import Function, Module, Node, Value, ops
from lstmc.ir.evaluate import Evaluator
from lstmc.ir.signature import Signature
from lstmc.ir.text.printer import Printer
from lstmc.ir.types import FLOAT64, Array, is_float
from lstmc.runtime.comparison import absolute_errors

_E = TypeVar("_E", bound=Evaluator)


class _Fingerprint(NamedTuple):
    """Two sums that stand for an array, so that a whole run can be remembered. They sort by nearness."""

    size: int
    magnitude: float
    projection: float

    @classmethod
    def of(cls, array: Array) -> _Fingerprint:
        flat = np.nan_to_num(array.astype(FLOAT64).reshape(-1), nan=1e30, posinf=2e30, neginf=-3e30)
        with np.errstate(all="ignore"):
            return cls(flat.size, float(np.abs(flat).sum()), float(flat @ np.cos(np.arange(flat.size))))

    def is_among(self, known: Sequence[_Fingerprint], rtol: float) -> bool:
        slack = rtol * self.magnitude
        first = bisect.bisect_left(known, (self.size, self.magnitude - slack))
        last = bisect.bisect_right(known, (self.size, self.magnitude + slack, np.inf))
        return any(abs(known[index].projection - self.projection) <= slack for index in range(first, last))


def first_divergent_value(before: Module, after: Module, inputs: Mapping[str, Any], output: str, rtol: float) -> str:
    """Describes the value of `after` at which a wrong `output` starts to go wrong; empty if none stands out.

    A pass renames and restructures freely, so values are matched by content. A value is new if `before` never
    computes it. New values that lead back to old ones are a sound rewrite, so the culprit is the earliest
    new value that reaches the output through new values only.
    """
    seen = {_Fingerprint.of(x) for x in Signature.of(before).bind(inputs)[0].values()}
    _evaluate(Evaluator, before, inputs, observe=lambda _, results: seen.update(map(_Fingerprint.of, results)))
    known, runs = sorted(seen), Counter[Node]()
    new: dict[Value, int] = {}  # in the order found, with the run of its node

    def observe(node: Node, results: Sequence[Array]) -> None:
        runs[node] += 1
        for value, array in zip(node.results, results, strict=True):
            if value not in new and not _Fingerprint.of(array).is_among(known, rtol):
                new[value] = runs[node]

    _evaluate(Evaluator, after, inputs, observe=observe)
    sources, reached = _sources(after), set()
    pending = [after.main.results[after.output_names.index(output)]]
    while pending:
        value = pending.pop()
        if value not in reached and (value in new or value.producer is None):
            reached.add(value)
            pending += sources[value]
    # A rewrite's own small constants are new too, but it is what uses them that a reader can judge.
    culprit = next((x for x in new if x in reached and (x.constant is None or x.constant.size > 1)), None)
    if culprit is None or (node := culprit.producer) is None:
        return ""
    printer = Printer(after)
    list(printer.lines())
    text = f"{printer.values[culprit]} = {node.op} {', '.join(printer.values[x] for x in node.operands)}".rstrip()
    home = next(function for function in after.functions if any(x is node for x in _own_nodes(function)))
    details = [
        home is not after.main and f"in @{home.name}",
        node.origin and f"from {node.origin}",
        runs[node] > 1 and f"on run {new[culprit]} of {runs[node]}",
    ]
    return ", ".join([f"{text} : {culprit.type}", *(detail for detail in details if detail)])


def _own_nodes(function: Function) -> Iterator[Node]:
    """The nodes that print within a function: those of its loops and groups, but not of its callees."""
    pending = list(function.nodes)
    while pending:
        yield (node := pending.pop())
        if node.body and node.op is not ops.CALL:
            pending += node.body.nodes


def _sources(module: Module) -> Mapping[Value, list[Value]]:
    """The values that each value is made from, across the borders of bodies and from step to step."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    for node in module.walk():
        if node.body is None:
            sources[node.result] += node.operands
            continue
        links = [*zip(node.results, node.body.results, strict=True), *zip(node.body.params, node.operands, strict=True)]
        if node.op is ops.SCAN:
            links += zip(ops.split_scan_inputs(node, node.body.params)[1], node.body.results, strict=False)
        for value, source in links:
            sources[value].append(source)
    return sources


@dataclass(frozen=True)
class _StepRecorder(Evaluator):
    steps: list[tuple[Function, list[Array]]] = field(default_factory=list)

    def function(self, function: Function, arguments: Sequence[Array]) -> list[Array]:
        results = super().function(function, arguments)
        self.steps.append((function, results))
        return results


def drift_over_steps(exact: Module, converted: Module, inputs: Mapping[str, Any]) -> dict[str, list[float]]:
    """For each loop, and each function called repeatedly, the largest error in what it returns at each step.

    The two modules must have the same calls and loops, as a change of precision leaves them.
    """
    traces = [_evaluate(_StepRecorder, module, inputs).steps for module in (exact, converted)]
    errors: dict[Function, list[float]] = defaultdict(list)
    for (function, expected), (_, found) in zip(*traces, strict=True):
        pairs = [(a, b) for a, b in zip(found, expected, strict=True) if is_float(b.dtype)]
        errors[function].append(max((float(absolute_errors(*pair).max(initial=0)) for pair in pairs), default=0.0))
    drift: dict[str, list[float]] = {}
    for body, node in {node.body: node for node in exact.walk() if node.body}.items():
        if len(errors[body]) > 1 and node.op is not ops.FUSED:
            label = f"calls to @{body.name}" if node.op is ops.CALL else node.origin or "loop"
            label += " (reverse)" * node.attrs.get("reverse", False)
            drift[f"{label} #{len(drift) + 1}" if label in drift else label] = errors[body]
    return drift


def _evaluate(kind: type[_E], module: Module, inputs: Mapping[str, Any], **options: Any) -> _E:
    arrays, sizes = Signature.of(module).bind(inputs)
    evaluator = kind(sizes, **options)
    evaluator.function(module.main, list(arrays.values()))
    return evaluator
