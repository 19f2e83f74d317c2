"""Finds the constants that a change of precision would make infinite."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from lstmc.errors import Error
from lstmc.ir import Kind, Module, Value, ops
from lstmc.ir.ops.elementwise import convert
from lstmc.ir.types import DType, is_float
from lstmc.passes.known import Known, compact, normal_range

_PASSES_ELEMENTS_ON = (ops.CAST, ops.GATHER, ops.SCATTER, ops.CHECK)


def refuse_overflow(module: Module, originals: Mapping[Value, Value], known: Mapping[Value, Known]) -> None:
    """Raise if a finite constant is too large for a conversion that it reaches.

    `originals` maps the result of each conversion to what was converted. Where that is not `known`, it is followed
    back through whatever only moves elements, and any element of a constant found there is taken to arrive.
    """
    sources = _sources(module)
    seen: set[tuple[Value, DType]] = set()
    for node in module.walk():
        for result in filter(originals.__contains__, node.results):
            pending = [originals[result]]
            while pending:
                value = pending.pop()
                if (value, result.dtype) in seen or not _has_more_range(value.dtype, result.dtype):
                    continue
                seen.add((value, result.dtype))
                if value in known:
                    _check(known[value], result.dtype, node.origin)
                else:
                    pending += sources[value]


def _sources(module: Module) -> dict[Value, list[Value]]:
    """For each value, those whose elements it may hold unchanged."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    for node in module.walk():
        if body := node.body:
            links = [*zip(body.params, node.operands, strict=True), *zip(node.results, body.results, strict=True)]
            if node.op is ops.SCAN:
                links += zip(ops.split_scan_inputs(node, body.params)[1], body.results, strict=False)
            for value, source in links:
                sources[value].append(source)
        elif node.op.kind in (Kind.VIEW, Kind.CONCATENATION) or node.op in _PASSES_ELEMENTS_ON:
            sources[node.result] += node.operands
    return sources


def _has_more_range(dtype: DType, other: DType) -> bool:
    return dtype != other and is_float(dtype) and normal_range(dtype)[1] > normal_range(other)[1]


def _check(constant: Known, dtype: DType, origin: str) -> None:
    largest = normal_range(dtype)[1]
    with np.errstate(all="ignore"):
        elements = compact(constant.array)
        large = elements[np.abs(elements) > largest]
        lost = large[np.isfinite(large) & np.isinf(convert(large, dtype))]
    if lost.size:
        what = f"the constant {constant.name!r}" if constant.name else f"a {constant.dtype} constant"
        raise Error(
            f"{what}{f' (in {origin})' if origin else ''} holds {float(lost[0]):g}, which overflows {dtype}, whose "
            f"largest value is {largest:g}; use a type with more range, or a policy that keeps its op wide"
        )
