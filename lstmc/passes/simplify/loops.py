"""Rules for scans."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from lstmc.ir import Function, Node, Value, ops
from lstmc.passes.simplify.engine import Simplifier
from lstmc.passes.simplify.views import Span
from lstmc.passes.subgraphs import operand_of

Replay: TypeAlias = Callable[[Simplifier, Function, list[Value]], list[Value]]


def rebuild_scan(b: Simplifier, node: Node, operands: list[Value], replay: Replay) -> list[Value]:
    """The scan with its body simplified, over only those carries, xs and ys that are distinct and that vary.

    A `while` that cannot stop becomes a scan.
    """
    consts, init, xs = ops.split_scan_inputs(node, operands)
    body, length, reverse = node.attrs["body"], node.attrs["length"], node.attrs["reverse"]
    going = init[0].constant if node.op is ops.WHILE else True
    if length == 0 or (going is not None and not going):
        return [*init, *(b.zeros(y.type) for y in node.results[len(init) :])]
    if node.op is ops.WHILE:
        goes_on = length == 1 or body.results[0] is body.params[len(consts)] or body.results[0].constant
        if going is None or not goes_on or body.found:
            return ops.rebuild_loop(b, node, operands, replay)
    if length == 1:
        finals, rows = ops.split_scan_outputs(node, replay(b, body, [*consts, *init, *(b.squeeze(x, 0) for x in xs)]))
        return [*finals, *(b.expand_dims(row, 0) for row in rows)]

    const_params, carry_params, x_params = ops.split_scan_inputs(node, body.params)
    updates, rows = ops.split_scan_outputs(node, body.results)
    fixed = dict(zip(const_params, consts, strict=True))
    carries: dict[tuple[Value, Value], list[Value]] = {}
    for param, start, update in zip(carry_params, init, updates, strict=True):
        if update is param:
            fixed[param] = start
        else:
            carries.setdefault((start, update), []).append(param)
    varying: dict[Value, Value] = {}
    for param, x in zip(x_params, xs, strict=True):
        if row := _repeated_row(b, x):
            fixed[param] = row
        else:
            varying[param] = x
    stacked = list(dict.fromkeys(row for row in rows if row not in fixed and row not in varying))

    # Running forward over reversed inputs is running backward over the inputs themselves.
    is_flipped = bool(varying) and all(map(_is_flipped, varying.values()))
    distinct = list(dict.fromkeys(varying.values()))

    def oriented(x: Value) -> Value:
        return b.flip(x, 0) if is_flipped else x

    def by_carry(state: list[Value]) -> dict[Value, Value]:
        return {param: value for params, value in zip(carries.values(), state, strict=True) for param in params}

    def step(inner: Simplifier, state: list[Value], x_rows: list[Value]) -> tuple[list[Value], list[Value]]:
        row_of = dict(zip(distinct, x_rows, strict=True))
        arguments = fixed | by_carry(state) | {param: row_of[x] for param, x in varying.items()}
        results = dict(zip(body.results, replay(inner, body, [arguments[p] for p in body.params]), strict=True))
        return [results[update] for _, update in carries], [results[row] for row in stacked]

    starts = [start for start, _ in carries]
    finals, ys = b.scan(step, starts, list(map(oriented, distinct)), length=length, reverse=reverse != is_flipped)
    final_of = fixed | by_carry(finals)
    y_of = varying | dict(zip(stacked, map(oriented, ys), strict=True))
    return [
        *(final_of[param] for param in carry_params),
        *(y_of.get(row) or b.broadcast(fixed[row], (length, *row.shape)) for row in rows),
    ]


def last_step(b: Simplifier, node: Node) -> Value | None:
    """The last row of a y that is also a carry is that carry, and then nothing may need the other rows."""
    (y,), span = node.operands, Span.of(node)
    scan = y.made_by(ops.SCAN)
    if not scan or span != Span(0, 0 if scan.attrs["reverse"] else y.shape[0] - 1, 1):
        return None
    finals, ys = ops.split_scan_outputs(scan, scan.results)
    updates, rows = ops.split_scan_outputs(scan, scan.attrs["body"].results)
    if y not in ys or (row := rows[ys.index(y)]) not in updates:
        return None
    return b.expand_dims(finals[updates.index(row)], 0)


def _repeated_row(b: Simplifier, x: Value) -> Value | None:
    source = operand_of(x, ops.BROADCAST)
    if not source or (source.rank == x.rank and source.shape[0] != 1):
        return None
    return b.broadcast(b.squeeze(source, 0) if source.rank == x.rank else source, x.shape[1:])


def _is_flipped(x: Value) -> bool:
    source = operand_of(x, ops.SLICE)
    return bool(source and x.producer and Span.of(x.producer) == (0, source.shape[0] - 1, source.shape[0], -1))
