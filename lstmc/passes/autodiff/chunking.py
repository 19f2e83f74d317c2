"""Divides a long loop into chunks, so that its backward pass holds the steps of one chunk at a time.

scan(step, T)   becomes   scan(checkpoint(scan(step, K)), T // K); scan(step, T % K)      with K near sqrt(T)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from lstmc.ir import Builder, Function, Value, ops
from lstmc.ir.shapes import dims
from lstmc.ir.shapes.estimates import STAND_INS, estimated
from lstmc.passes.loops.loop import Loop

# Stacks that outgrow the caches cost about as much to write and read as elementwise work does to repeat.
_CHEAP_STEP_BYTES = 4 << 20
# Repeating products with weights adds up to a third to the time, which is worth it only where memory is at stake.
_COSTLY_STEP_BYTES = 128 << 20

_FEWEST_STEPS = 16
# Sizes have no square root. Chunks of this many steps are within 2 times of the best from 300 to 50,000 steps.
_STEPS_FOR_ANY_LENGTH = 64


def chunk_steps(loop: Loop, residuals: Sequence[Value]) -> int | None:
    """The steps in a chunk, or None if it is better to stack the `residuals` of all steps."""

    def step_bytes(values: Sequence[Value]) -> int:
        return sum(estimated(x.type.size) * x.dtype.itemsize for x in values)

    length = loop.length if isinstance(loop.length, int) else STAND_INS.trip_count
    is_costly = any(node.op is ops.MATMUL and node.operands[1].rank == 2 for node in loop.body.walk())
    saved, staying = step_bytes(residuals), step_bytes([*loop.x_params, *loop.ys])
    is_large = saved * length >= _COSTLY_STEP_BYTES and saved >= staying
    is_quicker = not is_costly and saved * length >= _CHEAP_STEP_BYTES and saved >= 2 * staying
    if length < _FEWEST_STEPS or not (is_large or is_quicker):
        return None
    # Each chunk keeps a copy of the carries, and a buffer with a row for every step would outweigh what that saves.
    buffers = [carry for carry in loop.carries if carry in loop.buffers]
    grows = any(name in dims.symbols(loop.length) for x in buffers for name in x.type.symbols)
    if grows or step_bytes(buffers) > saved * math.isqrt(length) // 2:
        return None
    if not isinstance(loop.length, int):
        return _STEPS_FOR_ANY_LENGTH
    # A divisor of the length leaves no second loop to compile.
    root = math.isqrt(length)
    return min(range(root * 2 // 3 + 1, root * 3 // 2), key=lambda steps: (length % steps > 0, abs(steps - root)))


def in_chunks(loop: Loop, steps: int) -> Function:
    """A function from the operands of `loop` to its results. The steps that are left over run last."""
    b, first = loop.b.detached(), len(loop.consts)
    params = [b.input("", x.type) for x in (*loop.consts, *loop.init, *loop.xs)]
    consts, init, xs = params[:first], params[first : first + len(loop.init)], params[first + len(loop.init) :]
    b.origin, count = loop.b.origin, loop.length // steps
    whole, rest = count * steps, loop.length - count * steps

    def chunk(outer: Builder, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
        inner = outer.nested()
        part = replace(loop, b=inner, consts=consts, init=carries, xs=rows, length=steps)
        body = inner.function(part.emit())
        results = list(outer.emit(ops.CHECKPOINT, inner.captured, {"body": body}))
        return results[: len(init)], results[len(init) :]

    chunks = [b.reshape(b.slice(x, 0, rest if loop.reverse else 0, whole), (count, steps, *x.shape[1:])) for x in xs]
    last, ys = b.scan(chunk, init, chunks, length=count, reverse=loop.reverse)
    ys = [b.reshape(y, (whole, *y.shape[2:])) for y in ys]
    if rest == 0:
        return b.function([*last, *ys])
    rows = [b.slice(x, 0, 0 if loop.reverse else whole, rest) for x in xs]
    results = replace(loop, b=b, consts=consts, init=last, xs=rows, length=rest).emit()
    pairs = zip(ys, results[len(init) :], strict=True)
    return b.function([*results[: len(init)], *(b.concat(pair[:: -1 if loop.reverse else 1]) for pair in pairs)])
