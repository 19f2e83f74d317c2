"""Finds the first value at which two runs diverge."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lstmc.ir import Function, Module, Node, Value, ops
from lstmc.ir.calling.evaluate import Evaluator
from lstmc.ir.calling.signature import Signature
from lstmc.ir.graph import reachable
from lstmc.ir.text.printer import Printer
from lstmc.ir.types import FLOAT64, Array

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


class Cause(NamedTuple):
    """A suspect value whose operands were not suspect. The earliest sorts first."""

    order: int
    value: Value
    run: int


@dataclass(frozen=True)
class Tracker(Evaluator):
    """Passes the cause of each suspect value on to the suspect values that are made from it.

    Any other value has no cause, so a sound rewrite, or an infinity that a later op absorbs, is forgotten.
    """

    is_suspect: Callable[[Array], bool] = bool
    causes: dict[Value, Cause | None] = field(default_factory=dict)
    runs: Counter[Node] = field(default_factory=Counter)
    _ever: dict[Value, Cause] = field(default_factory=dict)  # for a loop's stacked results, as any step may be wrong
    _callers: list[Node] = field(default_factory=list)
    _clock: Iterator[int] = field(default_factory=itertools.count)

    def node(self, node: Node, operands: Sequence[Array]) -> list[Array]:
        inherited = [self.causes.get(operand) for operand in node.operands]
        if node.body:
            self.causes.update(zip(node.body.params, inherited, strict=True))
        self._callers.append(node)
        results = super().node(node, operands)
        self._callers.pop()
        self.runs[node] += 1
        for index, (value, array) in enumerate(zip(node.results, results, strict=True)):
            if node.body:
                inner, is_stacked = node.body.results[index], index >= node.attrs.get("carries", len(results))
                inherited = [self._ever.get(inner) if is_stacked else self.causes.get(inner) or self._ever.get(inner)]
            self.causes[value] = None
            # A scalar that the rewrite added is new too, but the op that uses it tells a reader more.
            is_number = node.op is ops.CONSTANT and array.size == 1
            if not is_number and self.is_suspect(array):
                cause = min(filter(None, inherited), default=Cause(next(self._clock), value, self.runs[node]))
                self.causes[value] = cause
                self._ever.setdefault(value, cause)
        return results

    def function(self, function: Function, arguments: Sequence[Array]) -> list[Array]:
        results = super().function(function, arguments)
        if self._callers and (caller := self._callers[-1]).op in ops.LOOPS:
            carries = ops.split_scan_inputs(caller, function.params)[1]
            self.causes.update(zip(carries, [self.causes.get(x) for x in function.results], strict=False))
        return results


def first_divergent_value(
    before: Module, after: Module, inputs: Mapping[str, Any], output: str, rtol: float
) -> tuple[str, str]:
    """Returns a description and the op of the first wrong value of `after` that reaches `output`, or empty strings.

    A pass renames and restructures freely, so values are matched by their content.
    """
    seen = {_Fingerprint.of(x) for x in Signature.of(before).bind(inputs)[0].values()}
    evaluated(Evaluator, before, inputs, observe=lambda _, results: seen.update(map(_Fingerprint.of, results)))
    known = sorted(seen)
    tracker = evaluated(Tracker, after, inputs, is_suspect=lambda x: not _Fingerprint.of(x).is_among(known, rtol))
    cause = tracker.causes.get(after.main.results[after.output_names.index(output)])
    return described(after, tracker, cause), cause.value.producer.op.name if cause and cause.value.producer else ""


def described(module: Module, tracker: Tracker, cause: Cause | None) -> str:
    if cause is None or (node := cause.value.producer) is None:
        return ""
    runs = f", on run {cause.run} of {tracker.runs[node]}" * (tracker.runs[node] > 1)
    return definition(module, cause.value) + runs


def definition(module: Module, value: Value) -> str:
    """A node's result as `lstmc dump` names it, with its function and its origin."""
    printer, node = Printer(module), value.producer
    assert node
    list(printer.lines())
    operands = ", ".join(printer.values[operand] for operand in node.operands)
    text = f"{printer.values[value]} = {node.op} {operands}".rstrip()
    home = next(function for function in module.functions if node in _own_nodes(function))
    places = [f"in @{home.name}"] * (home is not module.main) + [f"from {node.origin}"] * bool(node.origin)
    return ", ".join([f"{text} : {value.type}", *places])


def _own_nodes(function: Function) -> Container[Node]:
    """The nodes that print within a function: those of its loops and groups, but not of its callees."""
    return reachable(function.nodes, lambda node: node.body.nodes if node.body and node.op is not ops.CALL else ())


def evaluated(kind: type[_E], module: Module, inputs: Mapping[str, Any], **options: Any) -> _E:
    """An evaluator of that kind, after it has run the module."""
    arrays, sizes = Signature.of(module).bind(inputs)
    evaluator = kind(sizes, constraints=module.constraints, **options)
    evaluator.function(module.main, list(arrays.values()))
    return evaluator
