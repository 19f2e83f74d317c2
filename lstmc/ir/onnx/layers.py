"""Recognises a scan that is exactly one of ONNX's LSTM, GRU and RNN operators, whoever wrote its body."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, NamedTuple, TypeAlias

from lstmc.ir import ops
from lstmc.ir.graph import Function, Node, Value, reachable
from lstmc.ir.ops.control import split_scan_inputs
from lstmc.ir.shapes.dims import Dim
from lstmc.ir.types import FLOAT32

# A name for a value, a constant, or an op's name followed by a pattern for each operand.
_Pattern: TypeAlias = str | int | tuple[Any, ...]
_Bindings: TypeAlias = dict[str, Value]

_NEXT_H = ("mul", ("sigmoid", "o"), ("tanh", "next_c"))
_NEXT_C = ("add", ("mul", ("sigmoid", "f"), "c"), ("mul", ("sigmoid", "i"), ("tanh", "g")))
_BLENDS = (
    ("add", ("mul", ("sub", 1, ("sigmoid", "z")), ("tanh", "n")), ("mul", ("sigmoid", "z"), "h")),
    ("add", ("tanh", "n"), ("mul", ("sigmoid", "z"), ("sub", "h", ("tanh", "n")))),
)

_MOST_TERMS = 64  # visited in one gate's sum, since sums that share their parts could double at each level


class Term(NamedTuple):
    """`source @ weight[row:, column:]`, cut to the source's width and the gate's. A bias has no source."""

    source: Value | None
    weight: Value
    row: Dim
    column: Dim


class Gate(NamedTuple):
    """The terms of one gate's sum. The two lists of biases are ONNX's Wb and Rb."""

    input: Term
    hidden: Term
    input_biases: Sequence[Term]
    hidden_biases: Sequence[Term] = ()


@dataclass(frozen=True)
class Layer:
    """`states` are the body's parameters for h and c, and `gates` are in ONNX's order."""

    operator: str
    states: Sequence[Value]
    gates: Sequence[Gate]
    resets_after: bool = False
    mask: Value | None = None  # the parameter that says which rows have not ended


def weights_function(layer: Layer, loop: Node, body: Function) -> Function:
    """The part of the body that computes the layer's weights, from the loop's constants."""
    terms = (
        term for gate in layer.gates for term in (gate.input, gate.hidden, *gate.input_biases, *gate.hidden_biases)
    )
    weights = tuple(dict.fromkeys(term.weight for term in terms))
    needed = reachable(weights, lambda x: x.producer.operands if x.producer else ())
    nodes = tuple(node for node in body.nodes if any(x in needed for x in node.results))
    return Function(body.name, body.params[: loop.attrs["consts"]], nodes, weights)


def find_layer(loop: Node, body: Function) -> Layer | None:
    """Only float32 counts, since runtimes have few other kernels, and a narrow type is rounded after each op."""
    consts, states, rows = split_scan_inputs(loop, body.params)
    if body.can_fail or len(states) not in (1, 2) or any(x.type != states[0].type for x in states):
        return None
    if states[0].dtype != FLOAT32 or states[0].rank != 2 or not _has_fixed_width(states[0]):
        return None
    sequences = zip(rows, split_scan_inputs(loop, loop.operands)[2], strict=True)
    mask = next((row for row, whole in sequences if _is_length_mask(whole, states[0].shape[0])), None)
    # A row that has ended keeps its state, and outputs zero.
    ended: list[Value | int] = [*states, *[0] * (len(body.results) - len(states))]
    results = [
        new for x, old in zip(body.results, ended, strict=True) if (new := _where_valid(x, mask, old) if mask else x)
    ]
    if len(results) < len(body.results):
        return None
    nexts, outputs = results[: len(states)], results[len(states) :]
    cell = _Cell(set(consts), rows)
    for node in body.nodes:
        if cell.invariants.issuperset(node.operands):
            cell.invariants.update(node.results)
    for (h, next_h), *others in permutations(zip(states, nexts, strict=True)):
        layers = cell.lstm(h, next_h, *others[0]) if others else cell.gru_or_rnn(h, next_h)
        for layer in layers if all(y is next_h for y in outputs) else ():
            if len({gate.input.source for gate in layer.gates}) == 1:
                return replace(layer, mask=mask)
    return None


def _has_fixed_width(x: Value) -> bool:
    return isinstance(x.shape[1], int) and x.shape[1] > 0


def _is_length_mask(mask: Value, batch: Dim) -> bool:
    """Whether it is `arange(T)[:, None, None] < lengths[:, None]`, so that each row's valid steps come first."""
    if not (node := mask.made_by(ops.LT)) or mask.shape[1:] != (batch, 1):
        return False
    steps, lengths = node.operands
    if steps.shape != (mask.shape[0], 1, 1) or lengths.shape[:-2] not in ((), (1,)):
        return False
    while reshape := steps.made_by(ops.RESHAPE):
        steps = reshape.operands[0]
    return bool(steps.made_by(ops.IOTA))


def _where_valid(x: Value, mask: Value, otherwise: Value | int) -> Value | None:
    """Return the value that `x` selects where the mask is true, or None if it is no such selection."""
    other, known = ("old", {"old": otherwise}) if isinstance(otherwise, Value) else (otherwise, {})
    matches = _matches(("select", "mask", "new", other), x, {"mask": mask, **known})
    return next((found["new"] for found in matches), None)


def _matches(pattern: _Pattern, x: Value, known: _Bindings) -> Iterator[_Bindings]:
    """Yield the bindings, extended in each way that makes the pattern match."""
    if isinstance(pattern, str):
        if known.get(pattern, x) is x:
            yield known | {pattern: x}
    elif isinstance(pattern, int):
        if x.constant is not None and (x.constant == pattern).all():
            yield known
    elif (node := x.producer) and node.op.name == pattern[0]:
        for operands in (node.operands, node.operands[::-1]) if node.op.commutative else (node.operands,):
            ways = [known]
            for part, operand in zip(pattern[1:], operands, strict=True):
                ways = [found for way in ways for found in _matches(part, operand, way)]
            yield from ways


@dataclass(frozen=True)
class _Cell:
    """Reads gates from a loop's body, in which `rows` are the parameters for one step of each sequence."""

    invariants: set[Value]
    rows: Sequence[Value]

    def lstm(self, h: Value, next_h: Value, c: Value, next_c: Value) -> Iterator[Layer]:
        for outer in _matches(_NEXT_H, next_h, {"next_c": next_c, "c": c}):
            for found in _matches(_NEXT_C, next_c, outer):
                yield from _layer("LSTM", [h, c], [self._gate(h, found[name]) for name in "iofg"])

    def gru_or_rnn(self, h: Value, next_h: Value) -> Iterator[Layer]:
        for found in _matches(("tanh", "sum"), next_h, {}):
            yield from _layer("RNN", [h], [self._gate(h, found["sum"])])
        for found in (found for blend in _BLENDS for found in _matches(blend, next_h, {"h": h})):
            update = self._gate(h, found["z"])
            for parts in _matches(("add", "outer", ("mul", ("sigmoid", "r"), "inner")), found["n"], {}):
                gates = [update, self._gate(h, parts["r"]), self._gate(h, parts["outer"], parts["inner"])]
                yield from _layer("GRU", [h], gates, resets_after=True)
            for source in (term.source for term in self._terms(found["n"], h.shape[0]) or () if term.source):
                for parts in _matches(("mul", ("sigmoid", "r"), "h"), source, {"h": h}):
                    yield from _layer("GRU", [h], [update, self._gate(h, parts["r"]), self._gate(source, found["n"])])

    def _gate(self, h: Value, total: Value, inner: Value | None = None) -> Gate | None:
        """Read `x @ W + h @ R` with any biases. If there is an `inner` sum, the product of h is in that one."""
        sums = [self._terms(x, h.shape[0]) if x.shape == h.shape else None for x in (total, inner) if x]
        if None in sums:
            return None
        products = [[term for term in terms or () if term.source] for terms in sums]
        inputs = [
            term for term in products[0] if term.source and term.source in self.rows and _has_fixed_width(term.source)
        ]
        hiddens = [term for term in products[-1] if term.source is h]
        if (len(inputs), len(hiddens), sum(map(len, products))) != (1, 1, 2):
            return None
        return Gate(inputs[0], hiddens[0], *([term for term in terms or () if not term.source] for terms in sums))

    def _terms(self, total: Value, batch: Dim) -> list[Term] | None:
        """Take a sum apart, through slices of its columns. Return None if it has any other kind of term."""
        terms: list[Term] = []
        pending: list[tuple[Value, Dim, Dim]] = [(total, 0, total.shape[-1])]
        for _ in range(_MOST_TERMS):
            if not pending:
                return terms
            x, column, width = pending.pop()
            if x in self.invariants and x.shape in ((width,), (1, width)):
                terms.append(Term(None, x, 0, column))
            elif not (node := x.producer) or x.shape != (batch, width) or x.dtype != FLOAT32:
                return None
            elif node.op is ops.ADD:
                pending += [(operand, column, width) for operand in node.operands]
            elif node.op is ops.SLICE and (node.attrs["axis"], node.attrs["step"]) == (1, 1):
                pending.append((node.operands[0], column + node.attrs["start"], node.operands[0].shape[1]))
            elif node.op is ops.MATMUL and node.operands[1] in self.invariants and node.operands[1].rank == 2:
                terms += _products(node.operands[0], node.operands[1], column)
            else:
                return None
        return None


def _products(left: Value, weight: Value, column: Dim) -> Iterator[Term]:
    """`concat([x, h]) @ W` has a term for each part."""
    join = left.made_by(ops.CONCAT)
    row: Dim = 0
    for part in join.operands if join and join.attrs["axis"] == 1 else [left]:
        yield Term(part, weight, row, column)
        row += part.shape[1]


def _layer(operator: str, states: list[Value], gates: list[Gate | None], resets_after: bool = False) -> Iterator[Layer]:
    if all(gates):
        yield Layer(operator, states, [gate for gate in gates if gate], resets_after)
