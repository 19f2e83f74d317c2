"""Finds the constants that a change of precision would make infinite."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product

import numpy as np

from lstmc.errors import Error
from lstmc.ir import Builder, Kind, Module, Node, Value, ops, rewrite
from lstmc.ir.ops.elementwise import convert
from lstmc.ir.types import INT32, DType, is_float
from lstmc.passes.cleanup.dce import live_values
from lstmc.passes.cleanup.known import Known, compact, normal_range
from lstmc.passes.subgraphs import body_edges, origins

_MOVING_KINDS = (Kind.VIEW, Kind.CONCATENATION, Kind.STRUCTURE)
_MOVING_OPS = (ops.CAST, ops.GATHER, ops.SCATTER, ops.CHECK, ops.STOP_GRADIENT, ops.BARRIER)
_REMEDY = "use a type with more range, or a policy that keeps its op wide"


def guard_overflow(module: Module, originals: Mapping[Value, Value], known: Mapping[Value, Known]) -> Module:
    """Raise if a finite constant is too large for a conversion that it reaches.

    `originals` maps the result of each conversion to what was converted. Where that is not `known`, it is followed
    back through whatever only moves elements, and any element of a constant found there is taken to arrive.
    A value found there that is computed from constants alone, but is not known, gains a `check` instead.
    """
    users, moved_from = defaultdict[Value, list[Value]](list), defaultdict[Value, list[Value]](list)
    for node in module.walk():
        moves = node.op.kind in _MOVING_KINDS or node.op in _MOVING_OPS
        for source, value in body_edges(node, node.body) if node.body else product(node.operands, node.results):
            users[source].append(value)
            moved_from[value] += [source] * moves
    inputs, live = set(module.main.params), live_values(module)
    named = (node.result for node in module.walk() if node.op is ops.CONSTANT and node.result.name)
    sources = origins([*inputs, *named], users)
    seen: set[tuple[Value, DType]] = set()
    computed: dict[Value, DType] = {}
    for result, original in originals.items():
        # A converted constant that nothing reads may have been folded into one that is read.
        pending = [original] if result in live or original in known else []
        while pending:
            value = pending.pop()
            if (value, result.dtype) in seen or not _has_more_range(value.dtype, result.dtype):
                continue
            seen.add((value, result.dtype))
            if value in known:
                _check(known[value], result.dtype, result.producer.origin if result.producer else "")
            elif moved_from[value]:
                pending += moved_from[value]
            elif value.producer and sources.get(value) not in inputs:
                computed[value] = min(computed.get(value, result.dtype), result.dtype, key=_threshold)
    return _with_checks(module, computed, sources) if computed else module


def _with_checks(module: Module, computed: Mapping[Value, DType], constants: Mapping[Value, Value]) -> Module:
    def rule(b: Builder, node: Node, operands: list[Value]) -> Sequence[Value] | None:
        if node.body or not (suspects := [x for x in node.results if x in computed]):
            return None
        results = b.copy(node, operands)
        for old in suspects:
            magnitude, dtype = b.abs(results[node.results.index(old)]), computed[old]
            is_lost = b.and_(b.ge(magnitude, _threshold(dtype)), b.lt(magnitude, math.inf))
            # One flag that nothing waits for, so that a loop can still hoist both the value and the search.
            is_safe = b.lt(b.reduce_max(b.cast(is_lost, INT32)), 1)
            source = f"the constant {constants[old].name!r}" if old in constants else "constants"
            b.check(is_safe, is_safe, message=f"a value computed from {source} overflows {dtype}; {_REMEDY}")
        return results

    return rewrite(module, rule)


def _threshold(dtype: DType) -> float:
    """The least magnitude that rounds to infinity: halfway from the largest value to the next power of two."""
    largest = normal_range(dtype)[1]
    return largest / 2 + 2.0 ** (math.frexp(largest)[1] - 1)


@cache
def _has_more_range(dtype: DType, other: DType) -> bool:
    return dtype != other and is_float(dtype) and normal_range(dtype)[1] > normal_range(other)[1]


def _check(constant: Known, dtype: DType, origin: str) -> None:
    largest = normal_range(dtype)[1]
    with np.errstate(all="ignore"):
        elements = compact(constant.array)
        if not (large := elements[np.abs(elements) > largest]).size:
            return
        lost = large[np.isfinite(large) & np.isinf(convert(large, dtype))]
    if lost.size:
        what = f"the constant {constant.name!r}" if constant.name else f"a {constant.dtype} constant"
        raise Error(
            f"{what}{f' (in {origin})' if origin else ''} holds {float(lost[0]):g}, which overflows {dtype}, whose "
            f"largest value is {largest:g}; {_REMEDY}"
        )
