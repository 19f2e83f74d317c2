"""Finds the constants that a change of precision would make infinite."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from lstmc.errors import Error
from lstmc.ir import Builder, Kind, Module, Node, Value, ops, rewrite
from lstmc.ir.ops.elementwise import convert
from lstmc.ir.types import INT32, DType, is_float
from lstmc.passes.cleanup.dce import live_values
from lstmc.passes.cleanup.known import Known, compact, normal_range

_PASSES_ELEMENTS_ON = (ops.CAST, ops.GATHER, ops.SCATTER, ops.CHECK, ops.STOP_GRADIENT, ops.BARRIER)
_REMEDY = "use a type with more range, or a policy that keeps its op wide"


def guard_overflow(module: Module, originals: Mapping[Value, Value], known: Mapping[Value, Known]) -> Module:
    """Raise if a finite constant is too large for a conversion that it reaches.

    `originals` maps the result of each conversion to what was converted. Where that is not `known`, it is followed
    back through whatever only moves elements, and any element of a constant found there is taken to arrive.
    A value found there that is computed from constants alone, but is not known, gains a `check` instead.
    """
    sources, live = _sources(module), live_values(module)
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
            elif value in sources:
                pending += sources[value]
            elif value.producer:
                computed[value] = min(computed.get(value, result.dtype), result.dtype, key=_threshold)
    return _with_checks(module, computed) if computed else module


def _with_checks(module: Module, computed: Mapping[Value, DType]) -> Module:
    names = _constant_names(module)

    def rule(b: Builder, node: Node, operands: list[Value]) -> Sequence[Value] | None:
        if node.body or not (suspects := [x for x in node.results if x in computed and x in names]):
            return None
        results = b.copy(node, operands)
        for old in suspects:
            magnitude, dtype, name = b.abs(results[node.results.index(old)]), computed[old], names[old]
            is_lost = b.and_(b.ge(magnitude, _threshold(dtype)), b.lt(magnitude, math.inf))
            # One flag that nothing waits for, so that a loop can still hoist both the value and the search.
            is_safe = b.lt(b.reduce_max(b.cast(is_lost, INT32)), 1)
            source = f"the constant {name!r}" if name else "constants"
            b.check(is_safe, is_safe, message=f"a value computed from {source} overflows {dtype}; {_REMEDY}")
        return results

    return module if names.keys().isdisjoint(computed) else rewrite(module, rule)


def _constant_names(module: Module) -> dict[Value, str]:
    """The values that depend on no input, each with the name of a constant that it comes from, if any has one."""
    names: dict[Value, str] = {}
    callers = defaultdict(list)
    for node in module.walk():
        if node.body:
            callers[node.body].append(node)

    def derive(values: Sequence[Value], sources: Sequence[Value]) -> None:
        if all(source in names for source in sources):
            name = next(filter(None, map(names.get, sources)), "")
            names.update((value, name if sources else value.name) for value in values)

    for function in sorted([module.main, *callers], key=lambda function: -function.depth):
        for index, param in enumerate(function.params if function in callers else ()):
            derive([param], [node.operands[index] for node in callers[function]])
        # A carry can take in any other operand of its loop.
        for scan in (node for node in callers.get(function, ()) if node.op in ops.LOOPS):
            if not all(operand in names for operand in scan.operands):
                for carry in ops.split_scan_inputs(scan, function.params)[1]:
                    names.pop(carry, None)
        for node in function.nodes:
            derive(node.results, node.operands)
    return names


def _sources(module: Module) -> dict[Value, list[Value]]:
    """For each value, those whose elements it may hold unchanged."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    for node in module.walk():
        if body := node.body:
            links = [*zip(body.params, node.operands, strict=True), *zip(node.results, body.results, strict=True)]
            if node.op in ops.LOOPS:
                links += zip(ops.split_scan_inputs(node, body.params)[1], body.results, strict=False)
            for value, source in links:
                sources[value].append(source)
        elif node.op.kind in (Kind.VIEW, Kind.CONCATENATION) or node.op in _PASSES_ELEMENTS_ON:
            sources[node.result] += node.operands
    return sources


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
